"""The last step of split-KV attention: merge the splits by their log-sum-exps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import Launcher, broadcast, load, row_layout, store, when

_WARPS, _LANES = 4, 32
NO_SPLITS = -1e20
"""The first `Merged.exponent`. It is far above an empty split's log-sum-exp, whose weight is thus zero."""


class Partial(NamedTuple):
    """Attention over one split of the keys: each query's result and its log-sum-exp.

    If a query attends to no key of the split, its result may hold anything, NaN included.
    """

    results: Any  # [..., queries, head]
    lse: Any  # [..., queries], in base 2


class Merged(NamedTuple):
    """The splits so far: the sums of their weighted results and of their weights.

    Both are divided by `2**exponent`.
    """

    totals: tuple[Any, ...]  # each holds some of the head's elements
    exponent: Any
    weight: Any


def add_split(
    merged: Merged, results: Sequence[Array], lse: Array, for_each_element: Callable[[Array], Array]
) -> Merged:
    """Add one split, whose `results` are finite if it is empty, and have been rounded to bfloat16.

    Two kernels must get the same bits from this, whichever products the compiler fuses into additions.
    So every product is exact: the sums are rescaled by a power of two, and a weight has only 16 bits.
    """
    exponent = jnp.maximum(merged.exponent, jnp.round(lse))
    biased = jnp.maximum(merged.exponent - exponent + 127, 0).astype(jnp.int32)
    bits = biased << 23, lax.bitcast_convert_type(jnp.exp2(lse - exponent), jnp.int32) & -256
    rescale, weight = (lax.bitcast_convert_type(x, jnp.float32) for x in bits)
    old, new = for_each_element(rescale), for_each_element(weight)
    totals = tuple(
        total * old + new * result.astype(jnp.float32)
        for total, result in zip(merged.totals, results, strict=True)
    )
    return Merged(totals, exponent, merged.weight * rescale + weight)


def _head_for_each_warp(head: int) -> Any:
    """Return a register layout for `[4, head]` values, in which a thread loads several at once."""
    vector = min(head // _LANES, 8)
    tiling = plgpu.Tiling(((_WARPS, _LANES * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def merge_splits(
    launch: Launcher,
    far: Partial | Merged,
    near: Partial | None,
    sink_lse: Array | None,
    nodes: int,
    group: int,
    rows: int,
) -> Array:
    """Merge the partial results in a fixed order, with a warp or a thread block for each head of each row.

    The leading axes of `far` are `[splits, kv_heads, batch]`. If it is already merged, it lacks the first.
    Those of `near` are `[kv_heads, batch * nodes]`, and it is None if `far` includes the near keys. The
    result has `rows` rows, of which those past `batch * nodes` are zero.

    An attention sink counts as one more split, whose result is zero. `sink_lse` holds its log-sum-exp,
    `[kv_heads, group]`. A query that sees no key gets NaN, as in the reference.
    """
    kv_heads, batch, _, head = jax.tree.leaves(far)[0].shape[-4:]
    live_rows, by_warp, dtype = batch * nodes, kv_heads % _WARPS == 0, jnp.bfloat16
    layout = _head_for_each_warp(head) if by_warp else row_layout(head)

    def body(far: Partial | Merged, near: Any, sink_ref: Any, out_ref: Any) -> None:
        row, index, member = map(lax.axis_index, ("row", "kv_head", "member"))
        kv_head = pl.ds(index * _WARPS, _WARPS) if by_warp else index
        out = out_ref.at[row, kv_head, member]

        def for_each_head(ref: Any, at: Any) -> Array:
            return load(ref.at[at], layout.reduce(1)) if by_warp else ref[at]

        def for_each_element(x: Array) -> Array:
            return broadcast(x, out.shape, 0, layout) if by_warp else x

        def read(partial: Partial, *at: Any) -> tuple[list[Array], Array]:
            result, lse = load(partial.results.at[at], layout), for_each_head(partial.lse, at)
            is_empty = for_each_element(lse) < NO_SPLITS
            return [jnp.where(is_empty, 0, result.astype(jnp.float32))], lse

        def zeros() -> Array:
            return plgpu.layout_cast(jnp.zeros(out.shape, jnp.float32), layout)

        @when(row < live_rows)
        def _() -> None:
            query = (kv_head, lax.div(row, nodes), lax.rem(row, nodes) * group + member)
            if isinstance(far, Merged):
                scalars = (for_each_head(ref, query) for ref in (far.exponent, far.weight))
                merged = Merged((load(far.totals[0].at[query], layout),), *scalars)
                splits = []
            else:
                merged = Merged((zeros(),), NO_SPLITS, 0.0)
                splits = [read(far, split, *query) for split in range(far.lse.shape[0])]
            if near is not None:
                splits.append(read(near, kv_head, row, member))
            if sink_ref is not None:
                splits.append(([zeros()], for_each_head(sink_ref, (kv_head, member))))
            for results, lse in splits:
                merged = add_split(merged, results, lse, for_each_element)
            store(out, (merged.totals[0] / for_each_element(merged.weight)).astype(dtype))

        @when(row >= live_rows)
        def _() -> None:
            store(out, zeros().astype(dtype))

    return launch(
        body,
        "merge_splits",
        approximate=True,
        out_type=jax.ShapeDtypeStruct((rows, kv_heads, group, head), dtype),
        grid=(kv_heads // _WARPS if by_warp else kv_heads, group, rows),
        grid_names=("kv_head", "member", "row"),
    )(far, near, sink_lse).reshape(rows, -1)
