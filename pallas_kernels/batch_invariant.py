"""Batch-invariant sums and roundings: a row's bits do not depend on the rows around it."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.device import on_cpu

_FAN_IN = 8
_LANES = 16


def ordered_sum(x: Array) -> Array:
    """Sum over the last axis with explicit additions, a few slices at a time.

    XLA picks the order of a reduction from the whole shape, so `x.sum(-1)` can give a row different
    bits in a larger batch. Here the order follows from the row's width alone.
    """
    while (width := x.shape[-1]) > 1:
        slices = width if width <= 2 * _FAN_IN else _FAN_IN
        x = functools.reduce(jnp.add, jnp.split(pad_axis(x, -1, slices), slices, axis=-1))
    return x[..., 0]


def sum_partials(partials: Array) -> Array:
    """Add up the partial sums `[k_splits, ...]` of a split-K matmul, first to last."""
    total = partials[0]
    for index in range(1, partials.shape[0]):
        total = total + partials[index]
    return total


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """Cast to `dtype` with a rounding that XLA may not skip.

    XLA drops a cast that is followed by a cast back up, and whether it meets such a pair can
    depend on the shapes.
    """
    if x.dtype == jnp.dtype(dtype):
        return x
    info = jnp.finfo(dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant).astype(dtype)


def no_fma(x: Array) -> Array:
    """Round away the last bit of a float32 product, so that no later addition fuses with it.

    A fused multiply-add rounds once where the two operations round twice, and which one XLA emits
    depends on where it happens to end a fusion.
    """
    return lax.reduce_precision(x, 8, 22)


def narrow_exp(x: Array) -> Array:
    """Compute a batch-invariant `exp` of an array with a short last axis, such as one of heads.

    On a CPU, XLA has its own routine for vectors whose length is a power of two, and calls the C
    library's for others. The two round differently, and the fusion decides which is used. So on a
    CPU the axis is padded to a multiple of 16, between barriers that prevent fusion.
    """
    if not on_cpu() or x.shape[-1] % _LANES == 0:
        return jnp.exp(x)
    padded = lax.optimization_barrier(pad_axis(x, -1, _LANES))
    return lax.optimization_barrier(jnp.exp(padded))[..., : x.shape[-1]]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(x: Array, axis: int, multiple: int, value: float = 0) -> Array:
    """Extend one axis with `value` up to the next multiple."""
    extra = -x.shape[axis] % multiple
    if not extra:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, extra)
    return jnp.pad(x, widths, constant_values=value)
