"""The kernel for the bias, QK norm and RoPE. One thread block handles eight rows of one head."""

import functools
import math
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.gpu.layouts import BY_ROW, ROWS, padded_query_rows
from pallas_kernels.mosaic import Launcher, broadcast, load, store, when
from pallas_kernels.qkv_rope import reference
from pallas_kernels.qkv_rope.reference import Rotation


@functools.partial(
    jax.jit, static_argnames=("launch", "kv_heads", "eps", "dtype", "pass_through_dims", "gated")
)
def qkv_rope(
    launch: Launcher,
    partials: Array,
    bias: Array | None,
    norms: Array | None,
    rotation: Rotation,
    *,
    kv_heads: int,
    eps: float,
    dtype: DTypeLike,
    pass_through_dims: int = 0,
    gated: bool = False,
) -> tuple[Array, Array]:
    """See `pallas_kernels.qkv_rope.reference.qkv_rope`.

    The queries get padding rows, which are never written, so that attention can read a whole tile
    from any row.
    """
    live_rows, half = rotation.cos.shape
    head = 2 * half + pass_through_dims
    if not reference.has_rope_kernel(head, 2 * half):
        options: Any = {"kv_heads": kv_heads, "eps": eps, "pass_through_dims": pass_through_dims}
        return reference.qkv_rope(
            partials, bias, norms, rotation, dtype=dtype, gated=gated, **options
        )
    partials = pad_axis(partials, 1, ROWS)
    rotation = Rotation(*(pad_axis(factor, 0, ROWS) for factor in rotation))
    count, rows, width = partials.shape
    # The start and width of a head's pieces: the two halves that RoPE rotates, and any rest.
    pieces = [(0, half), (half, half), (2 * half, pass_through_dims)][: 2 + bool(pass_through_dims)]
    query_heads = (width // head - 2 * kv_heads) // (1 + gated)
    group = query_heads // kv_heads

    def body(partials_ref: Any, bias_ref: Any, norms_ref: Any, *refs: Any) -> None:
        rotation_refs, q_ref, new_kv_ref = refs
        index = lax.axis_index("head")
        first = head * (index + jnp.minimum(index, query_heads) if gated else index)
        tile = pl.ds(lax.axis_index("rows") * ROWS, ROWS)

        def load_broadcast(ref: Any) -> Array:
            vector = load(ref, BY_ROW.reduce(0)).astype(jnp.float32)
            return broadcast(vector, (ROWS, len(vector)), 1, BY_ROW)

        def read(start: int, size: int) -> Array:
            columns = pl.ds(pl.multiple_of(first + start, math.gcd(half, head)), size)
            terms = [load(partials_ref.at[split, tile, columns], BY_ROW) for split in range(count)]
            x = functools.reduce(jnp.add, terms)
            return x if bias is None else x + load_broadcast(bias_ref.at[columns])

        projected = [read(*piece) for piece in pieces]
        cos, sin = (load(ref.at[tile], BY_ROW) for ref in rotation_refs)

        def normed(which: int) -> list[Array]:
            a, b, *rest = projected
            squares = sum((jnp.sum(x * x, axis=1) for x in rest), jnp.sum(a * a + b * b, axis=1))
            scale = lax.rsqrt(squares / head + eps)
            return [
                x
                * broadcast(scale, x.shape, 0, BY_ROW)
                * load_broadcast(norms_ref.at[which, start : start + size])
                for x, (start, size) in zip(projected, pieces, strict=True)
            ]

        def rotate(which: int) -> list[Array]:
            a, b, *rest = projected if norms is None else normed(which)
            return [a * cos - b * sin, b * cos + a * sin, *rest]

        def write(ref: Any, values: list[Array]) -> None:
            for x, piece in zip(values, pieces, strict=True):
                store(ref.at[:, pl.ds(*piece)], x.astype(dtype))

        def write_query() -> None:
            write(q_ref.at[lax.div(index, group), tile, lax.rem(index, group)], rotate(0))

        if group:
            when(index < query_heads)(write_query)

        @when((index >= query_heads) & (index < query_heads + kv_heads))
        def _() -> None:
            write(new_kv_ref.at[0, index - query_heads, tile], rotate(1))

        @when(index >= query_heads + kv_heads)
        def _() -> None:
            write(new_kv_ref.at[1, index - query_heads - kv_heads, tile], projected)

    stored_group = max(group, 1)  # a kernel cannot have an empty output
    query_shape = (kv_heads, padded_query_rows(rows, stored_group), stored_group, head)
    queries, new_kv = launch(
        body,
        "qkv_rope",
        out_type=(
            jax.ShapeDtypeStruct(query_shape, dtype),
            jax.ShapeDtypeStruct((2, kv_heads, rows, head), dtype),
        ),
        grid=(query_heads + 2 * kv_heads, rows // ROWS),
        grid_names=("head", "rows"),
    )(partials, bias, norms, rotation)
    return queries[:, :, :group], new_kv[:, :, :live_rows]
