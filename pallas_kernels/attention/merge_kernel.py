"""The last step of split-KV attention: merge the splits by their log-sum-exps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import Launcher, broadcast, load, row_layout, store

_WARPS, _LANES = 4, 32


class Partial(NamedTuple):
    """Attention over one split of the keys: each query's result and its log-sum-exp.

    If a query attends to no key of the split, its result may hold anything, NaN included.
    """

    results: Any  # [..., queries, head]
    lse: Any  # [..., queries], in base 2


def _head_for_each_warp(head: int) -> Any:
    """Return a register layout for `[4, head]` values, in which a thread loads several at once."""
    vector = min(head // _LANES, 8)
    tiling = plgpu.Tiling(((_WARPS, _LANES * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def merge_splits(
    launch: Launcher, far: Partial, near: Partial, sink_lse: Array | None, group: int, rows: int
) -> Array:
    """Merge the partial results in a fixed order, with a warp or a thread block for each head of each row.

    The leading axes of `far` are `[splits, kv_heads, batch]`, and those of `near` are
    `[kv_heads, batch * nodes]`. The result has `rows` rows, of which those past `batch * nodes` are
    zero. An attention sink counts as one more split, whose result is zero. `sink_lse` holds its
    log-sum-exp, `[kv_heads, group]`.
    """
    splits, kv_heads, batch, _, head = far.results.shape
    live_rows, dtype = near.results.shape[1], far.results.dtype
    nodes, by_warp = live_rows // batch, kv_heads % _WARPS == 0
    layout = _head_for_each_warp(head) if by_warp else row_layout(head)

    def body(far: Partial, near: Partial, sink_ref: Any, out_ref: Any) -> None:
        row, index, member = map(lax.axis_index, ("row", "kv_head", "member"))
        kv_head = pl.ds(index * _WARPS, _WARPS) if by_warp else index
        out = out_ref.at[row, kv_head, member]

        def read_lse(ref: Any, at: Any) -> Array:
            return load(ref.at[at], layout.reduce(1)) if by_warp else ref[at]

        def for_each_element(x: Array) -> Array:
            return broadcast(x, out.shape, 0, layout) if by_warp else x

        @pl.when(row < live_rows)
        def _() -> None:
            query = (kv_head, lax.div(row, nodes), lax.rem(row, nodes) * group + member)
            sources: list[tuple[Partial, Any]] = [(far, (split, *query)) for split in range(splits)]
            sources.append((near, (kv_head, row, member)))
            lses = [read_lse(partial.lse, at) for partial, at in sources]
            if sink_ref is not None:
                lses.append(read_lse(sink_ref, (kv_head, member)))
            results = [load(partial.results.at[at], layout) for partial, at in sources]
            max_lse = functools.reduce(jnp.maximum, lses)
            weights = [for_each_element(jnp.exp2(lse - max_lse)) for lse in lses]
            terms = [
                weight * jnp.where(weight == 0, 0, result.astype(jnp.float32))
                for weight, result in zip(weights, results, strict=False)
            ]
            total, total_weight = (functools.reduce(jnp.add, x) for x in (terms, weights))
            store(out, (total / total_weight).astype(dtype))

        @pl.when(row >= live_rows)
        def _() -> None:
            store(out, plgpu.layout_cast(jnp.zeros(out.shape, dtype), layout))

    return launch(
        body,
        "merge_splits",
        out_type=jax.ShapeDtypeStruct((rows, kv_heads, group, head), dtype),
        grid=(kv_heads // _WARPS if by_warp else kv_heads, group, rows),
        grid_names=("kv_head", "member", "row"),
    )(far, near, sink_lse).reshape(rows, -1)
