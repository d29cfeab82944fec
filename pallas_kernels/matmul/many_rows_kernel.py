"""The Hopper matmul for so many rows that arithmetic bounds it, and not the weight's bytes.

It adds the same products in the same order as `pallas_kernels.matmul.kernel`, in much larger tiles.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpu.l2_cache import evict_first
from pallas_kernels.gpu.layouts import ROWS, SWIZZLED, TILE, store_transposed
from pallas_kernels.gpu.warp_specialised import SHARED_BYTES, Tile, WideGrid, choose_panels
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher

K_TILE, MAX_PART, MIN_ROWS = 64, 128, 192


class WideTiles(NamedTuple):
    """A tile's shape.

    A warpgroup has the registers for two accumulators. They are for a gate and an up weight, for two
    parts, or for one split and the sum of those before it.
    """

    part: int  # the activation rows of one accumulator
    parts: int
    panels: int
    adds_splits: bool = False  # whether a tile computes all the splits of `k`, and adds them


def choose_wide_tiles(rows: int, n: int, k_splits: int, gated: bool) -> WideTiles | None:
    """Choose the tiles that keep the SMs busiest, or None if this kernel would not pay.

    Tiles that add their splits come first, because partial sums for so many rows overflow the L2 cache.
    """
    adding = [(part, 1, True) for part in (MAX_PART, MAX_PART // 2) if k_splits > 1]
    for part, parts, adds_splits in (*adding, (MAX_PART, 1 if gated else 2, False)):
        row_tiles = pl.cdiv(rows, parts * part)
        panels = choose_panels(n, row_tiles * (1 if adds_splits else k_splits))
        if panels and rows >= MIN_ROWS and rows % (row_tiles * parts * ROWS) == 0:
            return WideTiles(rows // (row_tiles * parts), parts, panels, adds_splits)
    return None


def many_rows_matmul(
    launch: Launcher, x: Array, weights: Sequence[Array], k_splits: int, skip: int, tiles: WideTiles
) -> Array:
    """See `plain_matmul`. Both sides of the weights are multiples of 64."""
    height, width, gated = tiles.parts * tiles.part, tiles.panels * TILE, len(weights) == 2
    n, length = len(weights[0]) - skip, x.shape[1] // k_splits
    in_turn, k_splits = (k_splits, 1) if tiles.adds_splits else (1, k_splits)
    # The smallest tiles take longer steps, to have as much work between two barriers.
    is_small = tiles.adds_splits and tiles.panels == 2
    k_tile = math.gcd(length, 2 * K_TILE) if is_small else K_TILE
    stages = SHARED_BYTES // (2 * k_tile * (len(weights) * width + height))
    grid = WideGrid(k_splits, len(x) // height, n, tiles.panels, length // k_tile, stages, in_turn)

    def body(
        x_ref: Any, w_refs: Any, out_ref: Any, w_smem: Any, x_smem: Any, *barriers: Any
    ) -> None:
        def fetch(tile: Tile, step: Array, slot: Array) -> None:
            k, ready = pl.ds(step * k_tile, k_tile), barriers[0].at[slot]
            for index, w_ref in enumerate(w_refs):
                source = w_ref.at[pl.ds(skip + tile.column, width), k]
                plgpu.copy_gmem_to_smem(source, w_smem.at[slot, index], ready)
                evict_first(launch)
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

        sums = [plgpu.ACC((TILE, tiles.part), jnp.float32)] * len(weights) * tiles.parts
        grid.run(barriers, sums, fetch, multiply, finish)

    return launch(
        body,
        "many_rows_gated_matmul" if gated else "many_rows_matmul",
        out_type=jax.ShapeDtypeStruct((k_splits, len(x), n), x.dtype if gated else jnp.float32),
        scratch_types=[
            plgpu.SMEM((stages, len(weights), width, k_tile), x.dtype, transforms=SWIZZLED),
            plgpu.SMEM((stages, height, k_tile), x.dtype, transforms=SWIZZLED),
            *grid.barriers(copies=len(weights) + 1),
        ],
        **grid.options,
    )(x, tuple(weights))
