"""What the losses share: a batch of conversations, and lookups into it and into a reduced vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxspec.drafts.heads import Vocabulary
from jaxspec.layers.params import value
from jaxspec.protocols import Target


class Batch(NamedTuple):
    """Conversations, padded on the right, and what the target made of them."""

    tokens: Int[Array, "batch time"]
    answer: Bool[Array, "batch time"]
    """The loss mask."""
    hidden: Float[Array, "batch time hidden"]
    features: Float[Array, "batch time taps_hidden"]


def at(x: Array, positions: Int[Array, "batch ..."]) -> Array:
    """Each conversation's entries at these positions, and zeros past its padded end."""
    time, inside = x.shape[1], positions < x.shape[1]
    found = jax.vmap(lambda row, index: row[index])(x, jnp.minimum(positions, time - 1))
    return jnp.where(inside.reshape(inside.shape + (1,) * (x.ndim - 2)), found, x.dtype.type(0))


def columns(target: Target, vocabulary: Vocabulary, tokens: Array) -> Array:
    """Each token's column in the draft's logits, or -1 where it has none."""
    ids = value(vocabulary.token_map)
    if ids is None:
        return tokens
    return jnp.full(target.spec.vocab_size, -1).at[ids].set(jnp.arange(len(ids)))[tokens]


def best_tokens(vocabulary: Vocabulary, logits: Array) -> Array:
    ids = value(vocabulary.token_map)
    return logits.argmax(-1) if ids is None else ids[logits.argmax(-1)]
