"""Mosaic GPU kernels for decoding, each beside a reference in `jax.numpy`.

Each operation has a folder. There, `reference.py` defines the result and runs on any device through
XLA, and `kernel.py` holds the kernel for NVIDIA's GPUs, which is imported only when `pallas()` is called.
This package is internal to jaxspec, and imports nothing from it.
"""

from pallas_kernels.backend import XLA, Kernels, device_obstacle, pallas

__all__ = ["XLA", "Kernels", "device_obstacle", "pallas"]
