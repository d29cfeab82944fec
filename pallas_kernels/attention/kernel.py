"""Split-KV attention, which reads only the filled part of the KV cache.

For batch invariance, a query's keys are split by their absolute positions. A tree node then adds
the same numbers in the same order as plain decoding does at the node's position.

- The *near* keys are those in the query's own aligned group of 32 positions and in the group before
  it. They include every uncommitted token that the query attends to. Each node has a thread block
  that gathers its ancestors into the slots of their positions.
- The *far* keys are the earlier ones. They are all committed, so the nodes of a sequence share
  them. Key block `j` belongs to split `j % SPLITS`, whatever the cache's capacity, and a masked key
  adds an exact zero.

One launch computes the partial results of both kinds, and `merge_splits` combines them. In a larger
batch, the nodes of a chain share their near keys. In a larger one still, a single thread block takes all
the keys of a tile of queries, and merges their splits itself.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.far_keys import Far, Schedule, attend_and_merge, attend_splits
from pallas_kernels.attention.merge_kernel import (
    Merged,
    Partial,
    merge_splits,
)
from pallas_kernels.attention.near_keys import Near, attend_near, near_pipeline
from pallas_kernels.attention.near_runs import find_runs
from pallas_kernels.attention.reference import (
    KEY_BLOCK,
    Pages,
    PromptView,
    Sinks,
    TreeView,
    capacity_of,
    check_attention,
    near_start,
)
from pallas_kernels.attention.thread_block import Block, by_tile
from pallas_kernels.batch_invariant import pad_axis, round_to, round_up
from pallas_kernels.gpu.layouts import NUM_SMS, ROWS, padded_query_rows
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import Launcher

SPLITS = 16
MAX_QUERY_TILE, MAX_TILE_ELEMENTS = 32, 32 * 256
"""The most queries in one tile, and the most elements. More running sums would spill from the registers."""
QUERY_BYTES = 26 * 1024
"""The shared memory that is kept for a tile's queries, its softmax weights and its reductions."""
SHORT_CACHE = 4096
"""The most tokens of a *short* KV cache, in which a split has at most four KV blocks."""
MIN_MERGING_TILES, MAX_MERGING_HEAD = 192, 128
"""A thread block merges its own splits if most SMs then get two blocks, and the sums fit its registers."""
MAX_NODE_BLOCKS = 2 * NUM_SMS
"""The most thread blocks for the near keys of single nodes, if the nodes can share them."""


class _Tasks(NamedTuple):
    """One kind of thread block, and how many of them a launch has for each sequence and KV head."""

    run: Callable[..., None]
    number: int
    tables: Any
    out_type: Partial | Merged
    pipelines: tuple[Pipeline, ...]


def _merges(splits: int, tiles: int, capacity: int, head: int) -> bool:
    """Return whether each of the launch's `tiles` gets a single thread block, which merges its splits.

    In a cache that is not short, one long sequence could then keep the other SMs waiting.
    """
    fits = head <= MAX_MERGING_HEAD and capacity <= SHORT_CACHE
    return fits and splits > 1 and tiles >= MIN_MERGING_TILES


def _count_workers(splits: int, most: int) -> int:
    return max(count for count in range(1, max(most, 1) + 1) if splits % count == 0)


