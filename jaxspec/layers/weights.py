"""How a module asks for its weights, and products with them."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pallas_kernels import Kernels
from pallas_kernels.ordered import sum_parts

Shape = tuple[int, ...]
Model = TypeVar("Model")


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


def joined(weights: Weights, *parts: tuple[str, Shape]) -> nnx.Param:
    """One parameter from several tensors. It keeps their names, so that it can be written again."""
    return nnx.Param(weights.take(*parts), parts=parts)


def param(weights: Weights, name: str, *shape: int) -> nnx.Param:
    return joined(weights, (name, shape))


def param_unless(weights: Weights, name: str, twin: Array) -> nnx.Param | None:
    """An optional tensor, or None if it is absent or equals `twin`."""
    if not weights.has(name, usual=False):
        return None
    array = weights.take_unless(name, twin.shape, twin)
    return None if array is None else nnx.Param(array, parts=((name, twin.shape),))


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def named_tensors(model: object) -> Iterator[tuple[str, Array]]:
    """A model's parameters under their checkpoint names, with the joined ones taken apart."""
    for node in jax.tree.leaves(model, is_leaf=_is_variable):
        if isinstance(node, nnx.Param):
            whole, start = node.get_value(), 0
            for name, (rows, *_) in node.parts:
                yield name, whole if len(node.parts) == 1 else whole[start : start + rows]
                start += rows


def with_tensors(model: Model, tensors: Mapping[str, Array]) -> Model:
    """A copy of the model that holds these tensors. Parameters that are not named stay."""

    def replaced(node: Any) -> Any:
        if not isinstance(node, nnx.Param) or node.parts[0][0] not in tensors:
            return node
        whole = jnp.concatenate([tensors[name] for name, _ in node.parts])
        return jax.tree.map(lambda _: whole, node)

    return jax.tree.map(replaced, model, is_leaf=_is_variable)


def value(weight: nnx.Variable | None) -> Array | None:
    return None if weight is None else weight.get_value()


def linear(kernels: Kernels, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias` over the last axis, in float32."""
    out = sum_parts(kernels.matmul(x.reshape(-1, x.shape[-1]), weight))
    if bias is not None:
        out = out + bias.astype(jnp.float32)[None]
    return out.reshape(*x.shape[:-1], -1)
