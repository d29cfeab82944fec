"""Mixed-precision operations for training: float32 weights and sums, narrower matmul operands."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import XLA, Kernels
from pallas_kernels.device import on_cpu
from pallas_kernels.matmul.reference import precision_for
from pallas_kernels.quantised import Matrix, dequantised_product


def einsum(spec: str, a: Array, b: Array, out: DTypeLike = jnp.float32) -> Array:
    """Compute an einsum that accumulates in float32 and rounds its result once, to dtype `out`."""
    precision = precision_for(a)
    if on_cpu():  # a CPU lacks some bfloat16 matmuls, and is slow at others
        wide = (x.astype(jnp.float32) for x in (a, b))
        return jnp.einsum(spec, *wide, precision=precision).astype(out)
    return jnp.einsum(spec, a, b, preferred_element_type=out, precision=precision)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(spec: str, a: Array, b: Array) -> Array:
    return einsum(spec, a, b)


def _backward(spec: str, operands: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Compute the gradients of `_product`, with the cotangent rounded to the operands' dtype.

    JAX's own rule would multiply by the float32 cotangent, at half the speed or less.
    """
    (a, b), (left, right, out) = operands, spec.replace("->", ",").split(",")
    grad = grad.astype(a.dtype)
    return (
        einsum(f"{out},{right}->{left}", grad, b, a.dtype),
        einsum(f"{left},{out}->{right}", a, grad, b.dtype),
    )


_product.defvjp(lambda spec, a, b: (einsum(spec, a, b), (a, b)), _backward)


def product(spec: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """Compute a float32 einsum whose operands are rounded to `dtype`, in the backward pass too."""
    return _product(spec, a.astype(dtype), b.astype(dtype))


@functools.cache
def mixed_precision(dtype: str) -> Kernels:
    """Return a differentiable backend with activations in `dtype`, whatever the weights' dtype."""

    def matmul(x: Array, weight: Matrix, *, split_k: bool = True, skip: int = 0) -> Array:
        out = dequantised_product(functools.partial(product, "mk,nk->mn", dtype=dtype), x, weight)
        return out[None, :, skip:]

    def gated_matmul(x: Array, gate: Matrix, up: Matrix) -> Array:
        return (jax.nn.silu(matmul(x, gate)[0]) * matmul(x, up)[0]).astype(dtype)

    def add_norm(
        residual: Array, partials: Array | None, weight: Array, *options: Any
    ) -> tuple[Array, Array]:
        residual, normed = XLA.add_norm(
            residual, partials, weight.astype(jnp.float32), *options, ordered=False
        )
        return residual, normed.astype(dtype)

    return dataclasses.replace(
        XLA, name="training", matmul=matmul, gated_matmul=gated_matmul, add_norm=add_norm
    )
