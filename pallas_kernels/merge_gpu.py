"""The last step of split attention on Hopper: weigh each split's result by its softmax mass."""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from pallas_kernels.mosaic import BY_ROW, ROWS, Launcher, load, store

LANES = 32
"""Each log-mass is stored this many times over, as wide as the columns that one block merges."""


def merge_splits(
    launch: Launcher,
    results: Float[Array, "splits kv_heads rows group head"],
    log_masses: Float[Array, "splits kv_heads rows group lanes"],
    live_rows: int,
    dtype: DTypeLike,
) -> Float[Array, "rows width"]:
    """Merge in the order of the splits. One that saw no key weighs exactly zero.

    Masses are base-2 logarithms. Rows from `live_rows` on were never written and come out as zeros.
    """
    splits, kv_heads, rows, group, head = results.shape

    def body(results_ref: Any, masses_ref: Any, out_ref: Any) -> None:
        index, start = lax.axis_index("head"), lax.axis_index("rows") * ROWS
        column = lax.axis_index("columns") * LANES
        at = (lax.div(index, group), pl.ds(start, ROWS), lax.rem(index, group))
        masses = [load(masses_ref.at[split, *at], BY_ROW) for split in range(splits)]
        columns = pl.ds(pl.multiple_of(column, LANES), LANES)
        terms = [load(results_ref.at[split, *at, columns], BY_ROW) for split in range(splits)]
        peak = functools.reduce(jnp.maximum, masses)
        weights = [jnp.exp2(mass - peak) for mass in masses]
        total = functools.reduce(jnp.add, map(jnp.multiply, weights, terms))
        out = total / functools.reduce(jnp.add, weights)
        row = start + plgpu.broadcasted_iota(jnp.int32, (ROWS, LANES), 0, layout=BY_ROW)
        columns = pl.ds(pl.multiple_of(index * head + column, LANES), LANES)
        out = jnp.where(row < live_rows, out, 0).astype(dtype)
        store(out_ref.at[pl.ds(start, ROWS), columns], out)

    return launch(
        body,
        "merge_splits",
        out_type=jax.ShapeDtypeStruct((rows, kv_heads * group * head), dtype),
        grid=(rows // ROWS, kv_heads * group, head // LANES),
        grid_names=("rows", "head", "columns"),
    )(results, log_masses)
