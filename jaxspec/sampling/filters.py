"""Top-k, top-p and min-p with traced values, no sort, and the same bits at any row count."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt

from jaxspec.runtime import devices
from jaxspec.sampling.parameters import Sampling
from pallas_kernels.batch_invariant import ordered_sum

_UNIT = 2**30
"""Probabilities are summed as integers of this scale, whose sum has no order to depend on."""


def _sortable(logits: Array) -> Array:
    """Unsigned integers in the order of the floats."""
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    return jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(1 << 31))


def _cutoff(
    keys: UInt[Array, "*rows vocab"],
    weights: Int[Array, "*rows vocab"],
    needed: Int[Array, "*rows"],
    enabled: Array,
) -> UInt[Array, "*rows 1"]:
    """The largest key from which upward the weights sum to `needed`, found a digit at a time."""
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

    nothing, steps = jnp.zeros(keys.shape[:-1], jnp.uint32), 32 // bits
    if on_cpu:
        found = lax.cond(enabled, lambda: lax.fori_loop(0, steps, refine, nothing), lambda: nothing)
        return found[..., None]
    # On a GPU, a branch costs more than the search, and a loop doubles the search's time.
    found = lax.fori_loop(0, steps, refine, nothing, unroll=steps)
    return jnp.where(enabled, found, 0)[..., None]


def likelihoods(logits: Array, sampling: Sampling) -> Array:
    """Each token's probability at the temperature, over the likeliest token's."""
    temperature = jnp.where(sampling.temperature > 0, sampling.temperature, 1)
    return jnp.exp((logits - logits.max(-1, keepdims=True)) / temperature)


def normalised(weights: Array) -> Array:
    return weights / ordered_sum(weights)[..., None]


def apply_filters(logits: Float[Array, "*rows vocab"], sampling: Sampling) -> Array:
    """The logits, with minus infinity for each token that a filter drops."""
    keys, relative = _sortable(logits), likelihoods(logits, sampling)
    wanted = jnp.full(keys.shape[:-1], sampling.top_k)
    keep = keys >= _cutoff(
        keys, jnp.ones(keys.shape, jnp.int32), wanted, jnp.asarray(sampling.top_k > 0)
    )
    mass = jnp.round(normalised(jnp.where(keep, relative, 0)) * _UNIT).astype(jnp.int32)
    wanted = jnp.ceil(mass.sum(-1).astype(jnp.float32) * sampling.top_p).astype(jnp.int32)
    keep &= keys >= _cutoff(keys, mass, jnp.maximum(wanted, 1), jnp.asarray(sampling.top_p < 1))
    return jnp.where(keep & (relative >= sampling.min_p), logits, -jnp.inf)
