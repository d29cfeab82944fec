"""The reference for the fused residual add and RMSNorm."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels.batch_invariant import no_fma, ordered_sum, round_to, sum_partials
from pallas_kernels.device import on_cpu


def norm_scale(weight: Array, zero_centred: bool) -> Array:
    """Return the scale that an RMSNorm applies. Zero-centred RMSNorm stores `scale - 1`.

    The 1 is added in float32, since bfloat16 would lose most of a small weight.
    """
    return weight.astype(jnp.float32) + 1 if zero_centred else weight


def rms_norm(x: Array, weight: Array, eps: float, ordered: bool = False) -> Array:
    """Normalise the last axis of a float32 array and scale it by `weight`.

    Off the CPU, this is batch-invariant only if `ordered` is set. Drafts and training do without.
    """
    if on_cpu():
        mean = ordered_sum(x * x) / x.shape[-1]
    else:
        mean = no_fma(ordered_sum(no_fma(x * x)) / x.shape[-1]) if ordered else (x * x).mean(-1)
    scale = lax.rsqrt(mean + eps)
    return x * scale[..., None] * lax.expand_dims(weight.astype(jnp.float32), range(x.ndim - 1))


def add_norm(
    residual: Float[Array, "rows hidden"] | None,
    partials: Float[Array, "k_splits rows hidden"] | None,
    weight: Float[Array, " hidden"],
    eps: float,
    zero_centred: bool = False,
    for_fp4: bool = False,
    *,
    ordered: bool = True,
) -> tuple[Float[Array, "rows hidden"], Float[Array, "rows hidden"]]:
    """Add a matmul's split-K partial sums to the float32 residual stream, and apply RMSNorm.

    Either may be None. Returns the new residual, and its normalised form in the weight's dtype.
    `for_fp4` is a hint that only NVFP4 matmuls read that form. It changes only a kernel's speed.
    `ordered` is as for `rms_norm`, and only this reference takes it.
    """
    del for_fp4
    if partials is not None:
        added = sum_partials(partials).astype(jnp.float32)
        residual = added if residual is None else residual + added
    assert residual is not None
    normed = rms_norm(residual, norm_scale(weight, zero_centred), eps, ordered)
    return residual, round_to(normed, weight.dtype)
