"""How a kernel reads a quantised weight: one panel of 64 rows at a time, in the checkpoint's own layout."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.gpu.bitcast import by_quarters, widen_fp8
from pallas_kernels.gpu.fp4_unpack import load_quarters, unpack_nvfp4
from pallas_kernels.gpu.layouts import (
    SWIZZLED_BYTES,
    TILE,
    WGMMA,
)
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import Launcher, as_index, broadcast, load
from pallas_kernels.quantised import FP4_GROUP, FP8_BLOCK, Fp4, Fp8, Fp8Blocks, Quantised

CODE_BYTES = 128
"""The number of bytes that one pipeline step reads from each row of the weight."""
_GROUPS = 2 * CODE_BYTES // FP4_GROUP
PANEL_BYTES = TILE * (CODE_BYTES + _GROUPS)
"""The shared memory for one step of a panel."""


def step_columns(segment: Any) -> int:
    """Return the columns of the weight in one pipeline step."""
    return 2 * CODE_BYTES if isinstance(segment, Fp4) else CODE_BYTES


def count_copies(segment: Any) -> int:
    """Return the copies of `Panel.fetch`: one for the codes, and in NVFP4 one for the scales."""
    return 2 if isinstance(segment, Fp4) else 1


def padded(segment: Quantised) -> Any:
    """Pad a segment to whole panels and pipeline steps, in the kernel's shapes, not the format's."""
    codes = pad_axis(pad_axis(segment.codes, 0, TILE), 1, CODE_BYTES)
    if isinstance(segment, Fp4):
        scales = pad_axis(pad_axis(segment.scales, 0, TILE), 1, _GROUPS)
        return Fp4(codes, scales, segment.factor.reshape(-1))
    if isinstance(segment, Fp8):
        return Fp8(codes, pad_axis(segment.scales[:, 0], 0, TILE))
    assert isinstance(segment, Fp8Blocks)  # only experts are MXFP4, and they have their own kernel
    return Fp8Blocks(codes, segment.scales)


def panel_buffers(segment: Any, *slots: int) -> list[Any]:
    """Return the scratch types for one step of a panel in each slot: its codes, and NVFP4's scales."""
    return [
        plgpu.SMEM((*slots, TILE, CODE_BYTES), segment.codes.dtype, transforms=SWIZZLED_BYTES),
        plgpu.SMEM((*slots, TILE, _GROUPS), jnp.float8_e4m3fn),
    ]


@dataclasses.dataclass(frozen=True)
class Panel:
    """The panel that begins at row `top` of some concatenated segments, which are `padded` references.

    If the segments hold the rows of `count` experts, the panel is one of `expert`'s.
    """

    launch: Launcher
    segments: Sequence[Any]
    top: Array
    expert: Array | None = None
    count: int = 1

    def _in_expert(self, array: Any, index: Any) -> Any:
        """Turn an index into one expert's rows of `array` into an index into all of them."""
        return (
            index if self.expert is None else self.expert * (array.shape[0] // self.count) + index
        )

    def _rows(self, array: Any, row: Array) -> Any:
        return pl.ds(pl.multiple_of(self._in_expert(array, row), TILE), TILE)

    def _in_segment(self, function: Callable[[Any, Array], Any]) -> Any:
        """Call `function(segment, row)` with the panel's segment and its first row there."""
        sizes = (segment.codes.shape[0] // self.count for segment in self.segments[:-1])
        starts = list(itertools.accumulate(sizes, initial=0))
        branches = [
            lambda segment=segment, start=start: function(segment, self.top - start)
            for segment, start in zip(self.segments, starts, strict=True)
        ]
        return lax.switch(sum(as_index(self.top >= x) for x in starts[1:]), branches)

    def fetch(self, pipeline: Pipeline, step: Any, slot: Any, codes: Any, scales: Any) -> None:
        """Start to copy a step into the `panel_buffers`, with a `copy` and, for NVFP4, a `copy_any`."""

        @self._in_segment
        def _(segment: Any, row: Array) -> None:
            def window(source: Any, width: int) -> Any:
                return source.at[self._rows(source, row), pl.ds(step * width, width)]

            pipeline.stream(window(segment.codes, CODE_BYTES), codes, slot)
            if isinstance(segment, Fp4):
                source = window(segment.scales, _GROUPS)
                pipeline.copy_any(source, scales, slot, by_quarters(_GROUPS))

    def unpack(self, step: Array, codes: Any, scales: Any) -> Array:
        """Return a step that has arrived as the tensor cores' wide operand."""
        if isinstance(self.segments[0], Fp4):
            return unpack_nvfp4(self.launch, load_quarters(codes), load_quarters(scales))

        def block_scale(segment: Any, row: Array) -> Array:
            return segment.scales[self._in_expert(segment.scales, lax.div(row, FP8_BLOCK)), step]

        values = widen_fp8(self.launch, load(codes, WGMMA))
        if isinstance(self.segments[0], Fp8Blocks):
            values *= self._in_segment(block_scale)
        return values.astype(jnp.bfloat16)

    def scaled(self, result: Array) -> Array:
        """Apply the scales that `unpack` leaves out to the panel's product."""

        def factor(segment: Any, _: Array) -> Array:
            return segment.factor[self._in_expert(segment.factor, 0)]

        def row_scales(segment: Any, row: Array) -> Array:
            return load(segment.scales.at[self._rows(segment.scales, row)], WGMMA.reduce(1))

        if isinstance(self.segments[0], Fp4):
            return result * (256 * self._in_segment(factor))
        if isinstance(self.segments[0], Fp8):
            return result * broadcast(self._in_segment(row_scales), result.shape, 0, WGMMA)
        return result
