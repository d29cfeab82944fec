"""The options with which XLA compiles jaxspec's programs.

From Hopper on, XLA lets each of its kernels start before the last one's writes have landed, and then
wait for them (programmatic dependent launch). It also marks the kernel's inputs as constant, so the
assembler may read one before the wait. With other work on the GPU, that read can be stale.
"""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

from pallas_kernels import device_obstacle

_EARLY_LAUNCH = "xla_gpu_enable_pdl"
_GRAPH = "xla_gpu_enable_command_buffer"


def _launches_early() -> bool:
    device = jax.local_devices()[0]
    major = getattr(device, "compute_capability", "").partition(".")[0]  # a name on AMD's GPUs
    return device.platform == "gpu" and major.isdigit() and int(major) >= 9


def compiler_options() -> dict[str, Any]:
    """What your own outermost `jax.jit` needs, if it calls `prefill`, `step` or `decode`.

    On an H100 or later, they turn off an XLA optimisation that can change tokens while the GPU has
    other work. Elsewhere they are empty.

    Example:
        >>> run = jax.jit(run, compiler_options=jaxspec.compiler_options())
    """
    return {_EARLY_LAUNCH: False} if _launches_early() else {}


def loop_options() -> dict[str, Any]:
    """The options that put a `while_loop` into the CUDA graph, unless the user has set that flag."""
    if device_obstacle(jax.local_devices()[0]) or _is_flag(_GRAPH):
        return {}
    return {_GRAPH: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}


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
        return jitted(**({} if _is_traced() else compiler_options()))(*arguments)

    return call


def _trace_is_safe() -> bool:
    """Whether the present trace belongs to a `jit` that has the options, or to `jax.eval_shape`.

    JAX has no API that shows a trace the options of its `jit`, so they are read from JAX's frames on
    the call stack. If a later JAX moves them, the cost is a needless warning, never a missing one.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in ("jax._src.api", "jax._src.pjit"):
            options = getattr(frame.f_locals.get("ji"), "compiler_options_kvs", ())
            if frame.f_code.co_name == "eval_shape" or _EARLY_LAUNCH in dict(options):
                return True
    return False


def warn_if_missing() -> None:
    """Warn if the functional core is being traced for a program that will lack the options."""
    if _launches_early() and not _is_flag(_EARLY_LAUNCH) and _is_traced() and not _trace_is_safe():
        warnings.warn(
            "On this GPU, XLA's default options can change tokens while other work is running. Pass "
            "compiler_options=jaxspec.compiler_options() to the outermost jax.jit, or set "
            f"XLA_FLAGS=--{_EARLY_LAUNCH}=false.",
            stacklevel=3,
        )
