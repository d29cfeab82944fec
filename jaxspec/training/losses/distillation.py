"""A block draft's cross-entropy and L1 distance over the vocabulary, with a custom gradient.

The logits account for most of a step's memory traffic. They are stored once, in the weights' dtype,
and the backward pass is written by hand so that no other array of their size is kept.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.training.losses.common import at
from pallas_kernels.mixed_precision import einsum


class Factors(NamedTuple):
    """The factors of the logits, which are `rows @ head.T + codes @ table.T`.

    `rows` are the draft's hidden states, and `head` is the frozen LM head. `codes` and `table` form
    the low-rank bias of DSpark's Markov head, and have rank 0 in a draft without one.
    """

    rows: Float[Array, "batch proposals hidden"]
    head: Float[Array, "vocab hidden"]
    codes: Float[Array, "batch proposals rank"]
    table: Float[Array, "vocab rank"]

    @property
    def joined_weights(self) -> Array:
        return jnp.concatenate([self.head, self.table], axis=-1)

    def logits(self, dtype: Any = jnp.float32) -> Float[Array, "batch proposals vocab"]:
        inputs = jnp.concatenate([self.rows, self.codes], axis=-1)
        return einsum("bph,vh->bpv", inputs, self.joined_weights, dtype)


class Truth(NamedTuple):
    """What the draft's logits are compared with: the true tokens and the target's distribution."""

    labels: Int[Array, "batch proposals"]
    """The true token's column in the logits, or -1 if it is outside the draft's vocabulary."""
    teacher: Float[Array, "batch time vocab"] | None
    """The target's probabilities. Without them, the distance is zero."""
    positions: Int[Array, "batch proposals"]
    """Each proposal's row of `teacher`."""


def _excess(logits: Array, lse: Array, truth: Truth) -> tuple[Array, Array]:
    """The draft's probabilities, and those minus the target's. `lse` is the log-sum-exp."""
    q = jnp.exp(logits.astype(jnp.float32) - lse[..., None])
    if truth.teacher is None:
        return q, jnp.zeros_like(q)
    return q, q - at(truth.teacher, truth.positions).astype(jnp.float32)


def _forward(factors: Factors, truth: Truth) -> tuple[tuple[Array, Array], Any]:
    """Compute both losses, and the residuals that `_backward` needs."""
    logits = factors.logits(factors.rows.dtype)
    lse = jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)
    chosen = jnp.take_along_axis(logits, jnp.maximum(truth.labels, 0)[..., None], axis=-1)[..., 0]
    cross_entropy = jnp.where(truth.labels >= 0, lse - chosen.astype(jnp.float32), 0)
    q, excess = _excess(logits, lse, truth)
    mean_sign = (jnp.sign(excess) * q).sum(-1)
    return (cross_entropy, jnp.abs(excess).sum(-1)), (factors, truth, logits, lse, mean_sign)


def _backward(residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Factors, None]:
    """Compute the gradients of the factors. The LM head is frozen, so its gradient is zero."""
    # The barrier makes XLA compute the probabilities again, which is cheaper than storing them.
    factors, truth, logits, lse, mean_sign = lax.optimization_barrier(residuals)
    d_entropy = (cotangents[0] * (truth.labels >= 0))[..., None]
    d_distance = cotangents[1][..., None]
    q, excess = _excess(logits, lse, truth)
    is_label = lax.broadcasted_iota(jnp.int32, q.shape, 2) == truth.labels[..., None]
    grad = d_entropy * (q - is_label) + d_distance * q * (jnp.sign(excess) - mean_sign[..., None])
    grad, dtype = grad.astype(logits.dtype), logits.dtype
    inputs = einsum("bpv,vh->bph", grad, factors.joined_weights, dtype)
    rows, codes = jnp.split(inputs, [factors.rows.shape[-1]], axis=-1)
    table = einsum("bpv,bpr->vr", grad, factors.codes, dtype)
    return Factors(rows, jnp.zeros_like(factors.head), codes, table), None


@jax.custom_vjp
def divergences(factors: Factors, truth: Truth) -> tuple[Array, Array]:
    """Each proposal's cross-entropy with its label, and its L1 distance to `truth.teacher`."""
    return _forward(factors, truth)[0]


divergences.defvjp(_forward, _backward)
