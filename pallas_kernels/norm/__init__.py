"""The fused residual add and RMSNorm."""
