"""The likeliest columns of each row of logits: the XLA twin."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import ordered_sum, pad_axis

_RUN = 128


def two_level_topk(scores: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`, which on a wide row looks only into the `k` runs with the highest peaks."""
    if scores.shape[-1] <= 4 * k * _RUN:
        return lax.top_k(scores, k)
    runs = pad_axis(scores, -1, _RUN, -jnp.inf).reshape(*scores.shape[:-1], -1, _RUN)
    _, chosen = lax.top_k(runs.max(-1), k)
    shortlist = jnp.take_along_axis(runs, chosen[..., None], axis=-2)
    values, places = lax.top_k(shortlist.reshape(*scores.shape[:-1], -1), k)
    columns = jnp.take_along_axis(chosen, places // _RUN, axis=-1) * _RUN + places % _RUN
    return values, jnp.minimum(columns, scores.shape[-1] - 1)  # padding is only met at -inf


def topk_logprobs(
    logits: Float[Array, "rows columns"],
    shared: Float[Array, "groups columns"] | None = None,
    *,
    k: int,
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """The `k` highest log-probabilities of each row, in falling order, and their columns.

    `shared` is added first: each of its rows to an equal run of neighbouring rows. Where a result
    is not finite, its column is any within the row.
    """
    if shared is not None:
        logits = logits + jnp.repeat(shared, len(logits) // len(shared), axis=0)
    values, columns = two_level_topk(logits, k)
    peak = values[:, :1]
    return values - peak - jnp.log(ordered_sum(jnp.exp(logits - peak)))[:, None], columns
