"""The tile sizes, and the register and shared-memory layouts, that the tensor cores need.

wgmma is Hopper's tensor-core matmul instruction. Its left, or wide, operand has 64 rows. Its right,
or narrow, operand may have as few as 8 columns, so the kernels put the tokens on that side. On other
GPUs, four warps of `mma.sync` have the same shapes and layouts.
"""

from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import Array

from pallas_kernels.batch_invariant import round_up
from pallas_kernels.mosaic import load, store

TILE = 64
"""The number of rows in wgmma's wide operand."""


WGMMA = plgpu.Layout.WGMMA

ROWS = 8
"""The smallest size of wgmma's narrow operand. Activation rows are padded to a multiple of it."""


NUM_SMS = 132
"""The number of SMs in an H100 or H200, which guides the size of a grid.

It is a constant, and is not read from the device, so the order of a sum is the same on every GPU.
"""


SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
"""The shared-memory arrangement from which wgmma reads 16-bit operands."""

SWIZZLED_BYTES = (plgpu.TilingTransform((8, 128)), plgpu.SwizzleTransform(128))
"""The same arrangement for 8-bit values."""


IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)
"""A register layout in which every warp holds the whole vector, so that a reduction needs no barrier."""


BY_ROW = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, 32), (2, 32), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""A register layout for `[8k, 32n]` values. Half a warp holds a row, so sums need no barrier."""


SLAB = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""Like `BY_ROW`, for `[8k, 64n]` 16-bit values. It avoids bank conflicts in swizzled memory."""


def load_transposed(ref: Any) -> Array:
    """Load an `[n, 64]` array as `[64, n]`, in the layout of wgmma's results."""
    return plgpu.layout_cast(load(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED), WGMMA)


def store_transposed(ref: Any, value: Array) -> None:
    """Store a `[64, n]` result of wgmma as `[n, 64]`, in the dtype of `ref`."""
    value = plgpu.layout_cast(value.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    store(ref.transpose((1, 0)), value)


def padded_query_rows(rows: int, group: int) -> int:
    """Return the length of the query buffer for `rows` tokens and `group` query heads per KV head.

    Attention reads a whole tile of queries from any row, so a tile's worth of padding follows.
    """
    return round_up(rows, ROWS) + pl.cdiv(TILE, group)
