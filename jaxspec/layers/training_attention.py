"""Differentiable attention over whole sequences, for training. It is not batch-invariant."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxspec.layers.tree_attention import first_visible
from jaxspec.runtime.devices import on_hopper
from pallas_kernels.attention.reference import MASKED_SCORE, Queries, Sinks
from pallas_kernels.mixed_precision import product


class Keys(NamedTuple):
    """A set of keys and values, with the mask that says which keys each query attends to.

    A sequence's queries are grouped into blocks of rows. Keys that all the blocks share (the
    context) have no `blocks` axis in `entries`. Keys that belong to one block have that axis.
    """

    entries: Float[Array, "2 kv_heads batch ... head"]
    """The keys, stacked on the values."""
    mask: Bool[Array, "batch blocks block_rows _"]


def within(first: Array, last: Array, positions: Array) -> Bool[Array, "*rows keys"]:
    """Return a mask of the `positions` from each row's `first` to its `last`, inclusive."""
    return (positions >= first[..., None]) & (positions <= last[..., None])


def masked_attention(
    queries: Queries, scale: float, context: Keys, own: Keys | None = None, sinks: Sinks = None
) -> Float[Array, "rows width"]:
    """Attend to a sequence's `context` and to each block's `own` keys, under a single softmax.

    The query rows are ordered like the leading axes of `mask`: by sequence, block and row.
    """
    kv_heads, rows, group, head = queries.shape
    dtype = queries.dtype
    queries = queries.reshape(kv_heads, *context.mask.shape[:3], group, head)
    sources = [("hbkd", context)] + ([] if own is None else [("hbakd", own)])
    scores = [
        jnp.where(
            keys.mask[None, ..., None, :],
            product(f"hbargd,{axes}->hbargk", queries, keys.entries[0], dtype) * scale,
            MASKED_SCORE,
        )
        for axes, keys in sources
    ]
    peak = jax.lax.stop_gradient(jnp.stack([s.max(-1, keepdims=True) for s in scores]).max(0))
    weights = [jnp.exp(s - peak) for s in scores]
    total = sum(w.sum(-1, keepdims=True) for w in weights)
    if sinks is not None:
        total += jnp.exp(sinks[:, None, None, None, :, None] - peak)
    out = (
        sum(
            product(f"hbargk,{axes}->hbargd", w, keys.entries[1], dtype)
            for w, (axes, keys) in zip(weights, sources, strict=True)
        )
        / total
    )
    return jnp.moveaxis(out, 0, 3).reshape(rows, -1).astype(dtype)


def causal_attention(
    queries: Queries, entries: Array, window: int | None, scale: float, sinks: Sinks = None
) -> Float[Array, "rows width"]:
    """Causal attention over keys and values of shape `[2, kv_heads, batch, time, head]`.

    On Hopper GPUs, full attention in bfloat16 with heads of 64 or 128 runs in cuDNN, which does not
    materialise the scores.
    """
    batch, time, head = entries.shape[2:]
    suits_cudnn = window is None and queries.dtype == jnp.bfloat16 and head in (64, 128)
    if suits_cudnn and sinks is None and on_hopper():
        out = jax.nn.dot_product_attention(
            queries.swapaxes(0, 1).reshape(batch, time, -1, head),
            *jnp.moveaxis(entries, 1, 3),
            scale=scale,
            is_causal=True,
            implementation="cudnn",
        )
        return out.reshape(batch * time, -1)
    positions = jnp.broadcast_to(jnp.arange(time)[None, :, None], (batch, time, 1))
    mask = within(first_visible(positions, window), positions, jnp.arange(time))
    return masked_attention(queries, scale, Keys(entries, mask), sinks=sinks)
