"""The matmul for quantised weights, which dequantises them in registers.

As in `pallas_kernels.matmul.kernel`, the weight is the 64-row operand, and its shape alone
decides the order of a sum. The kernel reads the weight in the checkpoint's own layout.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis, round_up
from pallas_kernels.gpu.bitcast import by_quarters, widen_fp8
from pallas_kernels.gpu.fp4_order import to_fp4_order
from pallas_kernels.gpu.fp4_unpack import load_quarters, unpack_nvfp4
from pallas_kernels.gpu.groups import Groups, launch_tiles, tile_rows
from pallas_kernels.gpu.layouts import (
    NUM_SMS,
    ROWS,
    SWIZZLED,
    SWIZZLED_BYTES,
    TILE,
    WGMMA,
    store_transposed,
)
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.gpu.tensor_cores import pipelined_products
from pallas_kernels.mosaic import Launcher, broadcast, load
from pallas_kernels.quantised import FP4_GROUP, FP8_BLOCK, Fp4, Fp8, Fp8Blocks, Quantised

CODE_BYTES = 128
"""The number of bytes that one pipeline step reads from each row of the weight."""
MAX_ROW_TILE = 64
MAX_K_SPLITS = 6
STAGES = 2


def count_k_splits(panels: int, steps: int) -> int:
    """Choose the number of splits of `k` with which the busiest SM ends first.

    An SM needs about four thread blocks, because only other blocks' work hides the time that one spends
    dequantising. A block costs half a step more than its steps, and adding a split's result costs one.
    """

    def cost(splits: int) -> float:
        return max(pl.cdiv(panels * splits, NUM_SMS), 4) * (steps / splits + 0.5) + splits

    even = (p for p in range(2, MAX_K_SPLITS + 1) if steps % p == 0 and steps // p >= 2)
    return min((1, *even), key=cost)


def _padded(segment: Quantised, columns: int) -> Any:
    """Pad a segment to whole panels and pipeline steps, in the kernel's shapes, not the format's."""
    codes = pad_axis(pad_axis(segment.codes, 0, TILE), 1, CODE_BYTES)
    if isinstance(segment, Fp4):
        scales = pad_axis(pad_axis(segment.scales, 0, TILE), 1, columns // FP4_GROUP)
        return Fp4(codes, scales, segment.factor.reshape(-1))
    if isinstance(segment, Fp8):
        return Fp8(codes, pad_axis(segment.scales[:, 0], 0, TILE))
    assert isinstance(segment, Fp8Blocks)  # only experts are MXFP4, and they have their own kernel
    return Fp8Blocks(codes, segment.scales)


def quantised_matmul(
    launch: Launcher,
    x: Array,
    segments: Sequence[Quantised],
    split_k: bool,
    experts: Groups | None = None,
) -> Array:
    """Multiply `x` by quantised segments of one format in one launch, concatenating the outputs.

    The result is as for `pallas_kernels.matmul.reference.matmul`. With `experts`, each segment holds every
    expert's rows, and each expert has whole panels.
    """
    count = experts.count if experts else 1
    rows = experts.rows if experts else len(x)
    sizes = [len(segment.codes) // count for segment in segments]
    assert experts is None or not any(size % TILE for size in sizes)
    four_bits = isinstance(segments[0], Fp4)
    columns = 2 * CODE_BYTES if four_bits else CODE_BYTES
    segments = [_padded(segment, columns) for segment in segments]
    starts = list(
        itertools.accumulate((len(segment.codes) // count for segment in segments), initial=0)
    )
    row_tile = round_up(pl.cdiv(rows, pl.cdiv(rows, MAX_ROW_TILE)), ROWS)
    row_tile = experts.size if experts else row_tile
    x = pad_axis(pad_axis(x, 0, row_tile), 1, columns)
    x = to_fp4_order(x) if four_bits else x
    k_splits = count_k_splits(starts[-1] // TILE, x.shape[1] // columns) if split_k else 1
    steps = x.shape[1] // columns // k_splits
    stages, groups = min(STAGES, steps), columns // FP4_GROUP
    ring = Pipeline(launch, stages, copies=1, others=1 + four_bits)

    def body(
        expert: Array | None, x_ref: Any, segment_refs: Any, out_ref: Any, *scratch: Any
    ) -> None:
        codes_smem, scales_smem, x_smem, ready = scratch
        pipeline = ring.bind(ready)
        split, top = lax.axis_index("split"), lax.axis_index("n") * TILE
        x_rows = tile_rows(x_ref, row_tile)

        def in_expert(array: Any, index: Any) -> Any:
            """Turn an index into one expert's rows of `array` into an index into all of them."""
            return index if expert is None else expert * (array.shape[0] // count) + index

        def panel(array: Any, row: Array) -> Any:
            return pl.ds(
                row if expert is None else pl.multiple_of(in_expert(array, row), TILE), TILE
            )

        def in_own_segment(function: Callable[[Any, Array], Any]) -> Any:
            """Call `function(segment, row)` with this block's segment and its first row there."""
            branches = [
                lambda segment=segment, start=start: function(
                    segment, pl.multiple_of(top - start, TILE)
                )
                for segment, start in zip(segment_refs, starts, strict=False)
            ]
            index = sum((top >= start).astype(jnp.int32) for start in starts[1:-1])
            return lax.switch(index, branches)

        def fetch(step: Any, slot: Any) -> None:
            def window(source: Any, rows: Any, width: int) -> Any:
                return source.at[rows, pl.ds((split * steps + step) * width, width)]

            @in_own_segment
            def _(segment: Any, row: Array) -> None:
                codes = window(segment.codes, panel(segment.codes, row), CODE_BYTES)
                pipeline.copy(codes, codes_smem.at[slot], slot)
                if four_bits:
                    scales = window(segment.scales, panel(segment.scales, row), groups)
                    pipeline.copy_any(scales, scales_smem.at[slot], slot, by_quarters(groups))

            pipeline.copy_activations(window(x_ref, x_rows, columns), x_smem.at[slot], slot)

        def unpack(step: Array, slot: Array) -> list[Array]:
            pipeline.wait(slot, step, steps)
            if four_bits:
                codes, scales = (load_quarters(ref.at[slot]) for ref in (codes_smem, scales_smem))
                return [unpack_nvfp4(launch, codes, scales)]
            values = widen_fp8(launch, load(codes_smem.at[slot], WGMMA))
            block = split * steps + step
            if isinstance(segments[0], Fp8Blocks):
                values *= in_own_segment(
                    lambda segment, row: segment.scales[
                        in_expert(segment.scales, lax.div(row, FP8_BLOCK)), block
                    ]
                )
            return [values.astype(jnp.bfloat16)]

        (result,) = pipelined_products(pipeline, steps, x_smem, fetch, unpack)
        if four_bits:
            result *= 256 * in_own_segment(
                lambda segment, _: segment.factor[in_expert(segment.factor, 0)]
            )
        elif isinstance(segments[0], Fp8):
            scales = in_own_segment(
                lambda segment, row: load(
                    segment.scales.at[panel(segment.scales, row)], WGMMA.reduce(1)
                )
            )
            result *= broadcast(scales, result.shape, 0, WGMMA)
        store_transposed(out_ref.at[split, tile_rows(out_ref, row_tile), pl.ds(top, TILE)], result)

    code_dtype = segments[0].codes.dtype
    out = launch_tiles(
        launch,
        body,
        experts,
        "quantised_matmul",
        out_type=jax.ShapeDtypeStruct(
            (k_splits, round_up(rows, row_tile), starts[-1]), jnp.float32
        ),
        grid=(k_splits, starts[-1] // TILE, pl.cdiv(rows, row_tile)),
        grid_names=("split", "n", "rows"),
        scratch_types=[
            plgpu.SMEM((stages, TILE, CODE_BYTES), code_dtype, transforms=SWIZZLED_BYTES),
            plgpu.SMEM((stages, TILE, groups), jnp.float8_e4m3fn),
            plgpu.SMEM((stages, row_tile, columns), x.dtype, transforms=SWIZZLED),
            ring.barriers,
        ],
    )(x, tuple(segments))
    if starts[-1] == sum(sizes):
        return out[:, :rows]
    spans = zip(starts, sizes, strict=False)
    pieces = [out[:, :rows, start : start + size] for start, size in spans]
    return jnp.concatenate(pieces, axis=2)
