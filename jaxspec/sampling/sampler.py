"""The target's choice of token, and the same choice as a guide for drafts.

The token at a position is the argmax of the filtered logits plus the temperature times Gumbel noise
that is keyed by the seed and the position. So it depends on the text before it and on nothing else.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.sampling.filters import apply_filters
from jaxspec.sampling.parameters import Sampling
from jaxspec.specs import Arrays
from pallas_kernels.batch_invariant import no_fma, ordered_sum

TARGET_STREAM, DRAFT_STREAM, ACCEPT_STREAM = range(3)
"""Independent random streams. The shared rule uses only the first."""


def log_probability(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Under the target's own distribution. It is NaN if a logit is NaN or infinitely large."""
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = jnp.take_along_axis(shifted, tokens[..., None], axis=-1)[..., 0]
    return chosen - jnp.log(ordered_sum(jnp.exp(shifted)))


def position_keys(seeds: Array, first: Array, count: int, stream: int) -> Array:
    """A key for each sequence and each of `count` positions from `first` on."""

    def key(seed: Array, position: Array) -> Array:
        root = jax.random.key(seed, impl="threefry2x32")
        return jax.random.fold_in(root, position * 3 + stream)

    return jax.vmap(jax.vmap(key, (None, 0)))(seeds, first[:, None] + jnp.arange(count)[None])


def _columns(table: Array, logits: Array, ids: Array | None) -> Array:
    """From `[batch, vocab]` to the columns that the logits have."""
    if ids is None:
        return table[:, None, : logits.shape[-1]]
    return table[jnp.arange(len(table))[:, None], jnp.atleast_2d(ids)][:, None]


class Guide(NamedTuple):
    """How the next tokens will be chosen. Under greedy decoding its methods change nothing.

    `level` counts the draft tokens before the one in question, so it is 0 for the anchor's children.
    `ids`, of shape `[columns]` or `[batch, columns]`, gives the target's id for each column of logits
    over a smaller vocabulary.
    """

    sampling: Sampling | None = None
    history: Any = None
    produced: Any = None
    stop_mask: Any = None
    noise: Float[Array, "batch path vocab"] | None = None

    def adjust(
        self,
        logits: Float[Array, "batch rows columns"],
        level: Array | int,
        ids: Array | None = None,
        path: Int[Array, "batch rows steps"] | None = None,
    ) -> Array:
        """Apply the penalties and the minimum length.

        `path` lists each row's uncommitted tokens, with -1 for none. `level` may be `[batch, rows]`.
        """
        if (s := self.sampling) is None:
            return logits
        counts = _columns(self.history["counts"], logits, ids)
        if path is not None:
            token = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            counts = sum((token == path[..., i, None] for i in range(path.shape[-1])), counts)
        seen = (counts > 0) | _columns(self.history["in_prompt"], logits, ids)
        damped = jnp.where(logits > 0, logits / s.repetition_penalty, logits * s.repetition_penalty)
        cost = no_fma(counts * s.frequency_penalty) + jnp.where(counts > 0, s.presence_penalty, 0)
        logits = jnp.where(seen, damped, logits) - cost
        early = (self.produced[:, None] + level < s.min_new_tokens)[..., None]
        stops = jnp.broadcast_to(self.stop_mask, self.history["counts"].shape)
        return jnp.where(early & _columns(stops, logits, ids), -jnp.inf, logits)

    def filter(self, logits: Array) -> Array:
        """Apply top-k, top-p and min-p."""
        return logits if self.sampling is None else apply_filters(logits, self.sampling)

    def perturb(
        self,
        logits: Float[Array, "batch rows columns"],
        level: Array | int,
        ids: Array | None = None,
    ) -> Array:
        """Add the position's noise. The argmax is then a sample at the temperature."""
        return (
            logits if self.noise is None else logits + _columns(self.noise[:, level], logits, ids)
        )

    def choose(self, logits: Float[Array, "batch nodes vocab"], depth: Array) -> Array:
        """Each node's next token from its final logits. Of equals, the lowest id wins."""
        if self.noise is not None:
            logits = logits + self.noise[jnp.arange(len(depth))[:, None], depth]
        return logits.argmax(-1).astype(jnp.int32)


def gumbel(seeds: Array, first: Array, shape: tuple[int, int], stream: int) -> Array:
    """`[batch, positions, vocab]` noise."""
    draw = jax.vmap(
        jax.vmap(lambda key: jax.random.gumbel(key, shape[1:], jnp.float32, mode="low"))
    )
    return draw(position_keys(seeds, first, shape[0], stream))


def make_guide(
    sampling: Sampling | None,
    history: Arrays,
    stop_mask: Array,
    produced: Array,
    first: Array,
    positions: int,
    stream: int = TARGET_STREAM,
) -> Guide:
    """The guide to `positions` tokens from position `first`, after `produced` new ones."""
    if sampling is None:
        return Guide()
    noise = gumbel(history["seeds"], first, (positions, len(stop_mask)), stream)
    # The barrier keeps XLA from drawing the noise again for each of its readers.
    noise = lax.optimization_barrier(no_fma(noise * sampling.temperature))
    return Guide(sampling, history, produced, stop_mask, noise)


def remember(history: Arrays, tokens: Int[Array, "batch steps"], emitted: Array) -> Arrays:
    """Count the kept tokens as output. Greedy decoding has no history."""
    if not history:
        return history
    at = (jnp.arange(len(tokens))[:, None], tokens)
    return history | {"counts": history["counts"].at[at].add(emitted.astype(jnp.int32))}
