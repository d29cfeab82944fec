"""What the losses share: the batch type, and indexing by position or by draft vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxspec.drafts.heads import Vocabulary
from jaxspec.layers.params import value
from jaxspec.protocols import Target


class Batch(NamedTuple):
    """Conversations, padded on the right, with the target's hidden states for them."""

    tokens: Int[Array, "batch time"]
    answer: Bool[Array, "batch time"]
    """The loss mask, which is true at the answer's tokens."""
    hidden: Float[Array, "batch time hidden"]
    features: Float[Array, "batch time taps_hidden"]


def at(x: Array, positions: Int[Array, "batch ..."]) -> Array:
    """Gather each conversation's entries at `positions`. Positions past the end give zeros."""
    time, inside = x.shape[1], positions < x.shape[1]
    found = jax.vmap(lambda row, index: row[index])(x, jnp.minimum(positions, time - 1))
    return jnp.where(inside.reshape(inside.shape + (1,) * (x.ndim - 2)), found, x.dtype.type(0))


def columns(target: Target, vocabulary: Vocabulary, tokens: Array) -> Array:
    """Map token ids to columns of the draft's logits, or to -1 outside the draft's vocabulary."""
    ids = value(vocabulary.token_map)
    if ids is None:
        return tokens
    return jnp.full(target.spec.vocab_size, -1).at[ids].set(jnp.arange(len(ids)))[tokens]


def best_tokens(vocabulary: Vocabulary, logits: Array) -> Array:
    """The argmax of the draft's logits, as token ids of the target's vocabulary."""
    ids = value(vocabulary.token_map)
    return logits.argmax(-1) if ids is None else ids[logits.argmax(-1)]
