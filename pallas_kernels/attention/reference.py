"""Attention over a cache and a tree of uncommitted rows: the meaning, and the XLA twins.

The cache is `[layers, 2, batch, kv_heads, capacity, head]`, keys before values, with position `p`
in slot `p`. Slots past a sequence's committed length may hold anything, NaN included.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pallas_kernels.batch_invariant import narrow_exp, ordered_sum, pad_axis, round_to, round_up

KEY_BLOCK = 64
"""Keys are read in blocks of this many positions. A cache's capacity is a multiple of it."""

MAX_PATH = 32
"""The most uncommitted rows that one query may see."""

MASKED_SCORE = -1e30
"""A masked score. It is finite, so that a block with no visible key leaves the sums as they are."""

NODE_TILE = 4
"""On a CPU, up to this many nodes read the keys together."""

Cache = Float[Array, "layers 2 batch kv_heads capacity head"]
Queries = Float[Array, "kv_heads query_rows group head"]


class TreeView(NamedTuple):
    """What each query sees. Query `node` of sequence `b` is row `b * nodes + node`.

    It sees the positions `first` to `last`, both included. Those below `committed` are in the
    cache; position `committed + j` is row `path[..., j]` of the fresh keys and values. Every entry
    of `path` must be a valid row, seen or not, and `last < committed + path length`.
    """

    committed: Int[Array, " batch"]
    first: Int[Array, "batch nodes"]
    last: Int[Array, "batch nodes"]
    path: Int[Array, "batch nodes path"]


class PromptView(NamedTuple):
    """What a chunk of one prompt sees: positions `first` to `last` of the cache's `sequence`."""

    sequence: Int[Array, ""]
    first: Int[Array, " rows"]
    last: Int[Array, " rows"]


def check_attention(cache: Cache, path: int = 1) -> None:
    if cache.shape[4] % KEY_BLOCK:
        raise ValueError(f"The cache's capacity {cache.shape[4]} is no multiple of {KEY_BLOCK}.")
    if path > MAX_PATH:
        raise ValueError(f"A query sees {path} uncommitted rows, but the limit is {MAX_PATH}.")


