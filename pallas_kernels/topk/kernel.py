"""The top-k log-probabilities, in two kernels.

The first finds the top-k and the log-sum-exp of each *run*, a chunk of up to 4,096 columns of a
row. The second merges the runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.reference import MASKED_SCORE
from pallas_kernels.batch_invariant import pad_axis, round_up
from pallas_kernels.mosaic import Launcher, load, row_layout
from pallas_kernels.topk import reference

MAX_K = 32
"""The largest `k` for the kernels, which find one value at a time. Above it, XLA's sort is used."""


def _iota(width: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=row_layout(width))


def _load_prefix(ref: Any, count: int) -> Array:
    """Load a row of which only the first `count` entries were written. The rest read as -inf."""
    (width,) = ref.shape
    return jnp.where(_iota(width) < count, load(ref, row_layout(width)), -jnp.inf)


def _logsumexp(x: Array) -> Array:
    peak = jnp.maximum(x.max(), MASKED_SCORE)
    return peak + jnp.log(jnp.exp(x - peak).sum())


def _take_topk(x: Array, columns: Array, k: int, last: int, keep: Callable[..., None]) -> None:
    """Call `keep(rank, value, column)` for each top-k value. In a tie, the lowest column wins."""

    def take(rank: Array, x: Array) -> Array:
        value = x.max()
        column = jnp.where(x == value, columns, last).min()
        keep(rank, value, jnp.clip(column, 0, last))
        return jnp.where(columns == column, -jnp.inf, x)

    lax.fori_loop(0, k, take, x)


@functools.partial(jax.jit, static_argnames=("launch", "k"))
def topk_logprobs(
    launch: Launcher, logits: Array, shared: Array | None = None, *, k: int
) -> tuple[Array, Array]:
    """See `pallas_kernels.topk.reference.topk_logprobs`."""
    if k > MAX_K:
        return reference.topk_logprobs(logits, shared, k=k)
    rows, last = len(logits), logits.shape[1] - 1
    logits = pad_axis(logits, 1, 128, -jnp.inf)
    shared = None if shared is None else pad_axis(shared, 1, 128)
    width = logits.shape[1]
    run = min(width, 2048 if width <= 2**16 else 4096)
    runs = pl.cdiv(width, run)

    def within_run(
        logits_ref: Any, shared_ref: Any, values_ref: Any, columns_ref: Any, lse_ref: Any
    ) -> None:
        row, index = lax.axis_index("row"), lax.axis_index("run")
        start = pl.multiple_of(jnp.minimum(index * run, width - run), 128)  # the last two overlap
        columns = start + _iota(run)
        x = load(logits_ref.at[row, pl.ds(start, run)], row_layout(run))
        if shared is not None:
            group = lax.div(row, rows // len(shared))
            x += load(shared_ref.at[group, pl.ds(start, run)], row_layout(run))
        x = jnp.where(columns >= index * run, x, -jnp.inf)
        lse_ref[row, index] = _logsumexp(x)

        def keep(rank: Array, value: Array, column: Array) -> None:
            values_ref[row, index * k + rank] = value
            columns_ref[row, index * k + rank] = column

        _take_topk(x, columns, k, last, keep)

    def across_runs(
        values_ref: Any, columns_ref: Any, lse_ref: Any, out_ref: Any, chosen_ref: Any
    ) -> None:
        row = lax.axis_index("row")
        values = _load_prefix(values_ref.at[row], runs * k)
        columns = load(columns_ref.at[row], row_layout(len(values)))
        lse = _logsumexp(_load_prefix(lse_ref.at[row], runs))

        def keep(rank: Array, value: Array, column: Array) -> None:
            out_ref[row, rank] = value - lse
            chosen_ref[row, rank] = column

        _take_topk(values, columns, k, last, keep)

    def pair(count: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((rows, count), dtype) for dtype in (jnp.float32, jnp.int32)]

    found = launch(
        within_run,
        "topk_within_runs",
        approximate=True,
        out_type=(*pair(round_up(runs * k, 128)), pair(round_up(runs, 128))[0]),
        grid=(runs, rows),
        grid_names=("run", "row"),
    )(logits, shared)
    return launch(
        across_runs, "topk_across_runs", out_type=tuple(pair(k)), grid=(rows,), grid_names=("row",)
    )(*found)
