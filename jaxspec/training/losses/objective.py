"""What the trainer asks of a kind of draft, and what the kinds share."""

from typing import Any, NamedTuple, Protocol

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


class Objective(Protocol):
    """A draft's training pass. It holds no weights."""

    @property
    def rows(self) -> int:
        """The rows of logits that one conversation needs."""
        ...

    def draw(self, key: Array, answer: Bool[Array, "batch time"]) -> Any:
        """Each conversation's share of a step, weighted so that the losses of its parts add up."""
        ...

    def losses(self, draft: Any, target: Target, batch: Batch, drawn: Any) -> dict[str, Array]:
        """The `"loss"` to minimise, and its terms."""
        ...

    def guesses(self, draft: Any, target: Target, batch: Batch) -> Int[Array, "batch time depth"]:
        """The greedy chain from each position as the anchor, for as long as it is right."""
        ...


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
