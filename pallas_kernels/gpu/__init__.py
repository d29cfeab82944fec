"""What the GPU kernels share: layouts, copies, tensor-core products and 4-bit weights."""
