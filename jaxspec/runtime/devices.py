"""What the default device offers: its memory, and the kernels that run on it."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def prefill_chunk() -> int:
    """The rows of one prefill pass. No argument changes it, so none changes a prompt's bits."""
    return 64 if on_cpu() else 256


def widens_slices() -> bool:
    """On the CPU, jax 0.10 converts a whole bfloat16 array for each slice that it reads or writes."""
    return on_cpu() and jax.__version_info__ < (0, 11)


def cache_dtype(dtype: str) -> str:
    """The dtype in which a cache stores values of `dtype`. It never changes the values."""
    return "float32" if widens_slices() else dtype


def memory_bytes() -> float:
    """The memory that JAX may use on the device, or infinity where the platform does not say."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"]
    if on_cpu() and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def array_bytes(tree: Any) -> int:
    """The bytes of a pytree's arrays, abstract or real, counting a shared one once."""
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")}
    return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in arrays.values())
