"""The last step of split-KV attention on Hopper: merge the splits by their log-sum-exps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import Launcher, load, row_layout, store


class Partial(NamedTuple):
    """Attention over one split of the keys: each query's result and its log-sum-exp.

    If a query attends to no key of the split, its result may hold anything, NaN included.
    """

    results: Any  # [..., queries, head]
    lse: Any  # [..., queries], in base 2


def merge_splits(
    launch: Launcher, far: Partial, near: Partial, sink_lse: Array | None, group: int, rows: int
) -> Array:
    """Merge the partial results in a fixed order, with one thread block for each head of each row.

    The leading axes of `far` are `[splits, kv_heads, batch]`, and those of `near` are
    `[kv_heads, batch * nodes]`. The result has `rows` rows, of which those past `batch * nodes` are
    zero. An attention sink counts as one more split, whose result is zero. `sink_lse` holds its
    log-sum-exp, `[kv_heads, group]`.
    """
    splits, kv_heads, batch, _, head = far.results.shape
    live_rows, layout, dtype = near.results.shape[1], row_layout(head), far.results.dtype
    nodes = live_rows // batch

    def body(far: Partial, near: Partial, sink_ref: Any, out_ref: Any) -> None:
        row, kv_head, member = map(lax.axis_index, ("row", "kv_head", "member"))
        out = out_ref.at[row, kv_head, member]

        @pl.when(row < live_rows)
        def _() -> None:
            query = (kv_head, lax.div(row, nodes), lax.rem(row, nodes) * group + member)
            sources: list[tuple[Partial, Any]] = [(far, (split, *query)) for split in range(splits)]
            sources.append((near, (kv_head, row, member)))
            lses = [partial.lse[at] for partial, at in sources]
            if sink_ref is not None:
                lses.append(sink_ref[kv_head, member])
            results = [load(partial.results.at[at], layout) for partial, at in sources]
            max_lse = functools.reduce(jnp.maximum, lses)
            weights = [jnp.exp2(lse - max_lse) for lse in lses]
            terms = [
                weight * jnp.where(weight == 0, 0, result.astype(jnp.float32))
                for weight, result in zip(weights, results, strict=False)
            ]
            total, total_weight = (functools.reduce(jnp.add, x) for x in (terms, weights))
            store(out, (total / total_weight).astype(dtype))

        @pl.when(row >= live_rows)
        def _() -> None:
            store(out, plgpu.layout_cast(jnp.zeros(head, dtype), layout))

    return launch(
        body,
        "merge_splits",
        out_type=jax.ShapeDtypeStruct((rows, kv_heads, group, head), dtype),
        grid=(kv_heads, group, rows),
        grid_names=("kv_head", "member", "row"),
    )(far, near, sink_lse).reshape(rows, -1)
