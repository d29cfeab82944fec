"""The Hopper matmul for so many rows that arithmetic bounds it, and not the weight's bytes.

It adds the same products in the same order as `pallas_kernels.matmul.kernel`, in much larger tiles.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpu.layouts import ROWS, SWIZZLED, TILE, store_transposed
from pallas_kernels.gpu.warp_specialised import SHARED_BYTES, Tile, WideGrid, choose_panels
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher

K_TILE, MAX_PART, MIN_ROWS = 64, 128, 192


class WideTiles(NamedTuple):
    """A tile's shape. A warpgroup has two accumulators: for a gate and an up weight, or for two parts."""

    part: int  # the activation rows of one accumulator
    parts: int
    panels: int


def choose_wide_tiles(rows: int, n: int, k_splits: int, gated: bool) -> WideTiles | None:
    """Choose the tiles that keep the SMs busiest, or None if this kernel would not pay."""
    parts = 1 if gated else 2
    row_tiles = pl.cdiv(rows, parts * MAX_PART)
    if rows < MIN_ROWS or rows % (row_tiles * parts * ROWS):
        return None
    panels = choose_panels(n, k_splits * row_tiles)
    return WideTiles(rows // (row_tiles * parts), parts, panels) if panels else None


def many_rows_matmul(
    launch: Launcher, x: Array, weights: Sequence[Array], k_splits: int, skip: int, tiles: WideTiles
) -> Array:
    """See `plain_matmul`. Both sides of the weights are multiples of 64."""
    height, width, gated = tiles.parts * tiles.part, tiles.panels * TILE, len(weights) == 2
    n = len(weights[0]) - skip
    steps = x.shape[1] // k_splits // K_TILE
    stages = SHARED_BYTES // (2 * K_TILE * (len(weights) * width + height))
    grid = WideGrid(k_splits, len(x) // height, n, tiles.panels, steps, stages)

    def body(
        x_ref: Any, w_refs: Any, out_ref: Any, w_smem: Any, x_smem: Any, *barriers: Any
    ) -> None:
        def fetch(tile: Tile, step: Array, slot: Array) -> None:
            k, ready = pl.ds(step * K_TILE, K_TILE), barriers[0].at[slot]
            for index, w_ref in enumerate(w_refs):
                source = w_ref.at[pl.ds(skip + tile.column, width), k]
                plgpu.copy_gmem_to_smem(source, w_smem.at[slot, index], ready)
            source = x_ref.at[pl.ds(tile.row_tile * height, height), k]
            plgpu.copy_gmem_to_smem(source, x_smem.at[slot], ready)

        def multiply(tile: Tile, panel: Array, step: Array, slot: Array, *sums: Any) -> None:
            for index, total in enumerate(sums):
                weight, part = divmod(index, tiles.parts)
                wide = w_smem.at[slot, weight, pl.ds(panel * TILE, TILE)]
                narrow = x_smem.at[slot, pl.ds(part * tiles.part, tiles.part)]
                plgpu.wgmma(total, wide, narrow.transpose((1, 0)))
            plgpu.wgmma_wait(0)  # the other warpgroups keep the tensor cores busy

        def finish(tile: Tile, panel: Array, results: list[Array]) -> None:
            columns = pl.ds(tile.column + panel * TILE, TILE)
            for part, result in enumerate([swiglu(*results)] if gated else results):
                rows = pl.ds(tile.row_tile * height + part * tiles.part, tiles.part)
                store_transposed(out_ref.at[tile.split, rows, columns], result)

        sums = [plgpu.ACC((TILE, tiles.part), jnp.float32)] * 2
        grid.run(barriers, sums, fetch, multiply, finish)

    return launch(
        body,
        "many_rows_gated_matmul" if gated else "many_rows_matmul",
        out_type=jax.ShapeDtypeStruct((k_splits, len(x), n), x.dtype if gated else jnp.float32),
        scratch_types=[
            plgpu.SMEM((stages, len(weights), width, K_TILE), x.dtype, transforms=SWIZZLED),
            plgpu.SMEM((stages, height, K_TILE), x.dtype, transforms=SWIZZLED),
            *grid.barriers(copies=len(weights) + 1),
        ],
        **grid.options,
    )(x, tuple(weights))
