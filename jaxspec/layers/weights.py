"""How a module asks for its weights, and products with them."""

from typing import Protocol

import jax.numpy as jnp
from flax import nnx
from jax import Array

from pallas_kernels import Kernels
from pallas_kernels.ordered import sum_parts

Shape = tuple[int, ...]


class Weights(Protocol):
    """A supply of tensors under their checkpoint names: read, random or abstract."""

    @property
    def dtype(self) -> str: ...

    def has(self, name: str, usual: bool) -> bool:
        """Whether an optional tensor exists. With no file to ask, the answer is `usual`."""
        ...

    def take(self, *parts: tuple[str, Shape]) -> Array:
        """The named tensors, joined along their first axis."""
        ...

    def take_unless(self, name: str, shape: Shape, twin: Array) -> Array | None:
        """The tensor, or None if it equals `twin`, which can then serve in its place."""
        ...

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        """The target's id for each of the `size` tokens of a reduced vocabulary."""
        ...


def param(weights: Weights, name: str, *shape: int) -> nnx.Param:
    return nnx.Param(weights.take((name, shape)))


def value(weight: nnx.Variable | None) -> Array | None:
    return None if weight is None else weight.get_value()


def linear(kernels: Kernels, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias` over the last axis, in float32."""
    out = sum_parts(kernels.matmul(x.reshape(-1, x.shape[-1]), weight))
    if bias is not None:
        out = out + bias.astype(jnp.float32)[None]
    return out.reshape(*x.shape[:-1], -1)
