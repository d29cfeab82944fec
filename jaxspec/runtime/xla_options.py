"""The options with which XLA compiles jaxspec's programs.

From Hopper on, XLA uses programmatic dependent launch (PDL): a kernel starts before the previous
kernel's writes have landed, and then waits for them. XLA also marks the kernel's inputs as
constant, so the assembler may move a read ahead of the wait. With other work on the GPU, that read
can be stale and change the tokens. So jaxspec turns PDL off.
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

from jaxspec.runtime.devices import default_device, on_hopper
from pallas_kernels.instruction_sets import HOPPER, compute_capability

_PDL = "xla_gpu_enable_pdl"
_COMMAND_BUFFER = "xla_gpu_enable_command_buffer"
_SCHEDULING = "xla_gpu_command_buffer_scheduling_mode"
_SKIP_PASSES = "xla_disable_hlo_passes"
_MATMUL_OPTIONS = {
    # Without split-K, every tiling of XLA's own matmul sums in the same order. cuBLAS's need not.
    "xla_gpu_experimental_force_split_k": 1,
    "xla_gpu_cublas_fallback": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
_LOOP_OPTIONS = {
    _COMMAND_BUFFER: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    # A slice that is fused with a kernel would keep its whole loop out of the graph.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
_SIDE_BY_SIDE = {_SCHEDULING: "CONCURRENT"}


def _launches_early() -> bool:
    """Return whether XLA uses PDL by default on this device."""
    return (compute_capability(default_device()) or (0, 0)) >= HOPPER


def compiler_options(backend: str | None = None) -> dict[str, Any]:
    """Return the options for your own outermost `jax.jit` around `prefill`, `step` or `decode`.

    On an H100 or later, they turn off an XLA optimisation that can change tokens while the GPU has
    other work. If `backend` is `"xla"`, they also make the matmuls on an NVIDIA GPU batch-invariant.
    On other devices they are empty.

    Example:
        >>> run = jax.jit(run, compiler_options=jaxspec.compiler_options(plan.backend))
    """
    fixes_matmuls = backend == "xla" and compute_capability(default_device()) is not None
    return ({_PDL: False} if _launches_early() else {}) | (_MATMUL_OPTIONS if fixes_matmuls else {})


def loop_options(backend: str | None = None) -> dict[str, Any]:
    """Return the options that put a `while_loop` into the CUDA graph.

    They have been tried only on Hopper, and are empty elsewhere, or if `XLA_FLAGS` sets that option. For
    the `"xla"` backend, they also let the graph run independent kernels at once.

    In such a loop, the condition must launch a kernel. If it only reads a flag from the carry, XLA
    orders that read after nothing, and on a busy GPU the loop can be skipped.
    """
    if not on_hopper() or _in_xla_flags(_COMMAND_BUFFER):
        return {}
    side_by_side = backend == "xla" and not _in_xla_flags(_SCHEDULING)
    return _LOOP_OPTIONS | (_SIDE_BY_SIDE if side_by_side else {})


def planned_options() -> dict[str, Any]:
    """Return the options for a program whose buffers a plan has already fitted to the device.

    XLA counts a donated pool twice. On a GPU it then recomputes values to save memory that is not
    short, which slows both the compilation and the program.
    """
    on_gpu = default_device().platform == "gpu"
    return {_SKIP_PASSES: "rematerialization"} if on_gpu and not _in_xla_flags(_SKIP_PASSES) else {}


def _in_xla_flags(option: str) -> bool:
    return option in os.environ.get("XLA_FLAGS", "")


def _is_traced() -> bool:
    here = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return here != jax.extend.core.get_opaque_trace_state()


def jit(function: Callable[..., Any], static_argnums: Any = 0) -> Callable[..., Any]:
    """Like `jax.jit`, but apply `compiler_options()` when the call is not inside another trace.

    JAX accepts compiler options only at the outermost `jit`. If the function takes a plan, that
    must be its first argument.
    """

    @functools.cache
    def jitted(**options: Any) -> Callable[..., Any]:
        return jax.jit(function, static_argnums=static_argnums, compiler_options=options or None)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        options = compiler_options(getattr(arguments[0], "backend", None))
        return jitted(**({} if _is_traced() else options))(*arguments)

    return call


def _trace_is_safe() -> bool:
    """Return whether the current trace belongs to a `jit` with the options, or to `jax.eval_shape`.

    JAX has no API that shows a trace the options of its `jit`, so they are read from JAX's frames
    on the call stack. If a later JAX moves them, the cost is a needless warning, never a missing
    one.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in ("jax._src.api", "jax._src.pjit"):
            options = getattr(frame.f_locals.get("ji"), "compiler_options_kvs", ())
            if frame.f_code.co_name == "eval_shape" or _PDL in dict(options):
                return True
    return False


def warn_if_missing() -> None:
    """Warn if `prefill`, `step` or `decode` is being traced for a program that leaves PDL on."""
    if _launches_early() and not _in_xla_flags(_PDL) and _is_traced() and not _trace_is_safe():
        warnings.warn(
            "On this GPU, XLA's default options can change tokens while other work is running. Pass "
            "compiler_options=jaxspec.compiler_options(plan.backend) to the outermost jax.jit, or set "
            f"XLA_FLAGS=--{_PDL}=false.",
            stacklevel=3,
        )
