"""The reference for attention over a KV cache and a tree of uncommitted tokens, as a CPU runs it.

The KV cache is `[layers, 2, pool, kv_heads, page, head]`: a pool of pages, keys before values. A page
table, `pages`, lists each sequence's pages in order. Without a table the cache is dense, and sequence
`b` has the single page `b`.

Slots past a sequence's committed length may hold anything, NaN included. Queries are grouped by the
KV head that they read, and `group` is the number of query heads for each.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pallas_kernels.batch_invariant import narrow_exp, ordered_sum, pad_axis, round_to, round_up

KEY_BLOCK = 64
"""Keys are read in blocks of this many positions. A page's size is a multiple of it."""

MAX_PATH = 32
"""The most uncommitted tokens that one query may attend to, itself included."""

MASKED_SCORE = -1e30
"""The score of a masked key. It is finite, so a fully masked block leaves the softmax unchanged."""

NODE_TILE = 4
"""Up to this many nodes share one pass over the KV cache."""

Cache = Float[Array, "layers 2 pool kv_heads page head"]
Pages = Int[Array, "sequences table"] | None
Queries = Float[Array, "kv_heads query_rows group head"]
Sinks = Float[Array, "kv_heads group"] | None
"""Attention sinks: one more score in each head's softmax, whose value is zero."""


class TreeView(NamedTuple):
    """The attention mask of a tree: the positions that each node's query attends to.

    Node `node` of sequence `b` is query row `b * nodes + node`. It attends to the positions `first`
    to `last`, both included. Those below `committed` are in the KV cache, and position
    `committed + j` is row `path[..., j]` of `new_kv`. Every entry of `path` must be a valid row,
    even a masked one, and `last` must be less than `committed` plus the length of `path`.
    """

    committed: Int[Array, " batch"]
    first: Int[Array, "batch nodes"]
    last: Int[Array, "batch nodes"]
    path: Int[Array, "batch nodes path"]


class PromptView(NamedTuple):
    """The attention mask of a prefill chunk.

    Each row attends to the positions `first` to `last`, both included, of sequence `sequence` in
    the KV cache. In a packed prefill, the rows are divided into equal slabs, and `sequence` has an
    entry for each. A row's result is the same as in a chunk of its own sequence alone.
    """

    sequence: Int[Array, "*slabs"]
    first: Int[Array, " rows"]
    last: Int[Array, " rows"]


def check_attention(cache: Cache, path: int = 1) -> None:
    if cache.shape[4] % KEY_BLOCK:
        raise ValueError(f"The cache's capacity {cache.shape[4]} is no multiple of {KEY_BLOCK}.")
    if path > MAX_PATH:
        raise ValueError(f"A query sees {path} uncommitted rows, but the limit is {MAX_PATH}.")


def capacity_of(cache: Cache, pages: Pages) -> int:
    """Return the number of positions that one sequence can address."""
    return cache.shape[4] * (1 if pages is None else pages.shape[1])


