"""Split-KV attention, which reads only the filled part of the KV cache.

For batch invariance, a query's keys are split by their absolute positions. A tree node then adds
the same numbers in the same order as plain decoding does at the node's position.

- The *near* keys are those in the query's own aligned group of 32 positions and in the group before
  it. They include every uncommitted token that the query attends to. Each node has a thread block
  that gathers its ancestors into the slots of their positions.
- The *far* keys are the earlier ones. They are all committed, so the nodes of a sequence share
  them. Key block `j` belongs to split `j % SPLITS`, whatever the cache's capacity, and a masked key
  adds an exact zero.

One kernel computes the partial results of both kinds, and `merge_splits` combines them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.ancestors import CopiedAncestors, LoadedAncestors
from pallas_kernels.attention.merge_kernel import Partial, merge_splits
from pallas_kernels.attention.online_softmax import (
    BY_QUERY,
    Softmax,
    SoftmaxState,
    zero_unused,
)
from pallas_kernels.attention.reference import (
    KEY_BLOCK,
    MAX_PATH,
    Pages,
    PromptView,
    Sinks,
    TreeView,
    capacity_of,
    check_attention,
    locate,
)
from pallas_kernels.batch_invariant import pad_axis, round_to, round_up
from pallas_kernels.gpu.layouts import NUM_SMS, ROWS, SWIZZLED, padded_query_rows
from pallas_kernels.gpu.pipeline import Pipeline, commit_smem
from pallas_kernels.mosaic import Launcher, load

SPLITS = 16
MAX_QUERY_TILE, MAX_TILE_ELEMENTS = 32, 32 * 256
"""The most queries in one tile, and the most elements. More running sums would spill from the registers."""
QUERY_BYTES = 26 * 1024
"""The shared memory that is kept for a tile's queries, its softmax weights and its reductions."""


class Far(NamedTuple):
    """The index tables for the far keys: what each tile of queries reads from the KV cache."""

    spans: Array  # [batch, tiles, 3]: the cache's sequence, the first position, the last plus one
    limits: Array  # [batch, tiles, 2, queries]: each query's first and last position


class Near(NamedTuple):
    """The inputs for the near keys: the window of 64 positions that each node reads on its own."""

    spans: Array  # [rows, 4]: the window's start, then first, last and committed relative to it
    path: Array  # [rows, path]
    new_kv: Array  # [2, kv_heads, new_rows, head]


class Schedule(NamedTuple):
    """How the far keys are divided among thread blocks. Only `splits` affects a sum's order."""

    splits: int
    workers: int  # the number of thread blocks that share a tile's splits
    stages: int  # the depth of the pipeline that copies KV blocks into shared memory


