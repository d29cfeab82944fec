"""The kernel for the fused residual add and RMSNorm.

A thread block always sums a whole row, whatever the row count, so the kernel is batch invariant.
"""

import functools
import math
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu import fp4_order
from pallas_kernels.gpu.fp4_order import PIECE
from pallas_kernels.mosaic import Launcher, load, load_sum, row_layout, store
from pallas_kernels.norm.reference import norm_scale


def _count_writers(rows: int, width: int) -> int:
    """Choose how many thread blocks share the writing of one row.

    Each of them reads the whole row, so using several pays only while there are few rows.
    """
    most = 4 if rows <= 16 else 2 if rows <= 32 else 1
    return 1 if width % PIECE else math.gcd(width // PIECE, most)


@functools.partial(jax.jit, static_argnames=("launch", "eps", "zero_centred", "for_fp4"))
def add_norm(
    launch: Launcher,
    residual: Array | None,
    partials: Array | None,
    weight: Array,
    eps: float,
    zero_centred: bool = False,
    for_fp4: bool = False,
) -> tuple[Array, Array]:
    """See `pallas_kernels.norm.reference.add_norm`. The hidden size must be a multiple of 64."""
    ((rows, width),) = {x.shape[-2:] for x in (residual, partials) if x is not None}
    out, writers = fp4_order.Output(rows, width, weight.dtype, for_fp4), _count_writers(rows, width)
    size = PIECE if out.reordered else width // writers
    count, whole, layout = width // writers // size, row_layout(width), row_layout(size)

    def body(residual_ref: Any, partials_ref: Any, weight_ref: Any, *outputs: Any) -> None:
        sum_ref, out_ref, staged = outputs
        row, writer = lax.axis_index("row"), lax.axis_index("writer")
        indices = [writer * count + i for i in range(count)]
        columns = [pl.ds(pl.multiple_of(index * size, size), size) for index in indices]
        weights = [load(weight_ref.at[span], layout) for span in columns]
        terms = [] if residual is None else [load(residual_ref.at[row], whole)]
        if partials is not None:
            terms.append(load_sum(partials_ref.at[:, row], whole).astype(jnp.float32))
        x = sum(terms[1:], terms[0])
        pieces = [x]
        if size < width:
            staged[...] = x
            pieces = [load(staged.at[span], layout) for span in columns]
        squares = jnp.sum(x * x)
        for span, piece in zip(columns, pieces, strict=True):
            store(sum_ref.at[row, span], piece)
        factor = lax.rsqrt(squares / width + eps)
        for index, piece, piece_weight in zip(indices, pieces, weights, strict=True):
            scale = norm_scale(piece_weight.astype(jnp.float32), zero_centred)
            out.store(out_ref, row, index, piece * factor * scale)

    total, written = launch(
        body,
        "add_norm",
        out_type=(jax.ShapeDtypeStruct((rows, width), jnp.float32), out.type),
        grid=(writers, rows),
        grid_names=("writer", "row"),
        scratch_types=[plgpu.SMEM((width,), jnp.float32)],
    )(residual, partials, weight)
    return total, out.result(written)
