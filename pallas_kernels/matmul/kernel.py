"""The split-K matmul, which streams the weight through shared memory.

The weight is the tensor cores' 64-row operand and the activations are their narrow one, so a few rows cost no
more than one. A *panel* is 64 rows of the weight. The matmul is batch invariant: within a split
each output sums over `k` from first to last, and the splits follow from the weight's shape alone.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis, round_to, round_up, sum_partials
from pallas_kernels.gpu import fp4_order
from pallas_kernels.gpu.groups import Groups, launch_tiles, tile_rows
from pallas_kernels.gpu.layouts import NUM_SMS, ROWS, SWIZZLED, TILE, store_transposed
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.gpu.tensor_cores import pipelined_products
from pallas_kernels.instruction_sets import InstructionSet
from pallas_kernels.matmul.lossless_kernel import lossless_matmul
from pallas_kernels.matmul.many_rows_kernel import choose_wide_tiles, many_rows_matmul
from pallas_kernels.matmul.quantised_kernel import quantised_matmul, span_products
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.matmul.swiglu_kernel import swiglu_of
from pallas_kernels.mosaic import Launcher
from pallas_kernels.quantised import (
    Matrix,
    Quantised,
    QuantisedMatrix,
    as_lossless,
    is_fp4,
    without_first_rows,
)

MAX_ROW_TILE, MAX_MMA_ROW_TILE = 128, 64
"""The most rows in a tile. `mma.sync` takes fewer, because it also holds them in registers."""
MAX_BLOCKS = 400
"""Split-K grows the grid to at most this many thread blocks, about three for each SM."""
SHARED_BYTES = 216 * 1024
"""The shared memory that the thread blocks on one SM may use for their pipelines."""
MAX_K_SPLITS = 4


def count_k_splits(n: int, k: int) -> int:
    """Choose the number of splits of `k`. Both sides of the weight are multiples of 64."""
    fits = (p for p in range(MAX_K_SPLITS, 1, -1) if n // TILE * p <= MAX_BLOCKS)
    return next((p for p in fits if k % (p * 64) == 0 and k // p >= 256), 1)


class Tiles(NamedTuple):
    """The tile sizes and the pipeline depth of one launch. None changes the order of a sum."""

    rows: int
    k: int
    stages: int
    panels: int  # how many panels of each weight one thread block multiplies


def _most_bytes(instructions: InstructionSet) -> int:
    """Return the shared memory that one thread block may use for its pipeline."""
    return min(SHARED_BYTES, instructions.pipeline_bytes)


def choose_tiles(
    instructions: InstructionSet, rows: int, n: int, k: int, weights: int, k_splits: int
) -> Tiles:
    """Choose tiles with the longest steps along `k` that let all thread blocks run at once.

    `k` is the length of one split, and `weights` is 2 for a gated matmul and otherwise 1.
    """
    most_rows = MAX_ROW_TILE if instructions.wgmma else MAX_MMA_ROW_TILE
    # A small weight would leave SMs idle, so the activation rows are divided among them.
    row_tiles = max(pl.cdiv(rows, most_rows), NUM_SMS // (k_splits * n // TILE))
    row_tile = round_up(pl.cdiv(rows, row_tiles), ROWS)
    # A tile size that divides the row count avoids a padded copy of the activations.
    sizes = range(row_tile, min(2 * row_tile, most_rows) + 1, ROWS)
    row_tile = next((tile for tile in sizes if round_up(rows, ROWS) % tile == 0), row_tile)
    blocks = k_splits * n // TILE * pl.cdiv(rows, row_tile)
    paired = 2 * row_tile > most_rows and blocks > NUM_SMS and weights == 1 and n % (2 * TILE) == 0
    panels = 2 if paired else 1
    blocks_per_sm = min(pl.cdiv(blocks // panels, NUM_SMS), 3)
    column_bytes = 2 * (weights * panels * TILE + row_tile)
    longest = min(SHARED_BYTES // blocks_per_sm, _most_bytes(instructions)) // (3 * column_bytes)
    # A small weight is bound by latency, not bandwidth, so it prefetches all that fits.
    lengths = (256, 192, 128) if blocks_per_sm == 1 else (128,)
    smem_bytes = _most_bytes(instructions) if blocks_per_sm == 1 else SHARED_BYTES // 3
    k_tile = next((x for x in lengths if k % x == 0 and x <= longest), 64)
    stages = max(3, smem_bytes // (k_tile * column_bytes))
    return Tiles(row_tile, k_tile, min(stages, k // k_tile), panels)


def choose_group_tiles(instructions: InstructionSet, rows: int, k: int, weights: int) -> Tiles:
    """Choose tiles for a grouped matmul whose row tiles are given."""
    column_bytes = 2 * (weights * TILE + rows)
    k_tile = 128 if k % 128 == 0 and 3 * 128 * column_bytes <= _most_bytes(instructions) else 64
    stages = max(3, SHARED_BYTES // 3 // (k_tile * column_bytes))
    return Tiles(rows, k_tile, min(stages, k // k_tile), 1)


def plain_matmul(
    launch: Launcher,
    x: Array,
    weights: Sequence[Array],
    split_k: bool,
    skip: int = 0,
    groups: Groups | None = None,
) -> Array:
    """Multiply `x` by one unquantised weight, or by a gate and an up weight with SwiGLU fused in.

    The result is `[k_splits, rows, n]`. Padding a weight would copy it in every call, so where it
    can, the last panel overlaps the one before it instead. With `groups`, the weights hold every
    expert's rows, and each expert has whole panels.
    """
    rows = groups.rows if groups else len(x)
    n = weights[0].shape[0] // (groups.count if groups else 1) - skip
    gated = len(weights) == 2
    overlap = -n % TILE if n > TILE and n % ROWS == 0 else 0
    weights = [pad_axis(pad_axis(weight, 0, 1 if overlap else TILE), 1, 64) for weight in weights]
    full_n, full_k = round_up(n, TILE), weights[0].shape[1]
    k_splits = count_k_splits(full_n, full_k) if split_k else 1
    if (
        launch.instructions.wgmma
        and groups is None
        and not overlap
        and (wide := choose_wide_tiles(rows, full_n, k_splits, gated))
    ):
        return many_rows_matmul(launch, pad_axis(x, 1, 64), weights, k_splits, skip, wide)[..., :n]
    if groups is None:
        tiles = choose_tiles(
            launch.instructions, rows, full_n, full_k // k_splits, len(weights), k_splits
        )
    else:
        assert n % TILE == 0
        tiles = choose_group_tiles(launch.instructions, groups.size, full_k, len(weights))
    x = pad_axis(pad_axis(x, 0, tiles.rows), 1, 64)
    steps = full_k // k_splits // tiles.k
    operands = len(weights) * tiles.panels
    dtype = x.dtype if gated else jnp.float32
    ring = Pipeline(launch, tiles.stages, copies=operands, others=1)

    def body(
        expert: Array | None,
        x_ref: Any,
        w_refs: Any,
        out_ref: Any,
        w_smem: Any,
        x_smem: Any,
        ready: Any,
    ) -> None:
        split, pipeline = lax.axis_index("split"), ring.bind(ready)
        x_rows, out_rows = (tile_rows(ref, tiles.rows) for ref in (x_ref, out_ref))
        starts = [(lax.axis_index("n") * tiles.panels + p) * TILE for p in range(tiles.panels)]
        read = [pl.multiple_of(jnp.minimum(s, n - TILE), ROWS) if overlap else s for s in starts]
        read = read if expert is None else [expert * n + start for start in read]
        sources = [(w_ref, pl.ds(skip + start, TILE)) for w_ref in w_refs for start in read]

        def fetch(step: Any, slot: Any) -> None:
            columns = pl.ds((split * steps + step) * tiles.k, tiles.k)
            for index, (w_ref, panel) in enumerate(sources):
                pipeline.stream(w_ref.at[panel, columns], w_smem.at[slot, index], slot)
            pipeline.copy_activations(x_ref.at[x_rows, columns], x_smem.at[slot], slot)

        def panels_of(step: Array, slot: Array) -> list[Any]:
            pipeline.wait(slot, step, steps)
            return [w_smem.at[slot, index] for index in range(operands)]

        results = pipelined_products(pipeline, steps, x_smem, fetch, panels_of, operands)
        if gated:
            results = [swiglu(*results)]
        for start, result in zip(starts, results, strict=True):
            store_transposed(out_ref.at[split, out_rows, pl.ds(start, TILE)], result)

    out = launch_tiles(
        launch,
        body,
        groups,
        "gated_matmul" if gated else "matmul",
        out_type=jax.ShapeDtypeStruct((k_splits, round_up(rows, tiles.rows), full_n), dtype),
        # Row tiles vary fastest, so those that share a panel find it in the L2 cache.
        grid=(k_splits, full_n // TILE // tiles.panels, pl.cdiv(rows, tiles.rows)),
        grid_names=("split", "n", "rows"),
        scratch_types=[
            plgpu.SMEM((tiles.stages, operands, TILE, tiles.k), x.dtype, transforms=SWIZZLED),
            plgpu.SMEM((tiles.stages, tiles.rows, tiles.k), x.dtype, transforms=SWIZZLED),
            ring.barriers,
        ],
    )(x, tuple(weights))
    if overlap:
        out = jnp.concatenate([out[..., :-TILE], out[..., overlap - TILE :]], axis=2)
    return out[:, :rows, :n]


def _segments(weight: Matrix) -> tuple[Quantised | Array, ...]:
    return weight.segments if isinstance(weight, QuantisedMatrix) else (weight,)


def _segments_matmul(
    launch: Launcher, x: Array, segments: Sequence[Quantised | Array], split_k: bool
) -> Array:
    """Multiply `x` by each segment of a weight, and concatenate the outputs.

    Adjacent quantised segments of one format share a launch. If the formats differ, split-K is off,
    because outputs can only be concatenated if they have the same number of splits.
    """
    groups = [list(group) for _, group in itertools.groupby(segments, type)]
    outputs = [
        quantised_matmul(launch, x, group, split_k and len(groups) == 1)  # type: ignore[arg-type]
        if isinstance(group[0], Quantised)
        else jnp.concatenate([plain_matmul(launch, x, [plain], False) for plain in group], axis=2)  # type: ignore[list-item]
        for group in groups
    ]
    return jnp.concatenate(outputs, axis=2)


@functools.partial(jax.jit, static_argnames=("launch", "split_k", "skip"))
def matmul(
    launch: Launcher, x: Array, weight: Matrix, *, split_k: bool = True, skip: int = 0
) -> Array:
    """See `pallas_kernels.matmul.reference.matmul`."""
    weight, skip = without_first_rows(weight, skip)
    unread = skip - skip % TILE
    if lossless := as_lossless(weight):
        k_splits = count_k_splits(weight.shape[0] - unread, weight.shape[1]) if split_k else 1
        return lossless_matmul(launch, x, [lossless], k_splits, unread)[..., skip - unread :]
    if isinstance(weight, QuantisedMatrix):
        return _segments_matmul(launch, x, weight.segments, split_k)[..., skip:]
    return plain_matmul(launch, x, [weight], split_k, unread)[..., skip - unread :]


@functools.partial(jax.jit, static_argnames="launch")
def gated_matmul(launch: Launcher, x: Array, gate: Matrix, up: Matrix) -> Array:
    """See `pallas_kernels.matmul.reference.gated_matmul`."""
    pair = list(filter(None, map(as_lossless, (gate, up))))
    if len(pair) == 2:
        # Apart, the two weights fill the SMs more evenly than they would fused.
        return swiglu_of(launch, [lossless_matmul(launch, x, pair, 1)], x.dtype)
    if pair:
        halves = [matmul(launch, x, weight, split_k=False) for weight in (gate, up)]
        return swiglu_of(launch, [jnp.concatenate(halves, axis=2)], x.dtype)
    segments: Any = _segments(gate) + _segments(up)
    if is_fp4(gate) and is_fp4(up) and gate.shape[0] % fp4_order.RUN == 0 and len(segments) == 2:
        # As a rule, the down projection is then NVFP4 too.
        return swiglu_of(launch, span_products(launch, x, segments, True), x.dtype, for_fp4=True)
    if isinstance(gate, QuantisedMatrix) or isinstance(up, QuantisedMatrix):
        gate_up = _segments_matmul(launch, x, segments, split_k=True)
        return round_to(swiglu(*jnp.split(sum_partials(gate_up), 2, axis=1)), x.dtype)
    return plain_matmul(launch, x, [gate, up], split_k=False)[0]
