"""The gated activations of an MLP, and the soft cap on logits. All are batch-invariant, in float32."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch_invariant import narrow_exp, no_fma

Activation = Callable[[Array, Array], Array]
"""Combines the gate projection with the up projection."""


def sigmoid(x: Array) -> Array:
    return 1 / (1 + narrow_exp(-x))


def geglu(gate: Array, up: Array) -> Array:
    """Gate with the tanh approximation of GELU, written as a sigmoid."""
    cubic = gate + no_fma(0.044715 * gate * gate * gate)
    return gate * sigmoid(math.sqrt(8 / math.pi) * cubic) * up


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's SwiGLU, which clamps both projections, steepens the gate and adds 1 to the other."""

    alpha: float
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * sigmoid(self.alpha * gate) * (up + 1)


def soft_cap(logits: Array, cap: float) -> Array:
    """Return `cap * tanh(logits / cap)`."""
    return no_fma(2 * cap * (sigmoid(logits * (2 / cap)) - 0.5))
