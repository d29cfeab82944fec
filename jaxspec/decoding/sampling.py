"""The target's choice of token, and its log-probability."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels.ordered import ordered_sum


def choose(logits: Float[Array, "*rows vocab"]) -> Int[Array, "*rows"]:
    """The most likely token. Of equals, the lowest id wins."""
    return logits.argmax(-1).astype(jnp.int32)


def log_probability(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Under the target's own distribution. It is NaN if a logit is NaN or infinitely large."""
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = jnp.take_along_axis(shifted, tokens[..., None], axis=-1)[..., 0]
    return chosen - jnp.log(ordered_sum(jnp.exp(shifted)))
