"""Attention over the KV cache, for a prefill chunk and for a tree of draft tokens."""
