"""The device on which JAX runs a computation whose arrays are not committed to another."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def default_device() -> Any:
    """Return the device that `jax.default_device` has set, or else the first local one."""
    chosen = jax.config.values["jax_default_device"]  # a device, a platform's name, or None
    if isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen or jax.local_devices()[0]


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def widens_slices() -> bool:
    """Return whether slicing a bfloat16 array converts the whole array to float32.

    jax 0.10 does so on a CPU, for each slice that it reads or writes.
    """
    return on_cpu() and jax.__version_info__ < (0, 11)


def gather_rows(table: Array, ids: Array) -> Array:
    """Return `table[ids]`, and avoid a conversion of the whole table on the CPU.

    There, jax 0.10 widens a whole bfloat16 or FP8 array in order to read a slice of it. It does not
    widen integers, so the rows are gathered as those.
    """
    if table.dtype not in (jnp.bfloat16, jnp.float8_e4m3fn) or not widens_slices():
        return table[ids]
    # The barrier keeps the bit cast next to the gather, where it costs nothing.
    table, ids = lax.optimization_barrier((table, ids))
    integers = lax.bitcast_convert_type(table, jnp.dtype(f"u{table.dtype.itemsize}"))
    return lax.bitcast_convert_type(integers[ids], table.dtype)
