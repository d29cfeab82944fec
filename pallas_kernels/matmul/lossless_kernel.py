"""The matmul for lossless weights, which restores them in registers.

It restores the outliers before it multiplies, and splits `k` where the unquantised kernel would. So it
adds the same products in the same order, and its results have the same bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis, round_up
from pallas_kernels.gpu.bitcast import WORDS, to_pairs, to_words
from pallas_kernels.gpu.fp4_unpack import load_quarters
from pallas_kernels.gpu.layouts import (
    IN_EACH_WARP,
    ROWS,
    SWIZZLED,
    SWIZZLED_BYTES,
    TILE,
    store_transposed,
)
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.gpu.tensor_cores import pipelined_products
from pallas_kernels.lossless import (
    LIST_WORDS,
    PLANE_BYTES,
    PLANE_COLUMNS,
    PLANES,
    STEP_BYTES,
    TILE_COLUMNS,
    Lossless,
    decode,
)
from pallas_kernels.mosaic import Launcher, broadcast, load

MAX_ROW_TILE, STAGES = 64, 2
_PLANE = (TILE, PLANE_COLUMNS // 2)


def _restore(launch: Launcher, codes: Any, bases: Array, outliers: Any) -> Array:
    """Turn a tile's codes and its list of outliers, both in shared memory, into bfloat16."""
    stored = [codes.at[:, pl.ds(start, PLANE_BYTES)] for start in range(0, STEP_BYTES, PLANE_BYTES)]
    planes = decode([to_words(launch, load_quarters(ref)) for ref in stored], bases)
    rows, pairs = (
        plgpu.broadcasted_iota(jnp.int32, _PLANE, axis, layout=WORDS) for axis in range(2)
    )
    places, header = rows * _PLANE[1] + pairs, outliers[0]

    def correct(index: Array, words: Array) -> Array:
        entry = outliers[index + 1]
        bits = (entry & np.uint32(0xFFFF)) << (entry >> np.uint32(12) & np.uint32(16))
        return jnp.where(places == (entry >> np.uint32(17)).astype(jnp.int32), words ^ bits, words)

    ends = [(header >> np.uint32(8 * p) & np.uint32(255)).astype(jnp.int32) for p in range(PLANES)]
    spans = zip([jnp.int32(0), *ends], ends, planes, strict=False)
    planes = [lax.fori_loop(start, end, correct, words) for start, end, words in spans]
    return jnp.concatenate([to_pairs(launch, words) for words in planes], axis=1)


def _by_split(x: Array, k_splits: int) -> tuple[Array, int]:
    """Give each split whole steps of activations, and return those with the steps in a split.

    Where a split's end is within a step, the two splits both read that step, and each has zeros for the
    other's columns.
    """
    size = x.shape[1] // k_splits
    if size % TILE_COLUMNS == 0:
        return x, size // TILE_COLUMNS
    starts, last = range(0, k_splits * size, size), x.shape[1] // TILE_COLUMNS
    steps = max(pl.cdiv(start % TILE_COLUMNS + size, TILE_COLUMNS) for start in starts)
    leads = [start - min(start // TILE_COLUMNS, last - steps) * TILE_COLUMNS for start in starts]
    parts = [
        jnp.pad(x[:, s : s + size], ((0, 0), (lead, 0)))
        for s, lead in zip(starts, leads, strict=True)
    ]
    return jnp.concatenate(
        [pad_axis(part, 1, steps * TILE_COLUMNS) for part in parts], axis=1
    ), steps


def lossless_matmul(
    launch: Launcher, x: Array, weights: Sequence[Lossless], k_splits: int, skip: int = 0
) -> Array:
    """Multiply `x` by weights of one shape in one launch, concatenating the outputs.

    The result is `[k_splits, rows, n]`. Each weight's first `skip` outputs, whole panels, are left out.
    """
    rows, panels = len(x), (len(weights[0].codes) - skip) // TILE
    row_tile = round_up(pl.cdiv(rows, pl.cdiv(rows, MAX_ROW_TILE)), ROWS)
    split_size, all_steps = x.shape[1] // k_splits, weights[0].outliers.shape[1]
    x, steps = _by_split(pad_axis(x, 0, row_tile), k_splits)
    stage_bytes = TILE * STEP_BYTES + 4 * LIST_WORDS + 2 * row_tile * TILE_COLUMNS
    stages = min(STAGES, launch.instructions.pipeline_bytes // stage_bytes, steps)
    ring, tiles = Pipeline(launch, stages, copies=1, others=2), (-1, all_steps, TILE, STEP_BYTES)

    def body(x_ref: Any, w_refs: Sequence[Lossless], out_ref: Any, *scratch: Any) -> None:
        codes_smem, outliers_smem, x_smem, ready = scratch
        split, index, tile = map(lax.axis_index, ("split", "n", "rows"))
        pipeline, x_rows = ring.bind(ready), pl.ds(tile * row_tile, row_tile)
        panel = skip // TILE + lax.rem(index, panels)
        first = jnp.minimum(lax.div(split * split_size, TILE_COLUMNS), all_steps - steps)

        def with_own_weight(function: Callable[[Any], Any]) -> Any:
            return lax.switch(
                lax.div(index, panels), [functools.partial(function, w) for w in w_refs]
            )

        def fetch(step: Any, slot: Any) -> None:
            @with_own_weight
            def _(weight: Any) -> None:
                pipeline.stream(weight.codes.at[panel, first + step], codes_smem.at[slot], slot)
                outliers = weight.outliers.at[panel, first + step]
                pipeline.copy_any(outliers, outliers_smem.at[slot], slot, IN_EACH_WARP)

            columns = pl.ds((split * steps + step) * TILE_COLUMNS, TILE_COLUMNS)
            pipeline.copy_activations(x_ref.at[x_rows, columns], x_smem.at[slot], slot)

        def restore(step: Array, slot: Array) -> list[Array]:
            w_rows = pl.ds(panel * TILE, TILE)
            bases = with_own_weight(lambda weight: load(weight.bases.at[w_rows], WORDS.reduce(1)))
            pipeline.wait(slot, step, steps)
            bases = broadcast(bases, _PLANE, 0, WORDS)
            return [_restore(launch, codes_smem.at[slot], bases, outliers_smem.at[slot])]

        (result,) = pipelined_products(pipeline, steps, x_smem, fetch, restore)
        store_transposed(out_ref.at[split, x_rows, pl.ds(index * TILE, TILE)], result)

    return launch(
        body,
        "lossless_matmul",
        out_type=jax.ShapeDtypeStruct(
            (k_splits, len(x), len(weights) * panels * TILE), jnp.float32
        ),
        grid=(k_splits, len(weights) * panels, len(x) // row_tile),
        grid_names=("split", "n", "rows"),
        scratch_types=[
            plgpu.SMEM((stages, TILE, STEP_BYTES), jnp.uint8, transforms=SWIZZLED_BYTES),
            plgpu.SMEM((stages, LIST_WORDS), jnp.uint32),
            plgpu.SMEM((stages, row_tile, TILE_COLUMNS), x.dtype, transforms=SWIZZLED),
            ring.barriers,
        ],
    )(x, [weight._replace(codes=weight.codes.reshape(tiles)) for weight in weights])[:, :rows]
