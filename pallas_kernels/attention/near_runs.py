"""Attention to the near keys for a whole tile of queries, which pays in a large batch.

A *run* is some consecutive nodes that have the same window, and whose paths each continue the one before.
They share one copy of the window, that of the last node. A chain is one run, or two if it enters a new
group of positions. A masked key adds an exact zero, so a query gets the bits of `attend_near`.
"""

from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.near_keys import Near, Window
from pallas_kernels.attention.online_softmax import BY_QUERY, Softmax, SoftmaxState, slab_rows
from pallas_kernels.attention.thread_block import Block, by_tile
from pallas_kernels.gpu.layouts import SLAB
from pallas_kernels.gpu.pipeline import Pipeline, commit_smem
from pallas_kernels.mosaic import load


class Runs(NamedTuple):
    """The index tables of each sequence's runs, which are numbered from 0."""

    near: Near
    ends: Array  # [batch, nodes]: each run's last node, as a row of `near`
    spans: Array  # [batch, tiles, 2]: a tile's first run, and its last plus one
    limits: Array  # [batch, tiles, 3, queries]: each query's run, and its first and last slot


def find_runs(near: Near, batch: int, group: int, count: int) -> Runs:
    """Divide the nodes into runs, for tiles of `count` queries."""
    start, first, last, committed = jnp.unstack(near.spans.reshape(batch, -1, 4), axis=2)
    path = near.path.reshape(*start.shape, -1)
    unseen = jnp.arange(path.shape[2])[None, None] > (last - committed)[:, :-1, None]
    continues = ((path[:, 1:] == path[:, :-1]) | unseen).all(-1) & (last[:, 1:] >= last[:, :-1])
    breaks = ~(continues & (start[:, 1:] == start[:, :-1]))
    index = jnp.arange(nodes := start.shape[1])
    runs = (breaks[:, None] & (index[:, None] > index[None, :-1])[None]).sum(-1)
    ends = (runs[:, None] <= index[None, :, None]).sum(-1) - 1 + nodes * jnp.arange(batch)[:, None]
    limits = [by_tile(x, group, count, -1) for x in (runs, first, last)]
    spans = jnp.stack([limits[0][..., 0], limits[0].max(-1) + 1], axis=-1)
    return Runs(near, ends, spans, jnp.stack(limits, axis=2))


def _confine(kv: Any, slab: Array) -> None:
    """Move a slab's non-finite values into its keys, where they harm only the queries that see them."""
    keys, values = (load(kv.at[which, slab_rows(slab)], SLAB) for which in range(2))
    finite = jnp.abs(values.astype(jnp.float32)) < jnp.inf
    kv[0, slab_rows(slab)] = jnp.where(finite, keys, jnp.full_like(keys, jnp.nan))
    kv[1, slab_rows(slab)] = jnp.where(finite, values, jnp.zeros_like(values))


def fold_runs(
    block: Block, runs: Runs, pipeline: Pipeline, tile: Array, softmax: Softmax, kv_smem: Any,
    buffers: Any,
) -> SoftmaxState:  # fmt: skip
    """Attend the queries in `softmax` to their near keys. This overwrites the first KV block of `kv_smem`."""
    kv = kv_smem.at[0]

    def fold_run(run: Array, state: SoftmaxState) -> SoftmaxState:
        commit_smem(block.launch)  # the last use of these buffers must end before the copies begin
        window = Window(block, runs.near, pipeline, runs.ends[block.batch, run], kv, buffers)
        window.assemble()
        pl.loop(*window.new_slabs)(lambda slab: _confine(kv, slab))
        commit_smem(block.launch)
        own, first, last = (load(runs.limits.at[block.batch, tile, i], BY_QUERY) for i in range(3))
        return softmax.fold(state, kv, first, jnp.where(own == run, last, -1))

    begin, end = (runs.spans[block.batch, tile, side] for side in range(2))
    return lax.fori_loop(begin, end, fold_run, softmax.begin())
