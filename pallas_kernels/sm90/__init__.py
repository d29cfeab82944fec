"""What the Hopper (sm90) kernels share: register layouts, bit casts and the NVFP4 column order."""
