"""Attention in XLA on an accelerator, whose work follows the live tokens and not the capacity.

The keys are divided into blocks at absolute positions. Each block gets a softmax of its own, and the
blocks are merged from first to last. A block that a query cannot see changes none of its bits, so it
does not matter how many blocks one step of the loop takes, or where the loop begins and ends.

As in the kernel, a tree node's *near* keys are one more block, which is merged last. It holds the
node's aligned group of 32 positions and the group before, with the node's ancestors in their slots.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pallas_kernels.attention.reference import (
    KEY_BLOCK,
    MASKED_SCORE,
    MAX_PATH,
    Cache,
    Pages,
    PromptView,
    Queries,
    Sinks,
    TreeView,
    capacity_of,
    check_attention,
    near_start,
    one_sequence_at_a_time,
)
from pallas_kernels.batch_invariant import no_fma, pad_axis, round_to, round_up
from pallas_kernels.matmul.reference import MIN_ROWS, isolated_product

TREE_BLOCK, PROMPT_BLOCK = 256, 1024
"""The positions in a block. They decide the order of the sums, so they are constants."""
_UNITS = 2**20
"""A softmax weight is summed as a whole number of `1 / _UNITS`, which is exact in any order."""


class _Part(NamedTuple):
    """The softmax over some keys, before it is normalised. Its maximum is of the unscaled scores."""

    row_max: Array  # [..., rows]
    row_sum: Array  # [..., rows]
    out: Array  # [..., rows, head]


def _units(weights: Array) -> Array:
    """Round weights of 0 to 1 to whole units. From 8 to 16, a float32's last bit is worth one unit."""
    return lax.bitcast_convert_type(weights + 8, jnp.int32) - np.float32(8).view(np.int32)


def _attend(
    queries: Float[Array, "*lanes rows head"],
    kv: Float[Array, "2 *lanes blocks keys head"],
    mask: Bool[Array, "... blocks #rows keys"],
    scale: float,
) -> list[_Part]:
    """Return the softmax over each block."""
    values = jnp.where(mask.any(-2)[..., None], kv[1], 0)  # a zero weight would not cancel a NaN
    # With the queries repeated for each block, the scores need no transpose.
    queries = queries[..., None, :, :].astype(kv.dtype).repeat(kv.shape[-3], axis=-3)
    scores = jnp.where(mask, isolated_product("...qd,...kd->...qk", queries, kv[0]), -jnp.inf)
    row_max = lax.optimization_barrier(scores.max(-1, initial=MASKED_SCORE))
    weights = jnp.exp((scores - row_max[..., None]) * scale)
    row_sum = _units(weights).sum(-1).astype(jnp.float32) / _UNITS
    out = isolated_product("...qk,...kd->...qd", weights.astype(kv.dtype), values)
    return list(map(_Part, *(jnp.unstack(x, axis=kv.ndim - 4) for x in (row_max, row_sum, out))))


def _merge(scale: float, a: _Part, b: _Part) -> _Part:
    """Add `b` to `a`. Rounding the result like the products makes an empty `b` change nothing."""
    row_max = jnp.maximum(a.row_max, b.row_max)
    left, right = (jnp.exp((part.row_max - row_max) * scale) for part in (a, b))
    row_sum = no_fma(a.row_sum * left) + no_fma(b.row_sum * right)
    out = no_fma(a.out * left[..., None]) + no_fma(b.out * right[..., None])
    return _Part(row_max, no_fma(row_sum), no_fma(out))


def _normalised(part: _Part, sinks: Sinks, scale: float) -> Array:
    """Finish a softmax whose last axes are `[kv_heads, group, head]`."""
    row_sum = part.row_sum
    if sinks is not None:
        sinks = lax.expand_dims(sinks, range(row_sum.ndim - 2))
        row_sum += no_fma(jnp.exp(sinks - no_fma(part.row_max * scale)))
    return part.out / row_sum[..., None]


