"""How attention's work is divided among thread blocks, and the buffers of their results.

Only the number of splits affects the order of a sum.
"""

import jax
import jax.experimental.pallas as pl
import jax.numpy as jnp

from pallas_kernels.attention.far_keys import Schedule
from pallas_kernels.attention.merge_kernel import Merged, Partial
from pallas_kernels.attention.reference import KEY_BLOCK
from pallas_kernels.batch_invariant import round_up
from pallas_kernels.gpu.layouts import NUM_SMS, ROWS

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


def _merges(splits: int, tiles: int, capacity: int, head: int) -> bool:
    """Return whether each of the launch's `tiles` gets a single thread block, which merges its splits.

    In a cache that is not short, one long sequence could then keep the other SMs waiting.
    """
    fits = head <= MAX_MERGING_HEAD and capacity <= SHORT_CACHE
    return fits and splits > 1 and tiles >= MIN_MERGING_TILES


def _count_workers(splits: int, most: int) -> int:
    return max(count for count in range(1, max(most, 1) + 1) if splits % count == 0)


def choose_schedule(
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
    thread block. `takes_near` says that these blocks also attend to the near keys.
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


def count_splits(capacity: int) -> int:
    """Return the number of far splits. A short cache gets fewer, as the rest would be empty."""
    return min(SPLITS, capacity // KEY_BLOCK)


def query_tile(batch: int, nodes: int, kv_heads: int, group: int, head: int, splits: int) -> int:
    """Choose the number of queries in a tile. Small tiles are faster while there are idle SMs."""
    total, tiles = nodes * group, 2 * NUM_SMS // (batch * kv_heads * splits)
    most = min(MAX_QUERY_TILE, MAX_TILE_ELEMENTS // head)
    return round_up(pl.cdiv(total, max(tiles, pl.cdiv(total, most))), ROWS)


def partial_types(
    batch: int, nodes: int, path: int, kv_heads: int, group: int, head: int, splits: int, capacity: int
) -> tuple[Partial | Merged, Partial | None]:  # fmt: skip
    """Return the shapes and dtypes of the far keys' partial results, and of the near keys' if apart."""
    count = query_tile(batch, nodes, kv_heads, group, head, splits)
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
    splits = count_splits(capacity)
    far, near = partial_types(batch, nodes, path, kv_heads, group, head, splits, capacity)
    names = ("far", "far_exponent", "far_weight") if isinstance(far, Merged) else ("far", "far_lse")
    return dict(zip((*names, "near", "near_lse"), jax.tree.leaves((far, near)), strict=False))
