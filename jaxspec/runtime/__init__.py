"""What jaxspec needs from JAX and the operating system: devices, compilation and files."""
