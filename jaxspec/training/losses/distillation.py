"""A block draft's losses over the vocabulary, whose logits are most of a step's memory traffic.

The logits are stored once, in the weights' dtype, and the gradient is written out by hand, so that
no other array of their size is kept.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.training.losses.common import at
from pallas_kernels.mixed_precision import einsum


class Factors(NamedTuple):
    """The logits are `rows @ head.T + codes @ table.T`. The head is frozen."""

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
    labels: Int[Array, "batch proposals"]
    """Columns of the logits, or -1 for a token that has none."""
    teacher: Float[Array, "batch time vocab"] | None
    """The target's probabilities. Without them, the distance is zero."""
    positions: Int[Array, "batch proposals"]
    """Each proposal's row of `teacher`."""


def _excess(logits: Array, log_mass: Array, truth: Truth) -> tuple[Array, Array]:
    """The draft's probabilities, and by how much they exceed the target's."""
    q = jnp.exp(logits.astype(jnp.float32) - log_mass[..., None])
    if truth.teacher is None:
        return q, jnp.zeros_like(q)
    return q, q - at(truth.teacher, truth.positions).astype(jnp.float32)


def _forward(factors: Factors, truth: Truth) -> tuple[tuple[Array, Array], Any]:
    logits = factors.logits(factors.rows.dtype)
    log_mass = jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)
    chosen = jnp.take_along_axis(logits, jnp.maximum(truth.labels, 0)[..., None], axis=-1)[..., 0]
    cross_entropy = jnp.where(truth.labels >= 0, log_mass - chosen.astype(jnp.float32), 0)
    q, excess = _excess(logits, log_mass, truth)
    balance = (jnp.sign(excess) * q).sum(-1)
    return (cross_entropy, jnp.abs(excess).sum(-1)), (factors, truth, logits, log_mass, balance)


def _backward(residuals: Any, changes: tuple[Array, Array]) -> tuple[Factors, None]:
    # The barrier makes XLA compute the probabilities again, which is cheaper than storing them.
    factors, truth, logits, log_mass, balance = lax.optimization_barrier(residuals)
    by_entropy, by_distance = (changes[0] * (truth.labels >= 0))[..., None], changes[1][..., None]
    q, excess = _excess(logits, log_mass, truth)
    is_label = lax.broadcasted_iota(jnp.int32, q.shape, 2) == truth.labels[..., None]
    change = by_entropy * (q - is_label) + by_distance * q * (jnp.sign(excess) - balance[..., None])
    change, dtype = change.astype(logits.dtype), logits.dtype
    inputs = einsum("bpv,vh->bph", change, factors.joined_weights, dtype)
    rows, codes = jnp.split(inputs, [factors.rows.shape[-1]], axis=-1)
    table = einsum("bpv,bpr->vr", change, factors.codes, dtype)
    return Factors(rows, jnp.zeros_like(factors.head), codes, table), None


@jax.custom_vjp
def divergences(factors: Factors, truth: Truth) -> tuple[Array, Array]:
    """Each proposal's cross-entropy with its label, and its L1 distance to the teacher."""
    return _forward(factors, truth)[0]


divergences.defvjp(_forward, _backward)
