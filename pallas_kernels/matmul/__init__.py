"""Matmuls of activations with a weight, which may be quantised."""