def _schedule(
    splits: int, tiles: int, queries: int, capacity: int, head: int, most_bytes: int
) -> Schedule:
    """Choose the number of thread blocks for each tile of `queries`, and their pipeline depth.

    In a small grid, each thread block gets a deep pipeline. In a large grid, the blocks on an SM
    hide one another's memory latency, so each gets less shared memory. If the pipelined blocks cannot
    all run at once, and a split has at most four KV blocks (a KV cache of 4,096 tokens over 16 splits),
    pipelining is off. That frees shared memory for more blocks on each SM. It is also off if two KV
    blocks do not fit in the `most_bytes` of one thread block.
    """
    limit = max(1, 8 * NUM_SMS // tiles)
    workers = max(count for count in range(1, min(splits, limit) + 1) if splits % count == 0)
    smem_bytes = (96 if tiles * workers <= NUM_SMS else 64) * 1024
    steps, block_bytes = pl.cdiv(capacity, KEY_BLOCK * splits), 4 * KEY_BLOCK * head
    at_once = NUM_SMS * min(3, most_bytes // (2 * block_bytes))
    if tiles * workers > at_once and steps <= 4:
        # With a full tile, a loop over splits would take the registers of an SM's third block.
        return Schedule(splits, splits if queries == MAX_QUERY_TILE else workers, 1)
    stages = max(2, smem_bytes // block_bytes)
    return Schedule(splits, workers, min(stages, steps, (most_bytes - QUERY_BYTES) // block_bytes))


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's view of the kernel's arrays."""

    queries: Any
    cache: Any
    pages: Any
    launch: Launcher
    layer: Array
    kv_head: Array
    batch: Array
    scale: float

    def fetch(
        self, sequence: Array, start: Array, pair: Any, pipeline: Pipeline, stage: Any
    ) -> None:
        """Start copying keys and values from position `start` on, until `pair` is full.

        They must lie within one page. This makes two copies for that stage of the pipeline.
        """
        count = pair.shape[1]
        page, slot = locate(self.cache, self.pages, sequence, start)
        for which in range(2):
            source = self.cache.at[self.layer, which, page, self.kv_head]
            rows = source.at[pl.ds(pl.multiple_of(slot, count), count)]
            pipeline.copy(rows, pair.at[which], stage)

    def with_softmax(self, count: int, stages: int, work: Callable[..., None], *more: Any) -> None:
        """Allocate shared memory for `count` queries, and call `work`.

        `work` receives the `Softmax`, a buffer for `stages` KV blocks, and a buffer for each
        scratch type in `more`. It starts its copies first, and loads the queries while they arrive.
        """
        head = self.cache.shape[-1]

        def scoped(queries: Any, weights: Any, *rest: Any) -> None:
            work(Softmax(self.launch, queries, weights, self.scale), *rest)

        shapes = ((count, head), (count, KEY_BLOCK), (stages, 2, KEY_BLOCK, head))
        buffers = [plgpu.SMEM(shape, self.cache.dtype, transforms=SWIZZLED) for shape in shapes]
        pl.run_scoped(scoped, *buffers, *more)


def _attend_far(
    block: _Block,
    far: Far,
    out: Partial,
    schedule: Schedule,
    pipeline: Pipeline,
    task: Array,
    queries: int,
) -> None:
    """Attend one tile of queries to the far keys, in each split that falls to this thread block.

    `task` numbers the pair of worker and tile, and `queries` is the count for one sequence and KV
    head.
    """
    (_, tiles, _, count), (splits, workers, stages) = far.limits.shape, schedule
    worker, tile = lax.div(task, tiles), lax.rem(task, tiles)
    sequence, begin, end = (far.spans[block.batch, tile, field] for field in range(3))

    def read_limits() -> list[Array]:
        return [load(far.limits.at[block.batch, tile, side], BY_QUERY) for side in range(2)]

    # With one stage, the limits are reread in each step to free registers for an SM's third block.
    limits = read_limits() if stages > 1 else None

    def blocks_of(split: Array) -> tuple[Array, Array]:
        """Return the index of a split's first KV block, and the number of its blocks."""
        lowest = lax.div(begin, KEY_BLOCK)
        lowest += lax.rem(split + splits - lax.rem(lowest, splits), splits)
        return lowest, lax.div(
            lax.div(end + KEY_BLOCK - 1, KEY_BLOCK) - lowest + splits - 1, splits
        )

    def work(softmax: Softmax, kv_smem: Any) -> None:
        def fetch(lowest: Array, step: Array) -> None:
            slot, start = pipeline.slot(step), (lowest + step * splits) * KEY_BLOCK
            block.fetch(sequence, start, kv_smem.at[slot], pipeline, slot)

        def fill_pipeline(split: Array) -> None:
            lowest, steps = blocks_of(split)
            pl.loop(0, jnp.minimum(steps, stages))(functools.partial(fetch, lowest))

        def attend_split(index: Array) -> None:
            split = index * workers + worker
            lowest, steps = blocks_of(split)
            at = (
                split,
                block.kv_head,
                block.batch,
                pl.ds(pl.multiple_of(tile * count, ROWS), count),
            )

            def add_block(step: Array, state: SoftmaxState) -> SoftmaxState:
                slot, start = pipeline.slot(step), (lowest + step * splits) * KEY_BLOCK
                first, last = limits or read_limits()
                pipeline.wait(slot, step, steps)
                zero_unused(kv_smem.at[slot, 1], end - start)  # `softmax.fold` commits this write
                state = softmax.fold(state, kv_smem.at[slot], first - start, last - start)
                loaded = not block.launch.instructions.wgmma
                pipeline.refill(step, steps, functools.partial(fetch, lowest), loaded)
                return state

            state = lax.fori_loop(0, steps, add_block, softmax.begin())
            if workers < splits:  # the next split's blocks arrive while this one's result is stored
                pl.when(split + workers < splits)(lambda: fill_pipeline(split + workers))
            pl.when(steps > 0)(lambda: softmax.finish(state, out.results.at[at], out.lse.at[at]))
            pl.when(steps <= 0)(lambda: softmax.skip(out.lse.at[at]))

        fill_pipeline(worker)
        softmax.take_queries(block.queries.at[block.kv_head], block.batch * queries + tile * count)
        pl.loop(0, splits // workers)(attend_split)

    block.with_softmax(count, stages, work)


def _ancestors(launch: Launcher) -> type[CopiedAncestors | LoadedAncestors]:
    return CopiedAncestors if launch.instructions.wgmma else LoadedAncestors


def _attend_near(
    block: _Block, near: Near, out: Partial, pipeline: Pipeline, node: Array, group: int
) -> None:
    """Attend one node's queries to its near keys.

    The node's window is copied from the KV cache, and its uncommitted slots are overwritten with
    the keys and values on the node's path. `pipeline` has a single stage, for all these copies.
    """
    start, first, last, committed = (near.spans[node, field] for field in range(4))
    ancestors = _ancestors(block.launch)(near.new_kv, block.kv_head, near.path.at[node], committed)
    queries, head = out.results.shape[-2:]
    # If a KV block takes most of the shared memory, the queries go eight at a time.
    count = ROWS if 8 * KEY_BLOCK * head > block.launch.instructions.smem_bytes else queries

    def work(softmax: Softmax, kv_smem: Any, *buffers: Any) -> None:
        kv = kv_smem.at[0]
        for half in (0, MAX_PATH):  # the window may span two pages
            block.fetch(block.batch, start + half, kv.at[:, pl.ds(half, MAX_PATH)], pipeline, 0)
        ancestors.fetch(pipeline, buffers)
        source = block.queries.at[block.kv_head]
        softmax.take_queries(source, node * group)
        pipeline.wait(0, step=0, steps=1)
        slabs = ancestors.lowest, lax.div(last, ROWS) + 1
        pl.loop(*slabs)(lambda slab: ancestors.place(kv, slab, buffers))
        zero_unused(kv.at[1], last + 1)
        commit_smem(block.launch)
        for done in range(0, queries, count):
            if done:
                softmax.take_queries(source, node * group + done)
            state = softmax.fold(softmax.begin(), kv, first, last)
            softmax.finish(state, *(ref.at[block.kv_head, node, pl.ds(done, count)] for ref in out))

    block.with_softmax(count, 1, work, *ancestors.scratch)


def _count_splits(capacity: int) -> int:
    """Return the number of far splits. A short cache gets fewer, as the rest would be empty."""
    return min(SPLITS, capacity // KEY_BLOCK)


def _query_tile(batch: int, nodes: int, kv_heads: int, group: int, head: int, splits: int) -> int:
    """Choose the number of queries in a tile. Small tiles are faster while there are idle SMs."""
    total, tiles = nodes * group, 2 * NUM_SMS // (batch * kv_heads * splits)
    most = min(MAX_QUERY_TILE, MAX_TILE_ELEMENTS // head)
    return round_up(pl.cdiv(total, max(tiles, pl.cdiv(total, most))), ROWS)


def _partial_types(
    batch: int, nodes: int, kv_heads: int, group: int, head: int, splits: int
) -> list[Partial]:
    """Return the shapes and dtypes of the far keys' partial results, and of the near keys'."""
    queries = round_up(nodes * group, _query_tile(batch, nodes, kv_heads, group, head, splits))

    def partial_type(*shape: int) -> Partial:
        results = jax.ShapeDtypeStruct((*shape, head), jnp.bfloat16)
        return Partial(results, jax.ShapeDtypeStruct(shape, jnp.float32))

    far = partial_type(splits, kv_heads, batch, queries)
    near = partial_type(kv_heads, batch * nodes, round_up(group, ROWS))
    return [far, near]


def attention_scratch(
    batch: int, nodes: int, path: int, capacity: int, kv_heads: int, group: int, head: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """See `pallas_kernels.attention.reference.attention_scratch`."""
    far, near = _partial_types(batch, nodes, kv_heads, group, head, _count_splits(capacity))
    return dict(zip(("far", "far_lse", "near", "near_lse"), (*far, *near), strict=True))


def _far_tables(queries: Array, splits: int, sequences: Array, first: Array, last: Array) -> Far:
    """Build the `Far` tables from the nodes' `first` and `last` positions, `[batch, nodes]`."""
    kv_heads, _, group, head = queries.shape
    count = _query_tile(len(first), first.shape[1], kv_heads, group, head, splits)

    def tiled(x: Array, filler: int) -> Array:
        return pad_axis(jnp.repeat(x, group, axis=1), 1, count, filler).reshape(len(x), -1, count)

    first, last = tiled(first, 2**30), tiled(last, -1)
    sequences = jnp.broadcast_to(sequences[:, None], first.shape[:2])
    spans = jnp.stack([sequences, first.min(-1), last.max(-1) + 1], axis=-1)
    return Far(spans, jnp.stack([first, last], axis=2))


def _attend(
    launch: Launcher, queries: Array, cache: Array, pages: Pages, layer: Array, far: Far,
    near: Near | None, nodes: int, scale: float,
) -> list[Partial]:  # fmt: skip
    """Launch the kernel. Return the far keys' partial results, then the near keys' if any."""
    kv_heads, _, group, head = queries.shape
    batch, tiles, _, count = far.limits.shape
    capacity = capacity_of(cache, pages)
    splits = 1 if near is None else _count_splits(capacity)
    schedule = _schedule(
        splits, batch * kv_heads * tiles, count, capacity, head, launch.instructions.smem_bytes
    )
    far_tasks = schedule.workers * tiles
    if queries.shape[1] < (rows := padded_query_rows(batch * nodes, group)):
        queries = pad_axis(queries, 1, rows)
    far_type, near_type = _partial_types(batch, nodes, kv_heads, group, head, splits)
    partials = [far_type] if near is None else [far_type, near_type]
    gathers = 1 if near is None else 4 + _ancestors(launch).count_copies(near.path.shape[1], head)
    rings = Pipeline(launch, schedule.stages, copies=2), Pipeline(launch, 1, gathers)

    def body(
        q_ref: Any, cache_ref: Any, pages_ref: Any, layer_ref: Any, far: Far, near: Near | None,
        out: Any, ready: Any, gathered: Any,
    ) -> None:  # fmt: skip
        task, sequence, kv_head = map(lax.axis_index, ("task", "batch", "kv_head"))
        block = _Block(q_ref, cache_ref, pages_ref, launch, layer_ref[0], kv_head, sequence, scale)

        @pl.when(task < far_tasks)
        def _() -> None:
            _attend_far(block, far, out[0], schedule, rings[0].bind(ready), task, nodes * group)

        if near is not None:

            @pl.when(task >= far_tasks)
            def _() -> None:
                node = sequence * nodes + task - far_tasks
                _attend_near(block, near, out[1], rings[1].bind(gathered), node, group)

    return launch(
        body,
        "attention",
        approximate=True,
        reduced=max(count, round_up(group, ROWS)),
        out_type=(partials,),
        grid=(batch, far_tasks + (0 if near is None else nodes), kv_heads),
        grid_names=("batch", "task", "kv_head"),
        scratch_types=[ring.barriers for ring in rings],
    )(queries.reshape(kv_heads, -1, head), cache, pages, layer.reshape(1), far, near)[0]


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
    (partial,) = _attend(launch, queries, cache, pages, layer, far, None, slab, scale)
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
    start = jnp.maximum(view.last // MAX_PATH - 1, 0) * MAX_PATH
    splits = _count_splits(capacity_of(cache, pages))
    far = _far_tables(queries, splits, jnp.arange(batch), view.first, start - 1)
    spans = [start, view.first - start, view.last - start, view.committed[:, None] - start]
    near = Near(jnp.stack(spans, axis=-1).reshape(-1, 4), view.path.reshape(-1, depth), new_kv)
    far_part, near_part = _attend(launch, queries, cache, pages, layer, far, near, nodes, scale)
    sink_lse = None if sinks is None else sinks * math.log2(math.e)
    return merge_splits(launch, far_part, near_part, sink_lse, group, rows)