def near_start(last: Array) -> Array:
    """Return where a node's near keys begin: one group of `MAX_PATH` positions before the node's own."""
    return jnp.maximum(last // MAX_PATH - 1, 0) * MAX_PATH


def locate(cache: Any, pages: Any, sequence: Array, position: Array) -> tuple[Array, Array]:
    """Return the page that holds a sequence's position, and the position's slot in that page."""
    if pages is None:
        return sequence, position
    return pages[sequence, lax.div(position, cache.shape[4])], lax.rem(position, cache.shape[4])


def _product(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, precision=lax.Precision.HIGHEST)


def _attend_blocks(
    queries: Float[Array, "kv_heads rows head"],
    start: Array,
    stop: Array,
    scale: float,
    read_step: Callable[[Array], tuple[Array, Array]],
    sinks: Sinks,
) -> Float[Array, "kv_heads rows head"]:
    """Run an online softmax over the steps from `start` up to `stop`, one KV block in each.

    `read_step(step)` returns the step's `[rows, block]` mask, and its keys stacked on its values.
    """

    def add_block(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row_max, row_sum, out = carry
        mask, kv = read_step(step)
        kv = kv.astype(jnp.float32)
        values = jnp.where(mask.any(0)[None, :, None], kv[1], 0)
        scores = jnp.where(
            mask[None], _product("hrd,hkd->hrk", queries, kv[0]) * scale, MASKED_SCORE
        )
        new_max = jnp.maximum(row_max, scores.max(-1))
        weights = jnp.where(mask[None], jnp.exp(scores - new_max[..., None]), 0)
        rescale = narrow_exp(row_max - new_max)
        out = out * rescale[..., None] + _product("hrk,hkd->hrd", weights, values)
        return new_max, row_sum * rescale + ordered_sum(weights), out

    zeros = jnp.zeros(queries.shape, jnp.float32)
    initial = (zeros[..., 0] + MASKED_SCORE, zeros[..., 0], zeros)
    row_max, row_sum, out = lax.fori_loop(start, stop, add_block, initial)
    if sinks is not None:
        row_sum += narrow_exp(jnp.tile(sinks, (1, queries.shape[1] // sinks.shape[1])) - row_max)
    return out / row_sum[..., None]


def _block_mask(block: Array, first: Array, last: Array) -> Bool[Array, "rows block"]:
    positions = block * KEY_BLOCK + jnp.arange(KEY_BLOCK)
    return (positions[None] >= first[:, None]) & (positions[None] <= last[:, None])


def _read_block(cache: Cache, pages: Pages, layer: Array, sequence: Array, start: Array) -> Array:
    page, slot = locate(cache, pages, sequence, start)
    size = (1, 2, 1, cache.shape[3], KEY_BLOCK, cache.shape[5])
    return lax.dynamic_slice(cache, (layer, 0, page, 0, slot, 0), size)[0, :, 0]


def one_sequence_at_a_time(attend: Callable[[PromptView], Array], view: PromptView) -> Array:
    """Call `attend` for each sequence of a chunk, with the other sequences' rows masked.

    The products then keep the shapes of a lone chunk, on which XLA's order of summation depends.
    """
    if not view.sequence.ndim:
        return attend(view)
    owner = view.sequence.repeat(len(view.last) // len(view.sequence))

    def alone(sequence: Array) -> Array:
        own = owner == sequence
        return attend(
            PromptView(sequence, jnp.where(own, view.first, 2**30), jnp.where(own, view.last, -1))
        )

    def add_sequence(sequence: Array, out: Array) -> Array:
        return jnp.where((owner == sequence)[:, None], alone(sequence), out)

    return lax.fori_loop(
        0, owner.max() + 1, add_sequence, jnp.zeros_like(jax.eval_shape(alone, owner[0]))
    )


def prompt_attention(
    queries: Queries,
    cache: Cache,
    layer: Int[Array, ""],
    view: PromptView,
    *,
    scale: float,
    pages: Pages = None,
    sinks: Sinks = None,
) -> Float[Array, "rows width"]:
    """Compute attention for a prefill chunk whose own keys and values are already in the cache."""
    check_attention(cache)
    kv_heads, rows, group, head = queries.shape
    by_head = queries.reshape(kv_heads, rows * group, head)

    def attend(view: PromptView) -> Array:
        first, last = jnp.repeat(view.first, group), jnp.repeat(view.last, group)

        def read_step(block: Array) -> tuple[Array, Array]:
            mask = _block_mask(block, first, last)
            return mask, _read_block(cache, pages, layer, view.sequence, block * KEY_BLOCK)

        blocks = first.min() // KEY_BLOCK, last.max() // KEY_BLOCK + 1
        out = _attend_blocks(by_head, *blocks, scale, read_step, sinks)
        out = out.reshape(queries.shape).swapaxes(0, 1).reshape(rows, -1)
        return round_to(out, queries.dtype)

    return one_sequence_at_a_time(attend, view)


def tree_attention(
    queries: Queries,
    new_kv: Float[Array, "2 kv_heads new_rows head"],
    cache: Cache,
    layer: Int[Array, ""],
    view: TreeView,
    *,
    rows: int,
    scale: float,
    pages: Pages = None,
    sinks: Sinks = None,
) -> Float[Array, "out_rows width"]:
    """Compute each node's attention over its sequence's KV cache and its own path in the tree.

    `new_kv` holds the uncommitted keys and values, and the cache is only read. The result has
    `rows` rows, of which those past `batch * nodes` are zero. The result is batch
    invariant: a row's bits depend only on the keys and values that it attends to, and on their
    positions.
    """
    check_attention(cache, view.path.shape[-1])
    out = _tile_by_tile(
        queries[:, : view.last.size], new_kv, cache, layer, view, scale, pages, sinks
    )
    return pad_axis(round_to(out.reshape(view.last.size, -1), queries.dtype), 0, rows)


def _tile_by_tile(
    queries: Queries,
    new_kv: Array,
    cache: Cache,
    layer: Array,
    view: TreeView,
    scale: float,
    pages: Pages = None,
    sinks: Sinks = None,
) -> Float[Array, "batch nodes kv_heads group head"]:
    """Compute batch-invariant tree attention, for one tile of nodes at a time.

    Each node gets the KV blocks that plain decoding would give it, with its ancestors placed in the
    slots of their positions. A tile reads the fully committed blocks once, and the last one or two
    blocks once for each of its branches. A row for which a whole block is masked keeps its sums bit
    for bit.
    """
    batch, nodes, depth = view.path.shape
    kv_heads, _, group, head = queries.shape
    # XLA's order of summation depends on the row count for one row, and for a narrow head.
    size = NODE_TILE if head % 64 else min(NODE_TILE, max(nodes, 2 // group))
    padded = np.minimum(np.arange(round_up(nodes, size)), nodes - 1)

    def tiled(x: Array) -> Array:
        return x[:, padded].reshape(-1, size, *x.shape[2:])

    # A zero weight cannot cancel an infinite value, so it becomes a NaN key, which the mask hides.
    finite = jnp.isfinite(new_kv[1]).all(-1, keepdims=True)
    new_kv = jnp.where(finite, new_kv, jnp.array([jnp.nan, 0], new_kv.dtype)[:, None, None, None])

    def attend(tile: tuple[Array, ...]) -> Array:
        query, sequence, committed, first, last, path, branch, leaves = tile
        shared = committed // KEY_BLOCK
        tail = jnp.maximum(last.max(), committed) // KEY_BLOCK + 1 - shared
        first, last, branch = (jnp.repeat(x, group) for x in (first, last, branch))

        def read_step(step: Array) -> tuple[Array, Array]:
            current = lax.div(jnp.maximum(step - shared, 0), tail)
            block = step - current * tail
            slot = block * KEY_BLOCK + jnp.arange(KEY_BLOCK) - committed
            ancestors = new_kv[:, :, path[leaves[current], jnp.clip(slot, 0, depth - 1)]]
            cached = _read_block(cache, pages, layer, sequence, block * KEY_BLOCK)
            kv = jnp.where((slot < 0)[:, None], cached, ancestors.astype(cached.dtype))
            mask = _block_mask(block, first, last)
            return mask & ((step < shared) | (branch == current))[:, None], kv

        steps = jnp.minimum(first.min() // KEY_BLOCK, shared), shared + (branch.max() + 1) * tail
        by_head = query.swapaxes(0, 1).reshape(kv_heads, -1, head)
        return _attend_blocks(by_head, *steps, scale, read_step, sinks)

    sequence = np.arange(batch).repeat(padded.size // size)
    committed, last, path = view.committed[sequence], tiled(view.last), tiled(view.path)
    queries = tiled(queries.swapaxes(0, 1).reshape(batch, nodes, kv_heads, group, head))
    branches = jax.vmap(_branches)(path, last - committed[:, None])
    out = lax.map(attend, (queries, sequence, committed, tiled(view.first), last, path, *branches))
    out = out.reshape(-1, kv_heads, size, group, head).swapaxes(1, 2)
    return out.reshape(batch, -1, kv_heads, group, head)[:, :nodes]


def _branches(
    path: Int[Array, "tile path"], end: Int[Array, " tile"]
) -> tuple[Int[Array, " tile"], Int[Array, " tile"]]:
    """Group a tile's nodes into branches, and return each node's branch and each branch's leaf.

    The path of every node in a branch is a prefix of the leaf's path. `end` is the last index of
    its path that each node attends to.
    """
    members = jnp.arange(len(end))
    unseen = jnp.arange(path.shape[1]) > end[:, None, None]
    covers = ((path[:, None] == path[None]) | unseen).all(-1)
    leaf = jnp.where(covers, members, 0).max(-1)
    rank = jnp.cumsum((leaf[:, None] == members).any(0)) - 1
    return rank[leaf], (rank[None] < members[:, None]).sum(-1)


def attention_scratch(
    batch: int, nodes: int, path: int, capacity: int, kv_heads: int, group: int, head: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shapes of `tree_attention`'s large temporaries, for the plan to count."""
    return {}  # the online softmax holds one block of scores at a time
