"""The operations for training: float32 weights and sums, and products in a narrower dtype."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.backend import XLA, Kernels
from pallas_kernels.packed import Matrix, packed_product


def _einsum(spec: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    if jax.default_backend() == "cpu":  # it lacks some bfloat16 products, and is slow at others
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32, precision=precision)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(spec: str, a: Array, b: Array) -> Array:
    return _einsum(spec, a, b)


def _backward(spec: str, operands: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    """JAX's own rule would multiply by the float32 cotangent, at half the speed or less."""
    (a, b), (left, right, out) = operands, spec.replace("->", ",").split(",")
    change = change.astype(a.dtype)
    return (
        _einsum(f"{out},{right}->{left}", change, b).astype(a.dtype),
        _einsum(f"{left},{out}->{right}", a, change).astype(b.dtype),
    )


_product.defvjp(lambda spec, a, b: (_einsum(spec, a, b), (a, b)), _backward)


def product(spec: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """A float32 `einsum` whose operands are rounded to `dtype`, in the backward pass too."""
    return _product(spec, a.astype(dtype), b.astype(dtype))


@functools.cache
def mixed_precision(dtype: str) -> Kernels:
    """Differentiable operations with activations in `dtype`, whatever dtype the weights have."""

    def matmul(x: Array, weight: Matrix, *, split: bool = True) -> Array:
        return packed_product(functools.partial(product, "mk,nk->mn", dtype=dtype), x, weight)[None]

    def gated_matmul(x: Array, gate: Matrix, up: Matrix) -> Array:
        return (jax.nn.silu(matmul(x, gate)[0]) * matmul(x, up)[0]).astype(dtype)

    def add_norm(
        residual: Array, parts: Array | None, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        residual, normed = XLA.add_norm(residual, parts, weight.astype(jnp.float32), eps)
        return residual, normed.astype(dtype)

    return dataclasses.replace(
        XLA, name="training", matmul=matmul, gated_matmul=gated_matmul, add_norm=add_norm
    )
