"""The device on which JAX runs a computation whose arrays are not committed to another."""

from typing import Any

import jax


def default_device() -> Any:
    """Return the device that `jax.default_device` has set, or else the first local one."""
    chosen = jax.config.values["jax_default_device"]  # a device, a platform's name, or None
    if isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen or jax.local_devices()[0]


def on_cpu() -> bool:
    return default_device().platform == "cpu"
