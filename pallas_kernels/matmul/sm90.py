"""The weight-streaming matmul for Hopper.

The weight is wgmma's 64-row operand and the activations are its narrow one, so a few rows cost no
more than one. Each output sums over `k` from first to last within a part, and the parts follow from
the weight's shape alone: a row's bits do not depend on the row count.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis, round_to, round_up, sum_partials
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.matmul.sm90_quantised import quantised_matmul
from pallas_kernels.mosaic import Launcher, load_sum, row_layout
from pallas_kernels.quantised import Matrix, Quantised, QuantisedMatrix, is_fp4
from pallas_kernels.sm90 import fp4_order
from pallas_kernels.sm90.layouts import NUM_SMS, ROWS, SWIZZLED, TILE, store_transposed

MAX_ROW_TILE = 128
MAX_BLOCKS = 400
"""Parts are added until the grid has about three blocks for each multiprocessor."""
SHARED_BYTES = 216 * 1024
"""What the blocks on one multiprocessor may use for their pipelines."""
MAX_K_SPLITS = 4


def count_k_splits(n: int, k: int) -> int:
    """Into how many parts `k` is cut, for a weight whose sides are multiples of 64."""
    fits = (p for p in range(MAX_K_SPLITS, 1, -1) if n // TILE * p <= MAX_BLOCKS)
    return next((p for p in fits if k % (p * 64) == 0 and k // p >= 256), 1)


class Tiles(NamedTuple):
    """How one launch is cut up. None of these changes the order of a sum."""

    rows: int
    k: int
    stages: int
    panels: int  # 64-row panels of each weight that one block multiplies


def choose_tiles(rows: int, n: int, k: int, weights: int, k_splits: int) -> Tiles:
    """Long steps, as far as every block of the grid can still start at once."""
    # A small weight would leave multiprocessors idle, so they share out the rows.
    row_tiles = max(pl.cdiv(rows, MAX_ROW_TILE), NUM_SMS // (k_splits * n // TILE))
    row_tile = round_up(pl.cdiv(rows, row_tiles), ROWS)
    # Tiles that divide the rows spare a padded copy.
    whole = range(row_tile, min(2 * row_tile, MAX_ROW_TILE) + 1, ROWS)
    row_tile = next((tile for tile in whole if round_up(rows, ROWS) % tile == 0), row_tile)
    blocks = k_splits * n // TILE * pl.cdiv(rows, row_tile)
    paired = row_tile > 64 and blocks > NUM_SMS and weights == 1 and n % (2 * TILE) == 0
    panels = 2 if paired else 1
    neighbours = min(pl.cdiv(blocks // panels, NUM_SMS), 3)
    column_bytes = 2 * (weights * panels * TILE + row_tile)
    longest = SHARED_BYTES // neighbours // (3 * column_bytes)
    # A small weight waits on latency and not on bandwidth, so it asks for all that fits.
    lengths, room = (
        ((256, 192, 128), SHARED_BYTES) if neighbours == 1 else ((128,), SHARED_BYTES // 3)
    )
    k_tile = next((x for x in lengths if k % x == 0 and x <= longest), 64)
    stages = max(3, room // (k_tile * column_bytes))
    return Tiles(row_tile, k_tile, min(stages, k // k_tile), panels)


def _stream(
    launch: Launcher, x: Array, weights: Sequence[Array], split_k: bool, skip: int = 0
) -> Array:
    rows, n = x.shape[0], weights[0].shape[0] - skip
    gated = len(weights) == 2
    # Padding would copy the weight in every step, so the last panel overlaps its neighbour if it can.
    overlap = -n % TILE if n > TILE and n % ROWS == 0 else 0
    weights = [pad_axis(pad_axis(weight, 0, 1 if overlap else TILE), 1, 64) for weight in weights]
    full_n, full_k = round_up(n, TILE), weights[0].shape[1]
    k_splits = count_k_splits(full_n, full_k) if split_k else 1
    tiles = choose_tiles(rows, full_n, full_k // k_splits, len(weights), k_splits)
    x = pad_axis(pad_axis(x, 0, tiles.rows), 1, 64)
    steps = full_k // k_splits // tiles.k
    operands = len(weights) * tiles.panels
    dtype = x.dtype if gated else jnp.float32

    def body(x_ref: Any, w_refs: Any, out_ref: Any, w_smem: Any, x_smem: Any, ready: Any) -> None:
        split = lax.axis_index("split")
        x_rows = pl.ds(lax.axis_index("rows") * tiles.rows, tiles.rows)
        starts = [(lax.axis_index("n") * tiles.panels + p) * TILE for p in range(tiles.panels)]
        read = [pl.multiple_of(jnp.minimum(s, n - TILE), ROWS) if overlap else s for s in starts]
        sources = [(w_ref, pl.ds(skip + start, TILE)) for w_ref in w_refs for start in read]

        def fetch(step: Any, slot: Any) -> None:
            columns = pl.ds((split * steps + step) * tiles.k, tiles.k)
            for index, (w_ref, panel) in enumerate(sources):
                source = w_ref.at[panel, columns]
                plgpu.copy_gmem_to_smem(source, w_smem.at[slot, index], ready.at[slot])
            plgpu.copy_gmem_to_smem(x_ref.at[x_rows, columns], x_smem.at[slot], ready.at[slot])

        for step in range(tiles.stages):
            fetch(step, step)

        def accumulate(*sums: Any) -> list[Array]:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                slot = lax.rem(step, tiles.stages)
                plgpu.barrier_wait(ready.at[slot])
                for index, total in enumerate(sums):
                    plgpu.wgmma(total, w_smem.at[slot, index], x_smem.at[slot].transpose((1, 0)))
                if tiles.stages < steps:
                    plgpu.wgmma_wait(0)
                    pl.when(step + tiles.stages < steps)(lambda: fetch(step + tiles.stages, slot))

            return [total[...] for total in sums]

        results = pl.run_scoped(
            accumulate, *[plgpu.ACC((TILE, tiles.rows), jnp.float32)] * operands
        )
        if gated:
            results = [swiglu(*results)]
        for start, result in zip(starts, results, strict=True):
            store_transposed(out_ref.at[split, x_rows, pl.ds(start, TILE)], result)

    out = launch(
        body,
        "gated_matmul" if gated else "matmul",
        out_type=jax.ShapeDtypeStruct((k_splits, x.shape[0], full_n), dtype),
        # Row tiles vary fastest, so those that share a panel find it in the L2 cache.
        grid=(k_splits, full_n // TILE // tiles.panels, x.shape[0] // tiles.rows),
        grid_names=("split", "n", "rows"),
        scratch_types=[
            plgpu.SMEM((tiles.stages, operands, TILE, tiles.k), x.dtype, transforms=SWIZZLED),
            plgpu.SMEM((tiles.stages, tiles.rows, tiles.k), x.dtype, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=operands + 1, num_barriers=tiles.stages),
        ],
    )(x, tuple(weights))
    if overlap:
        out = jnp.concatenate([out[..., :-TILE], out[..., overlap - TILE :]], axis=2)
    return out[:, :rows, :n]


def _segments(weight: Matrix) -> tuple[Quantised | Array, ...]:
    return weight.segments if isinstance(weight, QuantisedMatrix) else (weight,)


def _side_by_side(
    launch: Launcher, x: Array, segments: Sequence[Quantised | Array], split_k: bool
) -> Array:
    """Neighbouring runs of one form share a launch. Several forms are not split, so that they join."""
    forms = [list(own) for _, own in itertools.groupby(segments, type)]
    outputs = [
        quantised_matmul(launch, x, own, split_k and len(forms) == 1)  # type: ignore[arg-type]
        if isinstance(own[0], Quantised)
        else jnp.concatenate([_stream(launch, x, [segment], False) for segment in own], axis=2)  # type: ignore[list-item]
        for own in forms
    ]
    return jnp.concatenate(outputs, axis=2)


@functools.partial(jax.jit, static_argnames=("launch", "split_k", "skip"))
def matmul(
    launch: Launcher, x: Array, weight: Matrix, *, split_k: bool = True, skip: int = 0
) -> Array:
    """See `pallas_kernels.matmul.reference.matmul`."""
    if isinstance(weight, QuantisedMatrix):
        return _side_by_side(launch, x, weight.segments, split_k)[..., skip:]
    unread = skip - skip % TILE
    return _stream(launch, x, [weight], split_k, unread)[..., skip - unread :]


def _swiglu_for_fp4(launch: Launcher, both: Array, dtype: Any) -> Array:
    """From the parts of the gate's product, with the other's beside them."""
    out = fp4_order.Output(both.shape[1], both.shape[2] // 2, dtype, for_fp4=True)
    size, pieces = fp4_order.PIECE, out.width // fp4_order.PIECE
    count = math.gcd(pieces, 4)

    def body(both_ref: Any, out_ref: Any) -> None:
        row, first = lax.axis_index("row"), lax.axis_index("columns") * count

        def read(piece: Array) -> Array:
            return load_sum(both_ref.at[:, row, pl.ds(piece * size, size)], row_layout(size))

        results = [swiglu(read(first + i), read(pieces + first + i)) for i in range(count)]
        for index, result in enumerate(results):
            out.store(out_ref, row, first + index, result)

    grid, names = (pieces // count, out.rows), ("columns", "row")
    return out.result(launch(body, "swiglu", out_type=out.type, grid=grid, grid_names=names)(both))


@functools.partial(jax.jit, static_argnames="launch")
def gated_matmul(launch: Launcher, x: Array, gate: Matrix, up: Matrix) -> Array:
    """See `pallas_kernels.matmul.reference.gated_matmul`."""
    if isinstance(gate, QuantisedMatrix) or isinstance(up, QuantisedMatrix):
        both = _side_by_side(launch, x, _segments(gate) + _segments(up), split_k=True)
        # If the gate is NVFP4, then as a rule so is the down projection.
        if is_fp4(gate) and gate.shape[0] % fp4_order.RUN == 0:
            return _swiglu_for_fp4(launch, both, x.dtype)
        return round_to(swiglu(*jnp.split(sum_partials(both), 2, axis=1)), x.dtype)
    return _stream(launch, x, [gate, up], split_k=False)[0]
