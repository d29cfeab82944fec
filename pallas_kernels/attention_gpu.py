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
import math
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import (
    FLOOR,
    KEY_BLOCK,
    MAX_PATH,
    PromptView,
    TreeView,
    check_attention,
)
from pallas_kernels.merge_gpu import LANES, merge_splits
from pallas_kernels.mosaic import ROWS, SWIZZLED, TILE, Launcher, load, store
from pallas_kernels.ordered import pad_axis, round_up

SPLITS = 16
STAGES = 2
WGMMA = plgpu.Layout.WGMMA
SQUARE = (TILE, KEY_BLOCK)


class Sums(NamedTuple):
    """The running sums of an online softmax, for one tile of queries."""

    peak: Array
    mass: Array
    out: tuple[Array, ...]  # 64 columns each, which bounds the registers that a product needs


class Far(NamedTuple):
    """The cached keys that each tile of queries reads."""

    spans: Array  # [batch, tiles, 3]: the cache's sequence, the first position, the last plus one
    limits: Array  # [batch, tiles, 2, TILE]: each query's first and last position


class Near(NamedTuple):
    """The keys that each node reads on its own."""

    spans: Array  # [rows, 4]: the window's start; then, from there, first, last and committed
    path: Array  # [rows, path]
    fresh: Array  # [2, kv_heads, fresh rows, head]


def _by_query(x: Array, width: int = KEY_BLOCK) -> Array:
    return lax.broadcast_in_dim(x, (TILE, width), (0,))


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's view of the kernel's arrays."""

    queries: Any
    cache: Any
    results: Any
    log_masses: Any
    q_smem: Any
    p_smem: Any
    layer: Array
    kv_head: Array

    @property
    def head(self) -> int:
        return self.q_smem.shape[1]

    def fetch(self, sequence: Array, start: Array, pair: Any, ready: Any) -> None:
        for which in range(2):
            source = self.cache.at[self.layer, which, sequence, self.kv_head]
            plgpu.copy_gmem_to_smem(source.at[pl.ds(start, KEY_BLOCK)], pair.at[which], ready)

    def begin(self, row: Array) -> Sums:
        self.q_smem[...] = load(self.queries.at[self.kv_head, pl.ds(row, TILE)], WGMMA)
        plgpu.commit_smem()

        def full(value: float) -> Array:
            return plgpu.layout_cast(jnp.full((TILE,), value, jnp.float32), WGMMA.reduce(1))

        zeros = plgpu.layout_cast(jnp.zeros(SQUARE, jnp.float32), WGMMA)
        return Sums(full(FLOOR), full(0), (zeros,) * (self.head // 64))

    def fold(self, sums: Sums, pair: Any, first: Array, last: Array) -> Sums:
        """Add one block of keys, of which each query sees the slots `first` to `last`."""

        def score(total: Any) -> Array:
            plgpu.wgmma(total, self.q_smem, pair.at[0].transpose((1, 0)))
            return total[...]

        slot = plgpu.broadcasted_iota(jnp.int32, SQUARE, 1, layout=WGMMA)
        seen = (slot >= first) & (slot <= last)
        scores = pl.run_scoped(score, plgpu.ACC(SQUARE, jnp.float32))
        scores = jnp.where(seen, scores * (math.log2(math.e) * self.head**-0.5), FLOOR)
        peak = jnp.maximum(sums.peak, scores.max(axis=1))
        weights = jnp.where(seen, jnp.exp2(scores - _by_query(peak)), 0)
        decay = jnp.exp2(sums.peak - peak)
        self.p_smem[...] = weights.astype(self.p_smem.dtype)
        plgpu.commit_smem()

        def mix(chunk: int, total: Any) -> Array:
            plgpu.wgmma(total, self.p_smem, pair.at[1, :, pl.ds(chunk * 64, 64)])
            return total[...]

        out = tuple(
            old * _by_query(decay)
            + pl.run_scoped(functools.partial(mix, chunk), plgpu.ACC(SQUARE, jnp.float32))
            for chunk, old in enumerate(sums.out)
        )
        return Sums(peak, sums.mass * decay + weights.sum(axis=1), out)

    def finish(self, sums: Sums, split: Any, row: Array, counts: list[tuple[Any, int]]) -> None:
        """Store the tile's first rows: as many as the one of `counts` whose condition holds."""
        mass = jnp.maximum(sums.mass, 1)  # at least 1 already, unless the query saw no key

        def stage(out_smem: Any, mass_smem: Any) -> None:
            for chunk, out in enumerate(sums.out):
                store(out_smem.at[:, pl.ds(chunk * 64, 64)], out * _by_query(1 / mass))
            store(mass_smem, _by_query(sums.peak + jnp.log2(mass), LANES))
            plgpu.commit_smem()

            def send(count: int) -> None:
                for source, ref in ((out_smem, self.results), (mass_smem, self.log_masses)):
                    rows = ref.at[split, self.kv_head, pl.ds(row, count)]
                    plgpu.copy_smem_to_gmem(source.at[:count], rows)

            for condition, count in counts:
                pl.when(condition)(functools.partial(send, count))
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(
            stage,
            plgpu.SMEM((TILE, self.head), jnp.float32),
            plgpu.SMEM((TILE, LANES), jnp.float32),
        )

    def pairs(self, *leading: int, transforms: Any = SWIZZLED) -> Any:
        shape = (*leading, 2, KEY_BLOCK, self.head)
        return plgpu.SMEM(shape, self.cache.dtype, transforms=transforms)


