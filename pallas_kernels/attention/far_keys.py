"""Attention to the far keys, for one tile of queries and one KV head.

A thread block either stores each of its splits for `merge_splits`, or takes all the splits and merges
them itself. Both ways give the same bits. In a large batch, it goes on to the near keys (`near_runs.py`).
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.merge_kernel import (
    NO_SPLITS,
    Merged,
    Partial,
    add_split,
)
from pallas_kernels.attention.near_keys import window_scratch
from pallas_kernels.attention.near_runs import Runs, fold_runs
from pallas_kernels.attention.online_softmax import (
    BY_QUERY,
    Softmax,
    SoftmaxState,
    for_each_key,
    for_each_query,
    zero_unused,
)
from pallas_kernels.attention.reference import KEY_BLOCK
from pallas_kernels.attention.thread_block import Block
from pallas_kernels.gpu.layouts import (
    ROWS,
    TILE,
    store_transposed,
)
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import load, store, when


class Far(NamedTuple):
    """The index tables for the far keys: what each tile of queries reads from the KV cache."""

    spans: Array  # [batch, tiles, 3]: the cache's sequence, the first position, the last plus one
    limits: Array  # [batch, tiles, 2, queries]: each query's first and last position


class Schedule(NamedTuple):
    """How the far keys are divided among thread blocks. Only `splits` affects a sum's order."""

    splits: int
    workers: int  # the number of thread blocks that share a tile's splits
    stages: int  # the depth of the pipeline that copies KV blocks into shared memory
    merges: bool = False  # whether a tile's only thread block merges the splits


class _Tile:
    """One thread block's tile of queries, and the KV blocks that it reads."""

    def __init__(
        self, block: Block, far: Far, schedule: Schedule, pipeline: Pipeline, index: Array
    ) -> None:
        self.block, self.splits, self.pipeline = block, schedule.splits, pipeline
        self.index, self.count = index, far.limits.shape[-1]
        self.first_query = pl.multiple_of(index * self.count, ROWS)
        self.own = block.kv_head, block.batch, pl.ds(self.first_query, self.count)
        self.sequence, begin, self.end = (far.spans[block.batch, index, i] for i in range(3))
        self.lowest, self.beyond = lax.div(begin, KEY_BLOCK), pl.cdiv(self.end, KEY_BLOCK)
        self._limits_ref: Any = far.limits.at[block.batch, index]
        # With one stage, the limits are reread in each step to free registers for an SM's third block.
        self._limits = self._read_limits() if schedule.stages > 1 else None

    def _read_limits(self) -> list[Array]:
        return [load(self._limits_ref.at[side], BY_QUERY) for side in range(2)]

    def first_block(self, split: Array | int) -> Array:
        """Return the index of a split's first KV block. If the split is empty, it is `beyond` or more."""
        behind = lax.rem(self.lowest, self.splits)
        return self.lowest + lax.rem(split + self.splits - behind, self.splits)

    def count_blocks(self, first: Array) -> Array:
        return lax.div(self.beyond - first + self.splits - 1, self.splits)

    def take_queries(self, softmax: Softmax, queries: int) -> None:
        source = self.block.queries.at[self.block.kv_head]
        softmax.take_queries(source, self.block.batch * queries + self.first_query)

    def fetch(self, kv_smem: Any, index: Array, step: Array) -> None:
        """Start to copy KV block `index` for a step of the pipeline."""
        slot = self.pipeline.slot(step)
        self.block.fetch(self.sequence, index * KEY_BLOCK, kv_smem.at[slot], self.pipeline, slot)

    def fold(
        self, softmax: Softmax, state: SoftmaxState | None, kv_smem: Any, index: Array, step: Array,
        steps: Array, later: Array,
    ) -> SoftmaxState:  # fmt: skip
        """Add KV block `index` to the softmax, and then start to copy block `later` into its slot."""
        slot, start = self.pipeline.slot(step), index * KEY_BLOCK
        first, last = self._limits or self._read_limits()
        self.pipeline.wait(slot, step, steps)
        zero_unused(kv_smem.at[slot, 1], self.end - start)  # `softmax.fold` commits this write
        state = softmax.fold(state, kv_smem.at[slot], first - start, last - start)
        loaded = not self.block.launch.instructions.wgmma
        self.pipeline.refill(step, steps, functools.partial(self.fetch, kv_smem, later), loaded)
        return state


def _near_scratch(block: Block, runs: Runs | None) -> list[Any]:
    return [] if runs is None else window_scratch(block.launch, runs.near)


