"""Split attention for Hopper, over the live part of the cache only.

A query's keys are divided by their absolute positions, so that a tree node adds the same numbers in
the same order as plain decoding does at its position:

- The *near* keys are the query's own run of 32 positions and the run before it. They include every
  uncommitted row that it sees. One thread block for each node gathers those into their slots.
- The *far* keys are all committed, so the nodes of a sequence share them. Key block `j` belongs to
  split `j % SPLITS`, whatever the cache's capacity, and a masked key adds an exact zero.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.reference import (
    KEY_BLOCK,
    MAX_PATH,
    PromptView,
    TreeView,
    check_attention,
)
from pallas_kernels.attention.sm90_merge import Partial, merge_splits
from pallas_kernels.attention.sm90_softmax import (
    BY_QUERY,
    Softmax,
    Sums,
    clear_dead,
    slab_rows,
    slab_slots,
)
from pallas_kernels.batch_invariant import pad_axis, round_up
from pallas_kernels.mosaic import Launcher, load
from pallas_kernels.sm90.layouts import NUM_SMS, ROWS, SLAB, SWIZZLED, padded_query_rows

SPLITS = 16
MAX_QUERY_TILE = 32
"""In one tile. The sums of more would spill from the registers."""


class Far(NamedTuple):
    """The cached keys that each tile of queries reads."""

    spans: Array  # [batch, tiles, 3]: the cache's sequence, the first position, the last plus one
    limits: Array  # [batch, tiles, 2, queries]: each query's first and last position


class Near(NamedTuple):
    """The keys that each node reads on its own."""

    spans: Array  # [rows, 4]: the window's start; then, from there, first, last and committed
    path: Array  # [rows, path]
    new_kv: Array  # [2, kv_heads, fresh rows, head]


class Schedule(NamedTuple):
    """How the far keys are shared out. Only `splits` bears on the order of a sum."""

    splits: int
    workers: int  # the thread blocks among which a tile's splits are dealt
    stages: int


def _schedule(splits: int, tiles: int, capacity: int, head: int) -> Schedule:
    """Few blocks get a deep pipeline each. Many hide one another's waits, and need the room."""
    most = max(1, 8 * NUM_SMS // tiles)
    workers = max(count for count in range(1, min(splits, most) + 1) if splits % count == 0)
    room = (96 if tiles * workers <= NUM_SMS else 64) * 1024
    steps = pl.cdiv(capacity, KEY_BLOCK * splits)
    crowded = tiles * workers > 3 * NUM_SMS and steps <= 4
    stages = 1 if crowded else max(2, room // (4 * KEY_BLOCK * head))
    return Schedule(splits, workers, min(stages, steps))


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's view of the kernel's arrays."""

    queries: Any
    cache: Any
    ready: Any
    layer: Array
    kv_head: Array
    batch: Array
    scale: float

    def fetch(self, sequence: Array, start: Array, pair: Any, slot: Any) -> None:
        for which in range(2):
            source = self.cache.at[self.layer, which, sequence, self.kv_head]
            rows = source.at[pl.ds(start, KEY_BLOCK)]
            plgpu.copy_gmem_to_smem(rows, pair.at[which], self.ready.at[slot])

    def with_softmax(
        self, row: Array, count: int, stages: int, work: Callable[..., None], *more: Any
    ) -> None:
        """Call `work` with a softmax over `count` queries, room for blocks of keys, and `more`."""
        head = self.cache.shape[-1]

        def scoped(queries: Any, weights: Any, *rest: Any) -> None:
            softmax = Softmax(queries, weights, self.scale)
            softmax.take_queries(self.queries.at[self.kv_head], row)
            work(softmax, *rest)

        shapes = ((count, head), (count, KEY_BLOCK), (stages, 2, KEY_BLOCK, head))
        buffers = [plgpu.SMEM(shape, self.cache.dtype, transforms=SWIZZLED) for shape in shapes]
        pl.run_scoped(scoped, *buffers, *more)


def _attend_far(
    block: _Block, far: Far, out: Partial, schedule: Schedule, task: Array, queries: int
) -> None:
    (_, tiles, _, count), (splits, workers, stages) = far.limits.shape, schedule
    worker, tile = lax.div(task, tiles), lax.rem(task, tiles)
    sequence, begin, end = (far.spans[block.batch, tile, field] for field in range(3))

    def read_limits() -> list[Array]:
        return [load(far.limits.at[block.batch, tile, side], BY_QUERY) for side in range(2)]

    # One stage leaves shared memory for a third block. It also needs the registers that these take.
    held = read_limits() if stages > 1 else None

    def attend_split(softmax: Softmax, pairs: Any, split: Array) -> None:
        lowest = lax.div(begin, KEY_BLOCK)
        lowest += lax.rem(split + splits - lax.rem(lowest, splits), splits)
        steps = lax.div(lax.div(end + KEY_BLOCK - 1, KEY_BLOCK) - lowest + splits - 1, splits)
        at = (split, block.kv_head, block.batch, pl.ds(pl.multiple_of(tile * count, ROWS), count))

        def start_of(step: Any) -> Array:
            return (lowest + step * splits) * KEY_BLOCK

        def fetch(step: Array) -> None:
            slot = lax.rem(step, stages)
            block.fetch(sequence, start_of(step), pairs.at[slot], slot)

        def fold(step: Array, sums: Sums) -> Sums:
            slot, start = lax.rem(step, stages), start_of(step)
            first, last = held or read_limits()
            plgpu.barrier_wait(block.ready.at[slot])
            clear_dead(pairs.at[slot, 1], end - start)  # `fold` commits this with its weights
            sums = softmax.fold(sums, pairs.at[slot], first - start, last - start)
            pl.when(step + stages < steps)(lambda: fetch(step + stages))
            return sums

        @pl.when(steps > 0)
        def _() -> None:
            pl.loop(0, jnp.minimum(steps, stages))(fetch)
            sums = lax.fori_loop(0, steps, fold, softmax.begin())
            softmax.finish(sums, out.results.at[at], out.lse.at[at])

        pl.when(steps <= 0)(lambda: softmax.skip(out.lse.at[at]))

    def work(softmax: Softmax, pairs: Any) -> None:
        @pl.loop(0, splits // workers)
        def _(turn: Array) -> None:
            attend_split(softmax, pairs, turn * workers + worker)

    block.with_softmax(block.batch * queries + tile * count, count, stages, work)


def _attend_near(
    block: _Block, near: Near, out: Partial, gathered: Any, node: Array, group: int
) -> None:
    start, first, last, committed = (near.spans[node, field] for field in range(4))
    path = [near.path[node, step] for step in range(near.path.shape[1])]
    count, head = out.results.shape[-2:]

    def work(softmax: Softmax, pairs: Any, own: Any) -> None:
        pair, lowest = pairs.at[0], lax.div(committed, ROWS)
        block.fetch(block.batch, pl.multiple_of(start, MAX_PATH), pair, 0)
        for step, row in enumerate(path):
            place = own.at[lax.rem(committed, ROWS) + step]
            plgpu.copy_gmem_to_smem(near.new_kv.at[:, block.kv_head, row], place, gathered)
        plgpu.barrier_wait(block.ready.at[0])
        plgpu.barrier_wait(gathered)

        @pl.loop(lowest, lax.div(last, ROWS) + 1)
        def _(slab: Array) -> None:
            for which in range(2):
                rows = pair.at[which, slab_rows(slab)]
                new_kv = load(own.at[slab_rows(slab - lowest), which], SLAB)
                rows[...] = jnp.where(slab_slots(slab, head) < committed, load(rows, SLAB), new_kv)

        clear_dead(pair.at[1], last + 1)
        plgpu.commit_smem()
        sums = softmax.fold(softmax.begin(), pair, first, last)
        softmax.finish(sums, *(ref.at[block.kv_head, node] for ref in out))

    own = plgpu.SMEM((round_up(len(path) + ROWS - 1, ROWS), 2, head), block.cache.dtype)
    block.with_softmax(node * group, count, 1, work, own)


def _count_splits(capacity: int) -> int:
    """Those beyond a short cache's blocks would always be empty."""
    return min(SPLITS, capacity // KEY_BLOCK)


def _query_tile(batch: int, nodes: int, kv_heads: int, group: int, splits: int) -> int:
    """The queries in one tile. Small tiles finish sooner, as long as there are SMs for them all."""
    total, room = nodes * group, 2 * NUM_SMS // (batch * kv_heads * splits)
    return round_up(pl.cdiv(total, max(room, pl.cdiv(total, MAX_QUERY_TILE))), ROWS)


def _partial_types(
    batch: int, nodes: int, kv_heads: int, group: int, head: int, splits: int
) -> list[Partial]:
    """The shapes of the partial results: those of the far keys, and those of the near keys."""
    queries = round_up(nodes * group, _query_tile(batch, nodes, kv_heads, group, splits))
    return [
        Partial(
            jax.ShapeDtypeStruct((*x, head), jnp.bfloat16), jax.ShapeDtypeStruct(x, jnp.float32)
        )
        for x in (
            (splits, kv_heads, batch, queries),
            (kv_heads, batch * nodes, round_up(group, ROWS)),
        )
    ]


def attention_scratch(
    batch: int, nodes: int, path: int, capacity: int, kv_heads: int, group: int, head: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """See `pallas_kernels.attention.reference.attention_scratch`."""
    far, near = _partial_types(batch, nodes, kv_heads, group, head, _count_splits(capacity))
    return dict(zip(("far", "far_lse", "near", "near_lse"), (*far, *near), strict=True))


def _far_tables(queries: Array, splits: int, sequences: Array, first: Array, last: Array) -> Far:
    kv_heads, _, group, _ = queries.shape
    count = _query_tile(len(first), first.shape[1], kv_heads, group, splits)

    def tiled(x: Array, filler: int) -> Array:
        return pad_axis(jnp.repeat(x, group, axis=1), 1, count, filler).reshape(len(x), -1, count)

    first, last = tiled(first, 2**30), tiled(last, -1)
    sequences = jnp.broadcast_to(sequences[:, None], first.shape[:2])
    spans = jnp.stack([sequences, first.min(-1), last.max(-1) + 1], axis=-1)
    return Far(spans, jnp.stack([first, last], axis=2))


def _attend(
    launch: Launcher, queries: Array, cache: Array, layer: Array, far: Far, near: Near | None,
    nodes: int, scale: float,
) -> list[Partial]:  # fmt: skip
    """The far keys' partial results, and then the near keys' if there are any."""
    kv_heads, _, group, head = queries.shape
    batch, tiles, _, count = far.limits.shape
    splits = 1 if near is None else _count_splits(cache.shape[4])
    schedule = _schedule(splits, batch * kv_heads * tiles, cache.shape[4], head)
    far_tasks = schedule.workers * tiles
    if queries.shape[1] < (rows := padded_query_rows(batch * nodes, group)):
        queries = pad_axis(queries, 1, rows)
    partials = _partial_types(batch, nodes, kv_heads, group, head, splits)[
        : 1 if near is None else 2
    ]

    def body(
        q_ref: Any, cache_ref: Any, layer_ref: Any, far: Far, near: Near | None, out: Any,
        ready: Any, gathered: Any,
    ) -> None:  # fmt: skip
        task, sequence, kv_head = map(lax.axis_index, ("task", "batch", "kv_head"))
        block = _Block(q_ref, cache_ref, ready, layer_ref[0], kv_head, sequence, scale)

        @pl.when(task < far_tasks)
        def _() -> None:
            _attend_far(block, far, out[0], schedule, task, nodes * group)

        if near is not None:

            @pl.when(task >= far_tasks)
            def _() -> None:
                node = sequence * nodes + task - far_tasks
                _attend_near(block, near, out[1], gathered, node, group)

    return launch(
        body,
        "attention",
        approximate=True,
        reduced=max(count, round_up(group, ROWS)),
        out_type=(partials,),
        grid=(batch, far_tasks + (0 if near is None else nodes), kv_heads),
        grid_names=("batch", "task", "kv_head"),
        scratch_types=[
            plgpu.Barrier(num_arrivals=2, num_barriers=schedule.stages),
            plgpu.Barrier(num_arrivals=1 if near is None else near.path.shape[1]),
        ],
    )(queries.reshape(kv_heads, -1, head), cache, layer.reshape(1), far, near)[0]


@functools.partial(jax.jit, static_argnames=("launch", "scale"))
def prompt_attention(
    launch: Launcher, queries: Array, cache: Array, layer: Array, view: PromptView, *, scale: float
) -> Array:
    """See `pallas_kernels.attention.reference.prompt_attention`. All keys are far, in one split."""
    check_attention(cache)
    (kv_heads, _, group, _), rows = queries.shape, view.last.size
    far = _far_tables(queries, 1, view.sequence[None], view.first[None], view.last[None])
    results = _attend(launch, queries, cache, layer, far, None, rows, scale)[0].results
    by_head = results[0, :, 0, : rows * group].reshape(kv_heads, rows, -1)
    return by_head.swapaxes(0, 1).reshape(rows, -1)


@functools.partial(jax.jit, static_argnames=("launch", "rows", "scale"))
def tree_attention(
    launch: Launcher, queries: Array, new_kv: Array, cache: Array, layer: Array, view: TreeView,
    *, rows: int, scale: float,
) -> Array:  # fmt: skip
    """See `pallas_kernels.attention.reference.tree_attention`."""
    batch, nodes, depth = view.path.shape
    check_attention(cache, depth)
    start = jnp.maximum(view.last // MAX_PATH - 1, 0) * MAX_PATH
    far = _far_tables(
        queries, _count_splits(cache.shape[4]), jnp.arange(batch), view.first, start - 1
    )
    spans = [start, view.first - start, view.last - start, view.committed[:, None] - start]
    near = Near(jnp.stack(spans, axis=-1).reshape(-1, 4), view.path.reshape(-1, depth), new_kv)
    far_part, near_part = _attend(launch, queries, cache, layer, far, near, nodes, scale)
    return merge_splits(launch, far_part, near_part, queries.shape[2], rows)