def _schedule(
    splits: int,
    tiles: int,
    queries: int,
    capacity: int,
    head: int,
    most_bytes: int,
    takes_near: bool = False,
) -> Schedule:
    """Choose the number of thread blocks for each tile of `queries`, and their pipeline depth.

    In a small grid, each thread block gets a deep pipeline. In a large grid, the blocks on an SM
    hide one another's memory latency, so each gets less shared memory.

    If the pipelined blocks of a short cache cannot all run at once, pipelining is off. That frees shared
    memory for more blocks on each SM. It is also off if two KV blocks do not fit in the `most_bytes` of one
    thread block.
    """
    workers = _count_workers(splits, 8 * NUM_SMS // tiles)
    smem_bytes = (96 if tiles * workers <= NUM_SMS else 64) * 1024
    steps, block_bytes = pl.cdiv(capacity, KEY_BLOCK * splits), 4 * KEY_BLOCK * head
    at_once = NUM_SMS * min(3, most_bytes // (2 * block_bytes))
    if _merges(splits, tiles, capacity, head):
        return Schedule(splits, 1, 64 * 1024 // block_bytes, merges=True)
    if capacity <= SHORT_CACHE and takes_near:  # an SM has the registers for two such blocks
        workers = _count_workers(splits, 2 * NUM_SMS // tiles)
        return Schedule(splits, workers, 64 * 1024 // block_bytes)
    if capacity <= SHORT_CACHE and tiles * workers > at_once:
        # With a full tile, a loop over splits would take the registers of an SM's third block.
        return Schedule(splits, splits if queries == MAX_QUERY_TILE else workers, 1)
    stages = max(2, smem_bytes // block_bytes)
    return Schedule(splits, workers, min(stages, steps, (most_bytes - QUERY_BYTES) // block_bytes))


def _count_splits(capacity: int) -> int:
    """Return the number of far splits. A short cache gets fewer, as the rest would be empty."""
    return min(SPLITS, capacity // KEY_BLOCK)


def _query_tile(batch: int, nodes: int, kv_heads: int, group: int, head: int, splits: int) -> int:
    """Choose the number of queries in a tile. Small tiles are faster while there are idle SMs."""
    total, tiles = nodes * group, 2 * NUM_SMS // (batch * kv_heads * splits)
    most = min(MAX_QUERY_TILE, MAX_TILE_ELEMENTS // head)
    return round_up(pl.cdiv(total, max(tiles, pl.cdiv(total, most))), ROWS)


def _partial_types(
    batch: int, nodes: int, path: int, kv_heads: int, group: int, head: int, splits: int, capacity: int
) -> tuple[Partial | Merged, Partial | None]:  # fmt: skip
    """Return the shapes and dtypes of the far keys' partial results, and of the near keys' if apart."""
    count = _query_tile(batch, nodes, kv_heads, group, head, splits)
    queries = round_up(nodes * group, count)

    def partial_type(*shape: int) -> Partial:
        results = jax.ShapeDtypeStruct((*shape, head), jnp.bfloat16)
        return Partial(results, jax.ShapeDtypeStruct(shape, jnp.float32))

    far = partial_type(splits, kv_heads, batch, queries)
    if _merges(splits, batch * kv_heads * queries // count, capacity, head):
        totals, scalars = (jax.ShapeDtypeStruct(x.shape[1:], jnp.float32) for x in far)
        return Merged((totals,), scalars, scalars), None
    may_be_chain = 1 < nodes <= path and head <= MAX_MERGING_HEAD
    if may_be_chain and batch * nodes * kv_heads > MAX_NODE_BLOCKS:
        return partial_type(splits + 1, kv_heads, batch, queries), None
    return far, partial_type(kv_heads, batch * nodes, round_up(group, ROWS))


def attention_scratch(
    batch: int, nodes: int, path: int, capacity: int, kv_heads: int, group: int, head: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """See `pallas_kernels.attention.reference.attention_scratch`."""
    splits = _count_splits(capacity)
    far, near = _partial_types(batch, nodes, path, kv_heads, group, head, splits, capacity)
    names = ("far", "far_exponent", "far_weight") if isinstance(far, Merged) else ("far", "far_lse")
    return dict(zip((*names, "near", "near_lse"), jax.tree.leaves((far, near)), strict=False))


def _far_tables(queries: Array, splits: int, sequences: Array, first: Array, last: Array) -> Far:
    """Build the `Far` tables from the nodes' `first` and `last` positions, `[batch, nodes]`."""
    kv_heads, _, group, head = queries.shape
    count = _query_tile(len(first), first.shape[1], kv_heads, group, head, splits)
    first, last = by_tile(first, group, count, 2**30), by_tile(last, group, count, -1)
    sequences = jnp.broadcast_to(sequences[:, None], first.shape[:2])
    spans = jnp.stack([sequences, first.min(-1), last.max(-1) + 1], axis=-1)
    return Far(spans, jnp.stack([first, last], axis=2))


def _attend(
    launch: Launcher, queries: Array, cache: Array, pages: Pages, layer: Array, far: Far,
    near: Near | None, nodes: int, scale: float,
) -> tuple[Any, Any]:  # fmt: skip
    """Launch the kernel. Return the far keys' results, and the near keys' if there are any."""
    kv_heads, _, group, head = queries.shape
    batch, tiles, _, count = far.limits.shape
    capacity = capacity_of(cache, pages)
    splits = 1 if near is None else _count_splits(capacity)
    if queries.shape[1] < (rows := padded_query_rows(batch * nodes, group)):
        queries = pad_axis(queries, 1, rows)
    path = 0 if near is None else near.path.shape[1]
    far_type, near_type = _partial_types(
        batch, nodes, path, kv_heads, group, head, splits, capacity
    )

    sizes = batch * kv_heads * tiles, count, capacity, head, launch.instructions.smem_bytes
    schedule = _schedule(splits, *sizes, takes_near=near_type is None)

    def run(*kinds: _Tasks) -> list[Any]:
        def body(q_ref: Any, cache_ref: Any, pages_ref: Any, layer_ref: Any, *refs: Any) -> None:
            task, sequence, kv_head = map(lax.axis_index, ("task", "batch", "kv_head"))
            arrays, (tables, outs, *barriers) = (q_ref, cache_ref, pages_ref), refs
            block = Block(*arrays, launch, layer_ref[0], kv_head, sequence, scale)
            for kind, own_tables, out in zip(kinds, tables, outs, strict=True):
                pipelines = [pipeline.bind(barriers.pop(0)) for pipeline in kind.pipelines]
                own = functools.partial(kind.run, block, own_tables, out, pipelines, task)
                pl.when((task >= 0) & (task < kind.number))(own)
                task -= kind.number

        arrays = queries.reshape(kv_heads, -1, head), cache, pages, layer.reshape(1)
        return launch(
            body,
            "merging_attention" if schedule.merges else "attention",
            approximate=True,
            reduced=max(count, round_up(group, ROWS)),
            out_type=([kind.out_type for kind in kinds],),
            grid=(batch, sum(kind.number for kind in kinds), kv_heads),
            grid_names=("batch", "task", "kv_head"),
            scratch_types=[pipeline.barriers for kind in kinds for pipeline in kind.pipelines],
        )(*arrays, [kind.tables for kind in kinds])[0]

    far_ring = Pipeline(launch, schedule.stages, copies=2)
    attend_far: Any = attend_and_merge if schedule.merges else attend_splits
    far_work = functools.partial(attend_far, schedule=schedule, queries=nodes * group)
    far_tasks = _Tasks(far_work, schedule.workers * tiles, (far, None), far_type, (far_ring,))
    if near is None:
        return run(far_tasks)[0], None
    near_ring = near_pipeline(launch, near)
    if near_type is None:
        tables = far, find_runs(near, batch, group, count)
        return run(far_tasks._replace(tables=tables, pipelines=(far_ring, near_ring)))[0], None
    near_work = functools.partial(attend_near, nodes=nodes, group=group)
    far_part, near_part = run(far_tasks, _Tasks(near_work, nodes, near, near_type, (near_ring,)))
    return far_part, near_part


@functools.partial(jax.jit, static_argnames=("launch", "scale"))
def prompt_attention(
    launch: Launcher, queries: Array, cache: Array, layer: Array, view: PromptView, *, scale: float,
    pages: Pages = None, sinks: Sinks = None,
) -> Array:  # fmt: skip
    """See `pallas_kernels.attention.reference.prompt_attention`.

    All the keys are in the KV cache, so they are read as far keys, in a single split.
    """
    check_attention(cache)
    (kv_heads, _, group, _), rows = queries.shape, view.last.size
    first, last = (x.reshape(view.sequence.size, -1) for x in (view.first, view.last))
    far, slab = _far_tables(queries, 1, view.sequence.reshape(-1), first, last), first.shape[1]
    partial, _ = _attend(launch, queries, cache, pages, layer, far, None, slab, scale)
    results, lse = (x[0, :, :, : slab * group].reshape(kv_heads, rows, group, -1) for x in partial)
    if sinks is not None:  # the share of the softmax that the sink leaves
        share = jax.nn.sigmoid(lse * math.log(2) - sinks[:, None, :, None])
        results = round_to(results.astype(jnp.float32) * share, results.dtype)
    return results.swapaxes(0, 1).reshape(rows, -1)


@functools.partial(jax.jit, static_argnames=("launch", "rows", "scale"))
def tree_attention(
    launch: Launcher, queries: Array, new_kv: Array, cache: Array, layer: Array, view: TreeView,
    *, rows: int, scale: float, pages: Pages = None, sinks: Sinks = None,
) -> Array:  # fmt: skip
    """See `pallas_kernels.attention.reference.tree_attention`."""
    batch, nodes, depth = view.path.shape
    check_attention(cache, depth)
    group = queries.shape[2]
    start = near_start(view.last)
    splits = _count_splits(capacity_of(cache, pages))
    far = _far_tables(queries, splits, jnp.arange(batch), view.first, start - 1)
    spans = [start, view.first - start, view.last - start, view.committed[:, None] - start]
    near = Near(jnp.stack(spans, axis=-1).reshape(-1, 4), view.path.reshape(-1, depth), new_kv)
    far_part, near_part = _attend(launch, queries, cache, pages, layer, far, near, nodes, scale)
    sink_lse = None if sinks is None else sinks * math.log2(math.e)
    return merge_splits(launch, far_part, near_part, sink_lse, nodes, group, rows)