def attend_splits(
    block: Block, tables: tuple[Far, Runs | None], out: Partial, pipelines: Sequence[Pipeline],
    task: Array, schedule: Schedule, queries: int,
) -> None:  # fmt: skip
    """Attend a tile of queries to each split that falls to this thread block, and store the results.

    `task` numbers the pair of worker and tile, and `queries` is the count for one sequence and KV head.
    With `Runs`, the last worker also stores the near keys' result, as one more split.
    """
    (far, runs), pipeline = tables, pipelines[0]
    tiles, (splits, workers, stages, _) = far.limits.shape[1], schedule
    worker, tile = lax.div(task, tiles), _Tile(block, far, schedule, pipeline, lax.rem(task, tiles))

    def work(softmax: Softmax, kv_smem: Any, *buffers: Any) -> None:
        def fill_pipeline(split: Array) -> None:
            first = tile.first_block(split)
            steps = jnp.minimum(tile.count_blocks(first), stages)
            pl.loop(0, steps)(lambda step: tile.fetch(kv_smem, first + step * splits, step))

        def attend_split(turn: Array) -> None:
            split = turn * workers + worker
            first, at = tile.first_block(split), (split, *tile.own)
            steps = tile.count_blocks(first)

            def add_block(step: Array, state: SoftmaxState) -> SoftmaxState:
                index = first + step * splits
                later = index + stages * splits
                return tile.fold(softmax, state, kv_smem, index, step, steps, later)

            state = lax.fori_loop(0, steps, add_block, softmax.begin())
            if workers < splits:  # the next split's blocks arrive while this one's result is stored
                when(split + workers < splits)(lambda: fill_pipeline(split + workers))
            when(steps > 0)(lambda: softmax.finish(state, out.results.at[at], out.lse.at[at]))
            when(steps <= 0)(lambda: softmax.skip(out.lse.at[at]))

        fill_pipeline(worker)
        tile.take_queries(softmax, queries)
        pl.loop(0, splits // workers)(attend_split)
        if runs is not None:

            @when(worker == workers - 1)
            def _() -> None:
                state = fold_runs(block, runs, pipelines[1], tile.index, softmax, kv_smem, buffers)
                softmax.finish(state, *(ref.at[splits, *tile.own] for ref in out))

    block.with_softmax(tile.count, stages, work, *_near_scratch(block, runs))


def attend_and_merge(
    block: Block, tables: tuple[Far, Runs], out: Merged, pipelines: Sequence[Pipeline],
    task: Array, schedule: Schedule, queries: int,
) -> None:  # fmt: skip
    """Attend tile `task` to all the splits in turn and then to its near keys, and merge in registers.

    One pipeline runs through all the splits that are not empty, so the copies never pause.
    """
    (far, runs), (pipeline, near_pipeline) = tables, pipelines
    tile, splits = _Tile(block, far, schedule, pipeline, task), schedule.splits
    steps = tile.beyond - tile.lowest

    def first_from(split: Array | int) -> Array:
        """Return the first KV block of this split or, if it is empty, of the next that is not."""
        first = tile.first_block(split)
        return jnp.where(first < tile.beyond, first, tile.lowest)

    def after(index: Array) -> Array:
        in_next_split = first_from(lax.rem(index, splits) + 1)
        return jnp.where(index + splits < tile.beyond, index + splits, in_next_split)

    def work(softmax: Softmax, kv_smem: Any, *buffers: Any) -> None:
        def with_split(merged: Merged, state: SoftmaxState) -> Merged:
            results, lse = softmax.normalised(state)
            rounded = [x.astype(block.cache.dtype) for x in results]
            return add_split(merged, rounded, lse, for_each_key)

        def prefetch(step: Array, index: Array) -> Array:
            tile.fetch(kv_smem, index, step)
            return after(index)

        def add_block(_: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, step, index, later = carry
            state = tile.fold(softmax, state, kv_smem, index, step, steps, later)
            return state, step + 1, after(index), after(later)

        def merge_split(_: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            merged, step, index, later = carry
            carry = add_block(0, (None, step, index, later))  # many splits have no other block
            state, *place = lax.fori_loop(1, tile.count_blocks(index), add_block, carry)
            return with_split(merged, state), *place

        later = lax.fori_loop(0, jnp.minimum(steps, schedule.stages), prefetch, first_from(0))
        tile.take_queries(softmax, queries)
        scalars = (for_each_query(x, tile.count) for x in (NO_SPLITS, 0))
        carry = Merged(softmax.begin().out, *scalars), jnp.int32(0), first_from(0), later
        merged, *_ = lax.fori_loop(0, jnp.minimum(steps, splits), merge_split, carry)
        near = fold_runs(block, runs, near_pipeline, task, softmax, kv_smem, buffers)
        merged = with_split(merged, near)
        for chunk, total in enumerate(merged.totals):
            store_transposed(out.totals[0].at[*tile.own, pl.ds(chunk * TILE, TILE)], total)
        store(out.exponent.at[tile.own], merged.exponent)
        store(out.weight.at[tile.own], merged.weight)

    block.with_softmax(tile.count, schedule.stages, work, *_near_scratch(block, runs))
