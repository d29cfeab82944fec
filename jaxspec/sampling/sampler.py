"""Samples tokens with the Gumbel-max trick, in a way that a draft can reproduce.

The token at a position is `argmax(filtered logits + temperature * Gumbel noise)`, and the noise is
keyed by the seed and the position. For a given seed and settings, the token therefore depends only
on the text before it, whatever the draft, the tree or the batch. A draft that adds the same noise
to its own logits matches the target's sample more often.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.sampling import automata
from jaxspec.sampling.filters import apply_filters, scaled, shifted
from jaxspec.sampling.parameters import Sampling, per_row
from jaxspec.specs import Arrays
from pallas_kernels.batch_invariant import no_fma, ordered_sum
from pallas_kernels.topk.reference import two_level_topk

TARGET_STREAM, DRAFT_STREAM, ACCEPT_STREAM = range(3)
"""Independent random streams. The shared rule uses only the first, and rejection all three."""


def log_probability(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Return each token's log-probability under the softmax of `logits`, batch-invariantly.

    The result is NaN if any logit in the row is NaN or positive infinity.
    """
    return log_probabilities(logits, tokens[..., None])[..., 0]


def log_probabilities(logits: Array, columns: Array) -> Array:
    """Do what `log_probability` does, for several columns of each row."""
    return _log_softmax_at(shifted(logits), columns)


def _log_softmax_at(logits: Array, columns: Array) -> Array:
    """Return some columns of the log-softmax of logits whose highest is 0."""
    total = jnp.log(ordered_sum(jnp.exp(logits)))
    return jnp.take_along_axis(logits, columns, axis=-1) - total[..., None]


def likeliest(logits: Float[Array, "*rows vocab"], count: int) -> tuple[Array, Array]:
    """Return each row's `count` likeliest tokens, and what `log_probability` gives for them."""
    tokens = two_level_topk(logits, count)[1]
    return tokens, log_probabilities(logits, tokens)


def sampling_log_probability(filtered: Array, tokens: Array, sampling: Sampling) -> Array:
    """Return each token's log-probability after the temperature and the filters. Greedy gives 0."""
    logprobs = _log_softmax_at(scaled(filtered, sampling), tokens[..., None])[..., 0]
    return jnp.where(per_row(sampling.temperature, logprobs) > 0, logprobs, 0)


def unless_greedy(history: Arrays, compute: Callable[[], Any], greedy: Callable[[], Any]) -> Any:
    """Return `compute()`, or the equal but cheaper `greedy()` if no sequence needs the sampler."""
    if "sampled" not in history:
        return compute()
    return lax.cond(history["sampled"].any(), compute, greedy)


def position_keys(seeds: Array, first: Array, count: int, stream: int) -> Array:
    """Derive a PRNG key for each sequence and each of `count` positions, starting at `first`."""

    def key(seed: Array, position: Array) -> Array:
        root = jax.random.key(seed, impl="threefry2x32")
        return jax.random.fold_in(root, position * 3 + stream)

    return jax.vmap(jax.vmap(key, (None, 0)))(seeds, first[:, None] + jnp.arange(count)[None])


def _columns(table: Array, logits: Array, ids: Array | None) -> Array:
    """Select from a `[batch, vocab]` table the columns that `logits` has, and add a row axis."""
    if ids is None:
        return table[:, None, : logits.shape[-1]]
    return table[jnp.arange(len(table))[:, None], jnp.atleast_2d(ids)][:, None]


