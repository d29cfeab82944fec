"""The reference for the top-k log-probabilities of each row of logits."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import ordered_sum, pad_axis

_CHUNK = 128


def two_level_topk(scores: Array, k: int) -> tuple[Array, Array]:
    """Return the top-k values of the last axis and their indices, like `lax.top_k`.

    A wide row is cut into chunks of 128, and only the `k` chunks with the highest maxima are
    searched.
    """
    if scores.shape[-1] <= 4 * k * _CHUNK:
        return lax.top_k(scores, k)
    chunks = pad_axis(scores, -1, _CHUNK, -jnp.inf).reshape(*scores.shape[:-1], -1, _CHUNK)
    _, chosen = lax.top_k(chunks.max(-1), k)
    shortlist = jnp.take_along_axis(chunks, chosen[..., None], axis=-2)
    values, places = lax.top_k(shortlist.reshape(*scores.shape[:-1], -1), k)
    columns = jnp.take_along_axis(chosen, places // _CHUNK, axis=-1) * _CHUNK + places % _CHUNK
    return values, jnp.minimum(columns, scores.shape[-1] - 1)  # padding can win a tie at -inf


def topk_logprobs(
    logits: Float[Array, "rows columns"],
    shared: Float[Array, "groups columns"] | None = None,
    *,
    k: int,
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Return each row's top-k log-probabilities, in descending order, and their columns.

    `shared` is added to the logits first. The rows form equal groups of consecutive rows, and each
    group gets one row of `shared`. Where a log-probability is not finite, its column is arbitrary
    but in range.
    """
    if shared is not None:
        logits = logits + jnp.repeat(shared, len(logits) // len(shared), axis=0)
    values, columns = two_level_topk(logits, k)
    row_max = values[:, :1]
    return values - row_max - jnp.log(ordered_sum(jnp.exp(logits - row_max)))[:, None], columns
