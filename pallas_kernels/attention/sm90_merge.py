"""The last step of split attention on Hopper: weigh each split's result by its softmax mass."""

import functools
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import Launcher, load, row_layout, store


class Partial(NamedTuple):
    """Attention over some of the keys. A result without mass may hold anything."""

    results: Any  # [..., queries, head]
    lse: Any  # [..., queries], in base 2


def merge_splits(launch: Launcher, far: Partial, near: Partial, group: int, rows: int) -> Array:
    """Merge in the order of the splits, one thread block for each head of each row.

    `far` leads with `[splits, kv_heads, batch]`, and `near` with `[kv_heads, live rows]`. The other
    rows come out as zeros.
    """
    splits, kv_heads, batch, _, head = far.results.shape
    live_rows, layout, dtype = near.results.shape[1], row_layout(head), far.results.dtype
    nodes = live_rows // batch

    def body(far: Partial, near: Partial, out_ref: Any) -> None:
        row, kv_head, member = map(lax.axis_index, ("row", "kv_head", "member"))
        out = out_ref.at[row, kv_head, member]

        @pl.when(row < live_rows)
        def _() -> None:
            query = (kv_head, lax.div(row, nodes), lax.rem(row, nodes) * group + member)
            places: list[tuple[Partial, Any]] = [(far, (split, *query)) for split in range(splits)]
            places.append((near, (kv_head, row, member)))
            masses = [partial.lse[at] for partial, at in places]
            results = [load(partial.results.at[at], layout) for partial, at in places]
            peak = functools.reduce(jnp.maximum, masses)
            weights = [jnp.exp2(mass - peak) for mass in masses]
            terms = [
                weight * jnp.where(weight == 0, 0, result.astype(jnp.float32))
                for weight, result in zip(weights, results, strict=True)
            ]
            total, mass = (functools.reduce(jnp.add, x) for x in (terms, weights))
            store(out, (total / mass).astype(dtype))

        @pl.when(row >= live_rows)
        def _() -> None:
            store(out, plgpu.layout_cast(jnp.zeros(head, dtype), layout))

    return launch(
        body,
        "merge_splits",
        out_type=jax.ShapeDtypeStruct((rows, kv_heads, group, head), dtype),
        grid=(kv_heads, group, rows),
        grid_names=("kv_head", "member", "row"),
    )(far, near).reshape(rows, -1)