class Guide(NamedTuple):
    """The target's sampling procedure for the next few positions, which a draft can also apply.

    The steps are `adjust`, `filter`, and then `perturb` or `choose`. Under greedy decoding every
    field is None, `choose` is a plain argmax, and the other methods return their logits unchanged.

    In the methods, `level` is the number of draft tokens before the token being chosen, so it is 0
    for the anchor's children. `ids` is for logits over a reduced vocabulary: it gives the target's
    token id for each column, and has the shape `[columns]` or `[batch, columns]`.
    """

    sampling: Sampling | None = None
    history: Any = None
    """The arrays of `State.sampler`: the seeds, the bias, and the token counts for the penalties."""
    produced: Any = None
    """How many new tokens each sequence has so far."""
    stop_mask: Any = None
    noise: Float[Array, "batch path vocab"] | None = None
    """The Gumbel noise for each level, already multiplied by the temperature."""

    def adjust(
        self,
        logits: Float[Array, "batch rows columns"],
        level: Array | int,
        ids: Array | None = None,
        path: Int[Array, "batch rows steps"] | None = None,
    ) -> Array:
        """Apply the bias and the penalties, and mask the stop tokens until `min_new_tokens` is reached.

        `path` lists the uncommitted draft tokens that lead to each row, padded with -1, so that the
        penalties count them too. `level` may be a `[batch, rows]` array.
        """
        if (s := self.sampling) is None:
            return logits
        logits = logits + _columns(self.history["bias"], logits, ids)
        counts = _columns(self.history["counts"], logits, ids)
        if path is not None:
            token = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            counts = sum((token == path[..., i, None] for i in range(path.shape[-1])), counts)
        seen = (counts > 0) | _columns(self.history["in_prompt"], logits, ids)
        damped = jnp.where(logits > 0, logits / s.repetition_penalty, logits * s.repetition_penalty)
        cost = no_fma(counts * s.frequency_penalty) + jnp.where(counts > 0, s.presence_penalty, 0)
        logits = jnp.where(seen, damped, logits) - cost
        too_early = (self.produced[:, None] + level)[..., None] < s.min_new_tokens
        stops = jnp.broadcast_to(self.stop_mask, self.history["counts"].shape)
        return jnp.where(too_early & _columns(stops, logits, ids), -jnp.inf, logits)

    def filter(self, logits: Array) -> Array:
        """Apply top-k, top-p and min-p."""
        return logits if self.sampling is None else apply_filters(logits, self.sampling)

    def perturb(
        self,
        logits: Float[Array, "batch rows columns"],
        level: Array | int,
        ids: Array | None = None,
    ) -> Array:
        """Add the level's Gumbel noise, so that the argmax is a sample at the temperature."""
        if self.noise is None:
            return logits
        return logits + _columns(self.noise[:, level], logits, ids)

    def choose(self, logits: Float[Array, "batch nodes vocab"], depth: Array) -> Array:
        """Pick each node's next token from its filtered logits. A tie goes to the lowest id."""
        if self.noise is not None:
            logits = logits + self.noise[jnp.arange(len(depth))[:, None], depth]
        return logits.argmax(-1).astype(jnp.int32)


def gumbel(seeds: Array, first: Array, shape: tuple[int, int], stream: int) -> Array:
    """Draw `[batch, positions, vocab]` Gumbel noise, where `shape` is `(positions, vocab)`."""

    def draw(key: Array) -> Array:
        return jax.random.gumbel(key, shape[1:], jnp.float32, mode="low")

    return jax.vmap(jax.vmap(draw))(position_keys(seeds, first, shape[0], stream))


def make_guide(
    sampling: Sampling | None,
    history: Arrays,
    stop_mask: Array,
    produced: Array,
    first: Array,
    positions: int,
    stream: int = TARGET_STREAM,
) -> Guide:
    """Build the `Guide` for the next `positions` tokens, the first of which is at `first`.

    `produced` is the number of new tokens that each sequence already has.
    """
    if sampling is None:
        return Guide()
    shape = (positions, stop_mask.shape[-1])

    def draw() -> Array:
        return no_fma(gumbel(history["seeds"], first, shape, stream) * sampling.temperature)

    noise = unless_greedy(history, draw, lambda: jnp.zeros((len(first), *shape), jnp.float32))
    # The barrier keeps XLA from drawing the noise again in each operation that reads it.
    noise = lax.optimization_barrier(noise)
    return Guide(sampling, history, produced, stop_mask, noise)


def update_history(history: Arrays, tokens: Int[Array, "batch steps"], emitted: Array) -> Arrays:
    """Pass the `emitted` tokens to the penalties' counts and the constraints. Greedy decoding has neither."""
    if not history:
        return history
    states = automata.states_after(history, jnp.where(emitted, tokens, -1)[:, None])
    if states is not None:
        history = history | {"automaton_state": states[:, 0]}
    at = (jnp.arange(len(tokens))[:, None], tokens)
    return history | {"counts": history["counts"].at[at].add(emitted.astype(jnp.int32))}
