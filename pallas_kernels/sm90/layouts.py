"""Hopper's tile sizes, and the register and shared-memory layouts that wgmma needs."""

from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import Array

from pallas_kernels.batch_invariant import round_up
from pallas_kernels.mosaic import store

TILE = 64
"""The rows of wgmma's left operand."""


WGMMA = plgpu.Layout.WGMMA

ROWS = 8
"""wgmma's narrow side, and so the multiple to which activation rows are padded."""


NUM_SMS = 132
"""Of an H100 or H200. It guides the size of a grid, and never the order of a sum across devices."""


SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
"""The shared-memory arrangement from which wgmma reads 16-bit operands."""


BY_ROW = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, 32), (2, 32), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""Registers for `[8k, 32n]` values with a row in half a warp, so its sums need no barrier."""


SLAB = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""The same for `[8k, 64n]` 16-bit values, which then meet no bank conflict in swizzled memory."""


def store_transposed(ref: Any, value: Array) -> None:
    """Store a product of wgmma, `[64, n]`, as `[n, 64]` in the dtype of `ref`."""
    value = plgpu.layout_cast(value.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    store(ref.transpose((1, 0)), value)


def padded_query_rows(rows: int, group: int) -> int:
    """The length of the query buffer for `rows` tokens, with `group` query heads for each KV head.

    Attention reads a whole tile of queries from any row, so a tile's worth of spare rows follows.
    """
    return round_up(rows, ROWS) + pl.cdiv(TILE, group)