def _read(
    cache: Cache, pages: Pages, layer: Array, sequences: Array, starts: Array, size: int
) -> Float[Array, "2 *starts kv_heads size head"]:
    """Read `size` positions from each of `starts`, within one page. Past the capacity, read anything."""
    starts = jnp.minimum(starts, capacity_of(cache, pages) - size)
    page = sequences if pages is None else pages[sequences, starts // cache.shape[4]]
    page, slot = jnp.broadcast_arrays(page, starts % cache.shape[4])

    def read(page: Array, slot: Array) -> Array:
        shape = (1, 2, 1, cache.shape[3], size, cache.shape[5])
        return lax.dynamic_slice(cache, (layer, 0, page, 0, slot, 0), shape)[0, :, 0]

    pieces = jax.vmap(read, out_axes=1)(page.ravel(), slot.ravel())
    return pieces.reshape(2, *starts.shape, *pieces.shape[2:])


def _attend_cache(
    queries: Float[Array, "batch kv_heads rows head"],
    cache: Cache,
    pages: Pages,
    layer: Array,
    sequences: Int[Array, " batch"],
    limits: tuple[Int[Array, "batch rows"], Int[Array, "batch rows"]],
    blocks: tuple[int, int],
    scale: float,
) -> _Part:
    """Attend each row to the cached positions between its two limits, both included.

    `blocks` holds the number of blocks in one step, and their size.
    """
    (first, last), (count, size), (batch, kv_heads, _, head) = limits, blocks, queries.shape

    def add_blocks(begin: Array, total: _Part) -> _Part:
        positions = begin[:, None] + jnp.arange(count * size)[None]
        kv = _read(cache, pages, layer, sequences[:, None], positions[:, ::KEY_BLOCK], KEY_BLOCK)
        kv = kv.swapaxes(2, 3).reshape(2, batch, kv_heads, count, size, head)
        positions = positions.reshape(batch, 1, count, 1, size)
        low, high = (x[:, None, None, :, None] for x in limits)
        parts = _attend(queries, kv, (positions >= low) & (positions <= high), scale)
        return functools.reduce(functools.partial(_merge, scale), parts, total)

    zeros = jnp.zeros(queries.shape, jnp.float32)
    empty = _Part(zeros[..., 0] + MASKED_SCORE, zeros[..., 0], zeros)
    if capacity_of(cache, pages) <= count * size:
        return add_blocks(jnp.zeros(batch, jnp.int32), empty)
    begin, span = first.min(-1) // size * size, count * size
    steps = (last.max(-1) - begin).max() // span + 1
    total = add_blocks(begin, empty)  # outside the loop, because each turn of a loop has a cost
    return lax.fori_loop(
        1, steps, lambda step, total: add_blocks(begin + step * span, total), total
    )


def _count_blocks(batch: int, capacity: int) -> int:
    """Return the blocks in one step of a tree. A single sequence takes more, to need fewer steps."""
    return min(8 if batch == 1 else 4, -(-capacity // TREE_BLOCK))


def _attend_near(
    queries: Float[Array, "batch nodes kv_heads group head"],
    new_kv: Array,
    cache: Cache,
    pages: Pages,
    layer: Array,
    view: TreeView,
    start: Int[Array, "batch nodes"],
    scale: float,
) -> _Part:
    """Attend each node to the window of 64 positions from its `start`."""
    batch, nodes, kv_heads, group, head = queries.shape
    positions = start[..., None] + jnp.arange(KEY_BLOCK)[None, None]
    halves = positions[..., ::MAX_PATH]  # the window may span two pages
    cached = _read(cache, pages, layer, jnp.arange(batch)[:, None, None], halves, MAX_PATH)
    cached = cached.swapaxes(3, 4).reshape(2, batch, nodes, kv_heads, KEY_BLOCK, head)
    step = positions - view.committed[:, None, None]
    rows = jnp.take_along_axis(view.path, jnp.maximum(step, 0), axis=-1, mode="clip")
    ancestors = jnp.moveaxis(new_kv[:, :, rows], 1, 3).astype(cached.dtype)
    kv = jnp.where(step[None, :, :, None, :, None] < 0, cached, ancestors)
    mask = (positions >= view.first[..., None]) & (positions <= view.last[..., None])
    padded = pad_axis(queries, 3, MIN_ROWS)
    (part,) = _attend(padded, kv[:, :, :, :, None], mask[:, :, None, None, None], scale)
    return _Part(*(x[:, :, :, :group] for x in part))


def _by_query(first: Array, last: Array, group: int) -> tuple[Array, Array]:
    """Repeat the limits `[batch, rows]` for each query head, and add padding that sees no key."""
    first, last = (jnp.repeat(x, group, axis=1) for x in (first, last))
    return pad_axis(first, 1, MIN_ROWS, 2**30), pad_axis(last, 1, MIN_ROWS, -1)


def _by_row(part: _Part, rows: int, group: int) -> _Part:
    """Rearrange `[batch, kv_heads, queries]` as `[batch, rows, kv_heads, group]`."""

    def rearranged(x: Array) -> Array:
        return (
            x[:, :, : rows * group].reshape(*x.shape[:2], rows, group, *x.shape[3:]).swapaxes(1, 2)
        )

    return _Part(*map(rearranged, part))


def tree_attention(
    queries: Queries, new_kv: Array, cache: Cache, layer: Array, view: TreeView,
    *, rows: int, scale: float, pages: Pages = None, sinks: Sinks = None,
) -> Array:  # fmt: skip
    """See `pallas_kernels.attention.reference.tree_attention`."""
    (batch, nodes, depth), (kv_heads, _, group, head) = view.path.shape, queries.shape
    check_attention(cache, depth)
    queries = queries[:, : batch * nodes].reshape(kv_heads, batch, nodes, group, head)
    start = near_start(view.last)
    by_head = pad_axis(queries.swapaxes(0, 1).reshape(batch, kv_heads, -1, head), 2, MIN_ROWS)
    limits = _by_query(view.first, start - 1, group)
    blocks = _count_blocks(batch, capacity_of(cache, pages)), TREE_BLOCK
    far = _attend_cache(by_head, cache, pages, layer, jnp.arange(batch), limits, blocks, scale)
    near = _attend_near(
        jnp.moveaxis(queries, 0, 2), new_kv, cache, pages, layer, view, start, scale
    )
    out = _normalised(_merge(scale, _by_row(far, nodes, group), near), sinks, scale)
    return pad_axis(round_to(out.reshape(batch * nodes, -1), queries.dtype), 0, rows)


def prompt_attention(
    queries: Queries, cache: Cache, layer: Array, view: PromptView,
    *, scale: float, pages: Pages = None, sinks: Sinks = None,
) -> Array:  # fmt: skip
    """See `pallas_kernels.attention.reference.prompt_attention`."""
    check_attention(cache)
    kv_heads, rows, group, head = queries.shape
    by_head = pad_axis(queries.reshape(1, kv_heads, -1, head), 2, MIN_ROWS)

    def attend(view: PromptView) -> Array:
        limits, blocks = _by_query(view.first[None], view.last[None], group), (1, PROMPT_BLOCK)
        part = _attend_cache(
            by_head, cache, pages, layer, view.sequence[None], limits, blocks, scale
        )
        out = _normalised(_by_row(part, rows, group), sinks, scale)
        return round_to(out.reshape(rows, -1), queries.dtype)

    return one_sequence_at_a_time(attend, view)


def attention_scratch(
    batch: int, nodes: int, path: int, capacity: int, kv_heads: int, group: int, head: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """See `pallas_kernels.attention.reference.attention_scratch`. The cache may be in float32."""
    count, queries = _count_blocks(batch, capacity), round_up(nodes * group, MIN_ROWS)
    shapes = {
        "kv": (2, batch, kv_heads, count * TREE_BLOCK + nodes * KEY_BLOCK, head),
        "scores": (batch, kv_heads, queries, count, TREE_BLOCK + head),
    }
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
