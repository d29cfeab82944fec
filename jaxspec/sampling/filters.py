"""Batch-invariant top-k, top-p and min-p filters.

The settings are traced, so changing them does not recompile. Top-k and top-p find their cutoffs by
a radix search, without sorting the vocabulary.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt

from jaxspec.runtime import devices
from jaxspec.sampling.parameters import Sampling, per_row
from pallas_kernels.batch_invariant import ordered_sum

_SCALE = 2**30
"""Top-p sums probabilities in fixed point at this scale, since integer sums ignore their order."""


def _sortable(logits: Array) -> Array:
    """Map float32 logits to unsigned integers that compare in the same order."""
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    return jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(1 << 31))


def _cutoff(
    keys: UInt[Array, "*rows vocab"],
    weights: Int[Array, "*rows vocab"],
    needed: Int[Array, "*rows"],
    enabled: Array,
) -> UInt[Array, "*rows 1"]:
    """Find the largest cutoff for which the weights of the keys at or above it reach `needed`.

    The search fixes the cutoff's bits from the highest down, one digit for each pass over the keys.
    `enabled` is one flag, or one for each sequence. Where it is off, the result is 0, which keeps
    every token.
    """
    on_cpu = devices.on_cpu()
    bits = 1 if on_cpu else 2  # a CPU pays for each comparison, and a GPU for each pass
    digits = range(1, 2**bits)

    def refine(index: Array, found: Array) -> Array:
        shift = jnp.asarray(32 - bits * (index + 1), jnp.uint32)
        trials = (found | (jnp.uint32(digit) << shift) for digit in digits)
        sums = lax.reduce(
            [jnp.where(keys >= trial[..., None], weights, 0) for trial in trials],
            [jnp.int32(0) for _ in digits],
            lambda left, right: [a + b for a, b in zip(left, right, strict=True)],
            (keys.ndim - 1,),
        )
        return found | (sum((total >= needed).astype(jnp.uint32) for total in sums) << shift)

    zero, steps = jnp.zeros(keys.shape[:-1], jnp.uint32), 32 // bits

    def search() -> Array:  # on a GPU, a loop doubles the search's time
        return lax.fori_loop(0, steps, refine, zero, unroll=1 if on_cpu else steps)

    # Outside a CUDA graph, a branch costs a GPU more than the search. An engine's programs, which
    # have settings for each sequence, are in such a graph.
    found = lax.cond(enabled.any(), search, lambda: zero) if on_cpu or enabled.ndim else search()
    return jnp.where(per_row(enabled, found), found, 0)[..., None]


def shifted(logits: Array) -> Array:
    """Subtract each row's highest logit from the row.

    Without the barrier, XLA's GPU compiler makes this a Triton softmax if the vocabulary is small. It then
    takes many minutes over trying to fuse the batch-invariant sum that follows.
    """
    return logits - lax.optimization_barrier(logits.max(-1, keepdims=True))


def scaled(logits: Array, sampling: Sampling) -> Array:
    """Shift the logits so that the highest is 0, and divide them by the temperature unless it is 0."""
    temperature = per_row(sampling.temperature, logits)
    return shifted(logits) / jnp.where(temperature > 0, temperature, 1)


def relative_probabilities(logits: Array, sampling: Sampling) -> Array:
    """Return each token's probability at the temperature, relative to that of the top token."""
    return jnp.exp(scaled(logits, sampling))


def normalised(weights: Array) -> Array:
    return weights / ordered_sum(weights)[..., None]


def apply_filters(logits: Float[Array, "*rows vocab"], sampling: Sampling) -> Array:
    """Apply top-k, top-p and min-p in turn. A dropped token's logit becomes minus infinity."""
    keys, relative = _sortable(logits), relative_probabilities(logits, sampling)
    top_k, top_p = (per_row(x, keys[..., 0]) for x in (sampling.top_k, sampling.top_p))
    wanted = jnp.broadcast_to(top_k, keys.shape[:-1])
    ones = jnp.ones(keys.shape, jnp.int32)
    keep = keys >= _cutoff(keys, ones, wanted, jnp.asarray(sampling.top_k > 0))
    mass = jnp.round(normalised(jnp.where(keep, relative, 0)) * _SCALE).astype(jnp.int32)
    wanted = jnp.ceil(mass.sum(-1).astype(jnp.float32) * top_p).astype(jnp.int32)
    keep &= keys >= _cutoff(keys, mass, jnp.maximum(wanted, 1), jnp.asarray(sampling.top_p < 1))
    return jnp.where(keep & (relative >= per_row(sampling.min_p, logits)), logits, -jnp.inf)
