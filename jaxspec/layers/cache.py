"""The key and value cache: its layout, the views that attention takes of it, and writes to it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.attention import Cache


def first_visible(positions: Array, window: int | None, oldest: int = 0) -> Array:
    """The first position that a query sees."""
    if window is None:
        return jnp.full_like(positions, oldest)
    return jnp.maximum(positions - window + 1, oldest)


def flat_rows(path: Int[Array, "batch nodes path"], rows: int) -> Int[Array, "batch nodes path"]:
    """From rows counted within each sequence to rows counted across the batch."""
    return path + rows * lax.broadcasted_iota(jnp.int32, path.shape, 0)


def append(
    cache: Cache,
    entries: Float[Array, "layers 2 kv_heads entries rows head"],
    sequences: Int[Array, " entries"],
    start: Int[Array, " entries"],
    first_layer: int = 0,
) -> Cache:
    """Write each entry's rows to its sequence from `start` on.

    All rows are written, padding included: the plan's headroom holds them, and they are overwritten
    before their slots come alive.
    """
    entries = entries.swapaxes(2, 3).astype(cache.dtype)
    if len(sequences) == 1:
        return lax.dynamic_update_slice(
            cache, entries, (first_layer, 0, sequences[0], 0, start[0], 0)
        )
    # Whole rows of a flat cache are the form that XLA scatters in place, without a transpose.
    layer, which, entry, head, row = (
        lax.broadcasted_iota(jnp.int32, entries.shape[:-1], axis) for axis in range(5)
    )
    _, _, batch, heads, capacity, width = cache.shape
    lane = (((first_layer + layer) * 2 + which) * batch + sequences[entry]) * heads + head
    flat = cache.reshape(-1, capacity, width)
    flat = flat.at[lane.ravel(), (start[entry] + row).ravel()].set(
        entries.reshape(-1, width), unique_indices=True
    )
    return flat.reshape(cache.shape)
