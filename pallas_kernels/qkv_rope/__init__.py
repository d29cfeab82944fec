"""The step from a fused QKV projection to attention's inputs: bias, QK norm and RoPE."""
