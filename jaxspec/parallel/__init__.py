"""Tensor and data parallelism: the mesh, sharded weights, collectives and several hosts."""