def _product(spec: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    return jnp.einsum(
        spec, a.astype(b.dtype), b, preferred_element_type=jnp.float32, precision=precision
    )


def _attend_blocks(
    queries: Float[Array, "kv_heads rows head"],
    start: Array,
    stop: Array,
    scale: float,
    visit: Callable[[Array], tuple[Array, Array]],
) -> Float[Array, "kv_heads rows head"]:
    """Online softmax. For each step, `visit` gives a `[rows, block]` mask, and the KV block."""
    on_cpu = jax.default_backend() == "cpu"

    def fold(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, out = carry
        seen, pair = visit(step)
        pair = pair.astype(jnp.float32) if on_cpu else pair
        values = jnp.where(seen.any(0)[None, :, None], pair[1], 0)
        scores = jnp.where(
            seen[None], _product("hrd,hkd->hrk", queries, pair[0]) * scale, MASKED_SCORE
        )
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights = jnp.where(seen[None], jnp.exp(scores - new_peak[..., None]), 0)
        decay = narrow_exp(peak - new_peak)
        out = out * decay[..., None] + _product("hrk,hkd->hrd", weights, values)
        return new_peak, mass * decay + ordered_sum(weights), out

    zeros = jnp.zeros(queries.shape, jnp.float32)
    _, mass, out = lax.fori_loop(
        start, stop, fold, (zeros[..., 0] + MASKED_SCORE, zeros[..., 0], zeros)
    )
    return out / mass[..., None]


def _seen(block: Array, first: Array, last: Array) -> Bool[Array, "rows block"]:
    positions = block * KEY_BLOCK + jnp.arange(KEY_BLOCK)
    return (positions[None] >= first[:, None]) & (positions[None] <= last[:, None])


def _read_block(cache: Cache, layer: Array, sequence: Array, start: Array) -> Array:
    size = (1, 2, 1, cache.shape[3], KEY_BLOCK, cache.shape[5])
    return lax.dynamic_slice(cache, (layer, 0, sequence, 0, start, 0), size)[0, :, 0]


def prompt_attention(
    queries: Queries, cache: Cache, layer: Int[Array, ""], view: PromptView, *, scale: float
) -> Float[Array, "rows width"]:
    """Attention of one chunk of a prompt, whose own keys and values are already in the cache."""
    check_attention(cache)
    kv_heads, rows, group, head = queries.shape
    first, last = jnp.repeat(view.first, group), jnp.repeat(view.last, group)

    def visit(block: Array) -> tuple[Array, Array]:
        seen = _seen(block, first, last)
        return seen, _read_block(cache, layer, view.sequence, block * KEY_BLOCK)

    blocks = first.min() // KEY_BLOCK, last.max() // KEY_BLOCK + 1
    out = _attend_blocks(queries.reshape(kv_heads, rows * group, head), *blocks, scale, visit)
    out = out.reshape(queries.shape).swapaxes(0, 1).reshape(rows, -1)
    return round_to(out, queries.dtype)


def tree_attention(
    queries: Queries,
    new_kv: Float[Array, "2 kv_heads new_rows head"],
    cache: Cache,
    layer: Int[Array, ""],
    view: TreeView,
    *,
    rows: int,
    scale: float,
) -> Float[Array, "out_rows width"]:
    """Attention of every node over its sequence's cache and its own path. The cache is only read.

    The result has `rows` rows, of which those past `batch * nodes` are zero. On the CPU a row's
    bits depend only on the keys and values it sees and on their positions.
    """
    check_attention(cache, view.path.shape[-1])
    attend = _tile_by_tile if jax.default_backend() == "cpu" else dense_tree_attention
    out = attend(queries[:, : view.last.size], new_kv, cache, layer, view, scale)
    return pad_axis(round_to(out.reshape(view.last.size, -1), queries.dtype), 0, rows)


def _tile_by_tile(
    queries: Queries, new_kv: Array, cache: Cache, layer: Array, view: TreeView, scale: float
) -> Float[Array, "batch nodes kv_heads group head"]:
    """Give each node plain decoding's blocks, with its ancestors laid into their logical slots.

    A team reads the committed blocks once, and the last one or two again for each of its branches.
    A row that sees nothing of a block keeps its sums to the bit.
    """
    batch, nodes, depth = view.path.shape
    kv_heads, _, group, head = queries.shape
    # XLA's order of summation depends on the row count for one row, and for a narrow head.
    size = NODE_TILE if head % 64 else min(NODE_TILE, max(nodes, 2 // group))
    padded = np.minimum(np.arange(round_up(nodes, size)), nodes - 1)

    def tiled(x: Array) -> Array:
        return x[:, padded].reshape(-1, size, *x.shape[2:])

    # A weight of zero would not hide an infinite value from the rest of a team, but the mask hides a key.
    finite = jnp.isfinite(new_kv[1]).all(-1, keepdims=True)
    new_kv = jnp.where(finite, new_kv, jnp.array([jnp.nan, 0], new_kv.dtype)[:, None, None, None])

    def attend(tile: tuple[Array, ...]) -> Array:
        query, sequence, committed, first, last, path, branch, leaves = tile
        shared = committed // KEY_BLOCK
        own = jnp.maximum(last.max(), committed) // KEY_BLOCK + 1 - shared
        first, last, branch = (jnp.repeat(x, group) for x in (first, last, branch))

        def visit(step: Array) -> tuple[Array, Array]:
            turn = lax.div(jnp.maximum(step - shared, 0), own)
            block = step - turn * own
            slot = block * KEY_BLOCK + jnp.arange(KEY_BLOCK) - committed
            ancestors = new_kv[:, :, path[leaves[turn], jnp.clip(slot, 0, depth - 1)]]
            cached = _read_block(cache, layer, sequence, block * KEY_BLOCK)
            pair = jnp.where((slot < 0)[:, None], cached, ancestors.astype(cached.dtype))
            return _seen(block, first, last) & ((step < shared) | (branch == turn))[:, None], pair

        steps = jnp.minimum(first.min() // KEY_BLOCK, shared), shared + (branch.max() + 1) * own
        return _attend_blocks(
            query.swapaxes(0, 1).reshape(kv_heads, -1, head), *steps, scale, visit
        )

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
    """Each node's branch, and each branch's leaf: a node whose path starts with all its members'."""
    members = jnp.arange(len(end))
    unseen = jnp.arange(path.shape[1]) > end[:, None, None]
    covers = ((path[:, None] == path[None]) | unseen).all(-1)
    leaf = jnp.where(covers, members, 0).max(-1)
    rank = jnp.cumsum((leaf[:, None] == members).any(0)) - 1
    return rank[leaf], (rank[None] < members[:, None]).sum(-1)


def dense_tree_attention(
    queries: Queries, new_kv: Array, cache: Cache, layer: Array, view: TreeView, scale: float
) -> Float[Array, "batch nodes kv_heads group head"]:
    """One masked softmax over the whole cache: XLA's fastest form on an accelerator."""
    batch, nodes, depth = view.path.shape
    kv_heads, _, group, head = queries.shape
    queries = queries.reshape(kv_heads, batch, nodes, group, head)
    keys, values = cache[layer, 0], cache[layer, 1]
    slots = jnp.arange(keys.shape[2])[None]
    live = slots < view.committed[:, None]
    own_keys, own_values = new_kv[:, :, view.path]

    def seen(positions: Int[Array, "#batch keys"]) -> Bool[Array, "batch nodes keys"]:
        positions = positions[:, None]
        return (positions >= view.first[..., None]) & (positions <= view.last[..., None])

    on_path = seen(view.committed[:, None] + jnp.arange(depth)[None])
    mask = jnp.concatenate([seen(slots) & live[:, None], on_path], axis=-1)
    scores = jnp.concatenate(
        [
            _product("hbngd,bhkd->bnhgk", queries, keys),
            _product("hbngd,hbnkd->bnhgk", queries, own_keys),
        ],
        axis=-1,
    )
    weights = jax.nn.softmax(jnp.where(mask[:, :, None, None], scores * scale, MASKED_SCORE))
    values = jnp.where(live[:, None, :, None], values, 0)
    own_values = jnp.where(on_path[None, ..., None], own_values, 0)
    return _product("bnhgk,bhkd->bnhgd", weights[..., :-depth], values) + _product(
        "bnhgk,hbnkd->bnhgd", weights[..., -depth:], own_values
    )


def attention_scratch(
    batch: int, nodes: int, path: int, capacity: int, kv_heads: int, group: int, head: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """The large temporaries of `tree_attention`, by name, for the plan to count."""
    if jax.default_backend() == "cpu":  # it holds one block of scores at a time
        return {}
    shape = (batch, nodes, kv_heads, group, capacity + path)
    return {"scores": jax.ShapeDtypeStruct(shape, jnp.float32)}
