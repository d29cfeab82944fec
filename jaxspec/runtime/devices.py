"""Facts about the default device: its memory, and the settings that depend on its platform."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.backend import jax_has_kernels
from pallas_kernels.device import default_device as default_device
from pallas_kernels.device import on_cpu as on_cpu
from pallas_kernels.device import widens_slices as widens_slices
from pallas_kernels.instruction_sets import HOPPER, compute_capability


def on_hopper() -> bool:
    """Return whether the device is an H100 or H200, and jax is new enough for the kernels."""
    return compute_capability(default_device()) == HOPPER and jax_has_kernels()


def prefill_chunk() -> int:
    """Return the number of tokens in one chunk of a chunked prefill.

    The size depends only on the platform, so that no argument can change a prompt's bits.
    """
    return 64 if on_cpu() else 256


def cache_dtype(dtype: str) -> str:
    """Return the dtype in which a cache stores values of `dtype`. It holds them exactly."""
    return "float32" if widens_slices() else dtype


def memory_bytes() -> float:
    """Return the memory that JAX may use on the device, or infinity if that is unknown."""
    stats = default_device().memory_stats() or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"]
    if on_cpu() and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def bytes_in_use() -> int:
    """Return the memory that arrays take on the device now, or 0 if that is unknown."""
    return (default_device().memory_stats() or {}).get("bytes_in_use", 0)


def array_bytes(tree: Any) -> int:
    """Return the total bytes of a pytree's arrays, abstract or real. A shared array counts once."""
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")}
    return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in arrays.values())
