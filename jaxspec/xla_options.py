"""The options with which XLA compiles jaxspec's programs.

From Hopper on, XLA lets each of its kernels start before the last one's writes have landed, and then
wait for them (programmatic dependent launch). It also marks the kernel's inputs as constant, so the
assembler may read one before the wait. With other work on the GPU, that read can be stale.
"""

import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core

from pallas_kernels import device_obstacle

_EARLY_LAUNCH = "xla_gpu_enable_pdl"
_GRAPH = "xla_gpu_enable_command_buffer"

_handed_out = False
_in_own_program = contextvars.ContextVar("in_own_program", default=False)


def _launches_early() -> bool:
    device = jax.local_devices()[0]
    return device.platform == "gpu" and _major(getattr(device, "compute_capability", "")) >= 9


def _major(capability: str) -> int:
    major = capability.partition(".")[0]
    return int(major) if major.isdigit() else 0  # other makers' GPUs have names here


def _needed() -> dict[str, Any]:
    return {_EARLY_LAUNCH: False} if _launches_early() else {}


def compiler_options() -> dict[str, Any]:
    """What your own outermost `jax.jit` needs, if it calls `prefill`, `step` or `decode`.

    On an H100 or later, they turn off an XLA optimisation that can change tokens while the GPU has
    other work. Elsewhere they are empty.

    Example:
        >>> run = jax.jit(run, compiler_options=jaxspec.compiler_options())
    """
    global _handed_out
    _handed_out = True
    return _needed()


@contextlib.contextmanager
def own_program(rounds: bool) -> Iterator[dict[str, Any]]:
    """Trace a program inside this, and compile it with the options that it gives.

    With `rounds`, loops go into the CUDA graph, unless the user has chosen otherwise.
    """
    options = _needed()
    if rounds and not device_obstacle(jax.local_devices()[0]) and not _is_flag(_GRAPH):
        options[_GRAPH] = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
    token = _in_own_program.set(True)
    try:
        yield options
    finally:
        _in_own_program.reset(token)


def _is_flag(option: str) -> bool:
    return option in os.environ.get("XLA_FLAGS", "")


def _is_traced() -> bool:
    here = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return here != jax.extend.core.get_opaque_trace_state()


def jit(function: Callable[..., Any], static_argnums: Any = 0) -> Callable[..., Any]:
    """`jax.jit` with the options, which JAX accepts only at the outermost one."""

    @functools.cache
    def jitted(**options: Any) -> Callable[..., Any]:
        return jax.jit(function, static_argnums=static_argnums, compiler_options=options or None)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return jitted(**({} if _is_traced() else _needed()))(*arguments)

    return call


def warn_if_missing() -> None:
    """For the functional core. A trace cannot see its `jit`'s options, so asking for them must do."""
    covered = _handed_out or _in_own_program.get() or _is_flag(_EARLY_LAUNCH)
    if not covered and _launches_early() and _is_traced():
        warnings.warn(
            "On this GPU, XLA's default options can change tokens while other work is running. Pass "
            "compiler_options=jaxspec.compiler_options() to an outermost jax.jit, or set "
            f"XLA_FLAGS=--{_EARLY_LAUNCH}=false. jax.eval_shape needs neither.",
            stacklevel=3,
        )