def _attend_far(
    block: _Block, far: Far, ready: Any, batch: Array, task: Array, splits: int, queries: int
) -> None:
    tiles = far.spans.shape[1]
    split, tile = lax.div(task, tiles), lax.rem(task, tiles)
    sequence, begin, end = (far.spans[batch, tile, field] for field in range(3))
    lowest = lax.div(begin, KEY_BLOCK)
    lowest += lax.rem(split + splits - lax.rem(lowest, splits), splits)
    steps = lax.div(lax.div(end + KEY_BLOCK - 1, KEY_BLOCK) - lowest + splits - 1, splits)
    row = batch * queries + tile * TILE

    def start_of(step: Any) -> Array:
        return (lowest + step * splits) * KEY_BLOCK

    def scan(pairs: Any) -> Sums:
        def fetch(step: Any, slot: Any) -> None:
            @pl.when(step < steps)
            def _() -> None:
                block.fetch(sequence, start_of(step), pairs.at[slot], ready.at[slot])

        for step in range(STAGES):
            fetch(step, step)
        first, last = (load(far.limits.at[batch, tile, side], WGMMA.reduce(1)) for side in range(2))

        def fold(step: Array, sums: Sums) -> Sums:
            slot, start = lax.rem(step, STAGES), start_of(step)
            plgpu.barrier_wait(ready.at[slot])

            @pl.when(start + KEY_BLOCK > end)
            def _() -> None:  # a dead slot may hold NaN, which a zero weight would not cancel
                values = pairs[slot, 1]
                index = plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=WGMMA)
                pairs[slot, 1] = jnp.where(start + index < end, values, jnp.zeros_like(values))
                plgpu.commit_smem()

            sums = block.fold(
                sums, pairs.at[slot], _by_query(first - start), _by_query(last - start)
            )
            fetch(step + STAGES, slot)
            return sums

        return lax.fori_loop(0, steps, fold, block.begin(row))

    sums = pl.run_scoped(scan, block.pairs(STAGES))
    counts = [(tile == tiles - 1, queries - (tiles - 1) * TILE)]
    block.finish(sums, split, row, counts + [(tile < tiles - 1, TILE)] * (tiles > 1))


