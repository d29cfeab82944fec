"""What the Mosaic GPU kernels share: layouts, and the way they are launched."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import Array

TILE = 64
"""The rows of wgmma's left operand."""

ROWS = 8
"""wgmma's narrow side, and so the multiple to which activation rows are padded."""

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
"""The shared-memory arrangement from which wgmma reads 16-bit operands."""

BY_ROW = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, 32), (2, 32), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""Registers for `[8k, 32n]` values with a row in half a warp, so its sums need no barrier."""


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """Store with any access pattern. From jax 0.12, plain assignment refuses an imperfect one."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Launches kernels on the GPU or, given `plgpu.InterpretGPUParams`, in the CPU interpreter."""

    interpret: Any = None

    def __call__(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        # Lane semantics takes every layout as written. The default infers them, and for a buffer
        # that is copied a few rows at a time jax 0.11.2 infers swizzled tiles of under 8 rows.
        # Attention then went wrong on the GPU, but not in the interpreter.
        params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
        return plgpu.kernel(
            body, interpret=self.interpret, kernel_name=name, compiler_params=params, **options
        )
