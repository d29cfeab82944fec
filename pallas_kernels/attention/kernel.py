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
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.far_keys import Far, attend_and_merge, attend_splits
from pallas_kernels.attention.merge_kernel import (
    Merged,
    Partial,
    merge_splits,
)
from pallas_kernels.attention.near_keys import Near, attend_near, near_pipeline
from pallas_kernels.attention.near_runs import find_runs
from pallas_kernels.attention.reference import (
    Pages,
    PromptView,
    Sinks,
    TreeView,
    capacity_of,
    check_attention,
    near_start,
)
from pallas_kernels.attention.schedule import (
    choose_schedule,
    count_splits,
    partial_types,
    query_tile,
)
from pallas_kernels.attention.thread_block import Block, by_tile
from pallas_kernels.batch_invariant import pad_axis, round_to, round_up
from pallas_kernels.gpu.layouts import ROWS, padded_query_rows
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import Launcher, when


class _Tasks(NamedTuple):
    """One kind of thread block, and how many of them a launch has for each sequence and KV head."""

    run: Callable[..., None]
    number: int
    tables: Any
    out_type: Partial | Merged
    pipelines: tuple[Pipeline, ...]


def _far_tables(queries: Array, splits: int, sequences: Array, first: Array, last: Array) -> Far:
    """Build the `Far` tables from the nodes' `first` and `last` positions, `[batch, nodes]`."""
    kv_heads, _, group, head = queries.shape
    count = query_tile(len(first), first.shape[1], kv_heads, group, head, splits)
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
    splits = 1 if near is None else count_splits(capacity)
    if queries.shape[1] < (rows := padded_query_rows(batch * nodes, group)):
        queries = pad_axis(queries, 1, rows)
    path = 0 if near is None else near.path.shape[1]
    far_type, near_type = partial_types(batch, nodes, path, kv_heads, group, head, splits, capacity)

    sizes = batch * kv_heads * tiles, count, capacity, head, launch.instructions.smem_bytes
    schedule = choose_schedule(splits, *sizes, takes_near=near_type is None)

    def run(*kinds: _Tasks) -> list[Any]:
        def body(q_ref: Any, cache_ref: Any, pages_ref: Any, layer_ref: Any, *refs: Any) -> None:
            task, sequence, kv_head = map(lax.axis_index, ("task", "batch", "kv_head"))
            arrays, (tables, outs, *barriers) = (q_ref, cache_ref, pages_ref), refs
            block = Block(*arrays, launch, layer_ref[0], kv_head, sequence, scale, near is None)
            for kind, own_tables, out in zip(kinds, tables, outs, strict=True):
                pipelines = [pipeline.bind(barriers.pop(0)) for pipeline in kind.pipelines]
                own = functools.partial(kind.run, block, own_tables, out, pipelines, task)
                when((task >= 0) & (task < kind.number))(own)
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
    splits = count_splits(capacity_of(cache, pages))
    far = _far_tables(queries, splits, jnp.arange(batch), view.first, start - 1)
    spans = [start, view.first - start, view.last - start, view.committed[:, None] - start]
    near = Near(jnp.stack(spans, axis=-1).reshape(-1, 4), view.path.reshape(-1, depth), new_kv)
    far_part, near_part = _attend(launch, queries, cache, pages, layer, far, near, nodes, scale)
    sink_lse = None if sinks is None else sinks * math.log2(math.e)
    return merge_splits(launch, far_part, near_part, sink_lse, nodes, group, rows)