def _attend_near(
    block: _Block, near: Near, ready: Any, gathered: Any, batch: Array, node: Array, group: int
) -> None:
    start, first, last, committed = (near.spans[node, field] for field in range(4))
    path = [near.path[node, step] for step in range(near.path.shape[1])]

    def gather(pair: Any, own: Any) -> Sums:
        block.fetch(batch, pl.multiple_of(start, MAX_PATH), pair, ready.at[0])
        for step, row in enumerate(path):
            # Steps beyond the window wrap onto committed slots, where the cache is used.
            slot = pl.ds(lax.rem(committed + step, KEY_BLOCK), 1)
            for which in range(2):
                source = near.fresh.at[which, block.kv_head, pl.ds(row, 1)]
                plgpu.copy_gmem_to_smem(source, own.at[which, slot], gathered)
        sums = block.begin(node * group)
        plgpu.barrier_wait(ready.at[0])
        plgpu.barrier_wait(gathered)
        for which in range(2):
            for chunk in range(block.head // 64):
                at = (which, slice(None), pl.ds(chunk * 64, 64))
                index = plgpu.broadcasted_iota(jnp.int32, SQUARE, 0, layout=WGMMA)
                rows = load(own.at[at], WGMMA)
                rows = jnp.where(index <= last, rows, jnp.zeros_like(rows))
                pair[at] = jnp.where(index < committed, pair[at], rows)
        plgpu.commit_smem()
        return block.fold(sums, pair, first, last)

    sums = pl.run_scoped(gather, block.pairs(), block.pairs(transforms=()))
    block.finish(sums, SPLITS, node * group, [(True, group)])


def _far_tables(sequences: Array, first: Array, last: Array, group: int) -> Far:
    def tiled(x: Array, filler: int) -> Array:
        return pad_axis(jnp.repeat(x, group, axis=1), 1, TILE, filler).reshape(len(x), -1, TILE)

    first, last = tiled(first, 2**30), tiled(last, -1)
    sequences = jnp.broadcast_to(sequences[:, None], first.shape[:2])
    spans = jnp.stack([sequences, first.min(-1), last.max(-1) + 1], axis=-1)
    return Far(spans, jnp.stack([first, last], axis=2))


def _attend(
    launch: Launcher, queries: Array, cache: Array, layer: Array, far: Far, near: Near | None,
    nodes: int, rows: int,
) -> Array:  # fmt: skip
    kv_heads, _, group, head = queries.shape
    batch, tiles, _ = far.spans.shape
    splits = 1 if near is None else SPLITS
    # A tile may start at any row, and is read whole.
    queries = queries.reshape(kv_heads, -1, head)
    if queries.shape[1] < batch * nodes * group + TILE:
        queries = jnp.pad(queries, ((0, 0), (0, TILE), (0, 0)))
    stored = (splits + (near is not None), kv_heads, round_up(rows, ROWS) * group)

    def body(
        q_ref: Any, cache_ref: Any, layer_ref: Any, far: Far, near: Near | None,
        results: Any, log_masses: Any, q_smem: Any, p_smem: Any, ready: Any, gathered: Any,
    ) -> None:  # fmt: skip
        sequence, task = lax.axis_index("batch"), lax.axis_index("task")
        block = _Block(
            q_ref, cache_ref, results, log_masses, q_smem, p_smem,
            layer_ref[0], lax.axis_index("kv_head"),
        )  # fmt: skip

        @pl.when(task < splits * tiles)
        def _() -> None:
            _attend_far(block, far, ready, sequence, task, splits, nodes * group)

        if near is not None:

            @pl.when(task >= splits * tiles)
            def _() -> None:
                node = sequence * nodes + task - splits * tiles
                _attend_near(block, near, ready, gathered, sequence, node, group)

    results, log_masses = launch(
        body,
        "attention",
        out_type=(
            jax.ShapeDtypeStruct((*stored, head), jnp.float32),
            jax.ShapeDtypeStruct((*stored, LANES), jnp.float32),
        ),
        grid=(batch, kv_heads, splits * tiles + (0 if near is None else nodes)),
        grid_names=("batch", "kv_head", "task"),
        scratch_types=[
            plgpu.SMEM((TILE, head), cache.dtype, transforms=SWIZZLED),
            plgpu.SMEM(SQUARE, cache.dtype, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=1 if near is None else 2 * near.path.shape[1]),
        ],
    )(queries, cache, layer.reshape(1), far, near)
    results, log_masses = (
        x.reshape(*stored[:2], -1, group, x.shape[-1]) for x in (results, log_masses)
    )
    return merge_splits(launch, results, log_masses, batch * nodes, cache.dtype)[:rows]


@functools.partial(jax.jit, static_argnames="launch")
def prompt_attention(
    launch: Launcher, queries: Array, cache: Array, layer: Array, view: PromptView
) -> Array:
    """See `pallas_kernels.attention.prompt_attention`. All keys are far, in one split."""
    check_attention(cache)
    far = _far_tables(view.sequence[None], view.first[None], view.last[None], queries.shape[2])
    return _attend(launch, queries, cache, layer, far, None, view.last.size, view.last.size)


@functools.partial(jax.jit, static_argnames=("launch", "rows"))
def tree_attention(
    launch: Launcher, queries: Array, fresh: Array, cache: Array, layer: Array, view: TreeView,
    *, rows: int,
) -> Array:  # fmt: skip
    """See `pallas_kernels.attention.tree_attention`."""
    batch, nodes, depth = view.path.shape
    check_attention(cache, depth)
    start = jnp.maximum(view.last // MAX_PATH - 1, 0) * MAX_PATH
    far = _far_tables(jnp.arange(batch), view.first, start - 1, queries.shape[2])
    spans = [start, view.first - start, view.last - start, view.committed[:, None] - start]
    near = Near(jnp.stack(spans, axis=-1).reshape(-1, 4), view.path.reshape(-1, depth), fresh)
    return _attend(launch, queries, cache, layer, far, near, nodes, rows)
