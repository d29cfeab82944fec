"""How a module asks for its weights, and products with them."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jaxspec.parallel.mesh import MODEL, axis_size, to_host
from jaxspec.parallel.weights import (
    Parallelism,
    WeightSharding,
    in_checkpoint_order,
    is_variable,
    place,
    sharding_of,
)
from pallas_kernels.quantised import Fp4, Fp8, Fp8Blocks, Matrix, QuantisedMatrix

Shape = tuple[int, ...]
Model = TypeVar("Model")

_SUFFIXES: dict[type, list[str]] = {
    Fp4: ["", "_scale", "_scale_2"],
    Fp8: ["", "_scale"],
    Fp8Blocks: ["", "_scale_inv"],
}


class Weights(Protocol):
    """A supply of tensors under their checkpoint names: read, random or abstract."""

    @property
    def dtype(self) -> str: ...

    @property
    def mesh(self) -> Mesh | None:
        """Where the weights go. With one, the tensors that are taken may not have been read yet."""
        ...

    def has(self, name: str, usual: bool) -> bool:
        """Whether an optional tensor exists. With no file to ask, the answer is `usual`."""
        ...

    def take(self, *sources: tuple[str, Shape]) -> Array:
        """The named tensors, joined along their first axis."""
        ...

    def take_matrix(self, *sources: tuple[str, Shape]) -> Matrix:
        """Like `take`, for the weights of linear maps, which may be quantised."""
        ...

    def repeats(self, weight: Array, twin: Matrix) -> bool:
        """Whether a weight that was taken equals `twin`, which can then serve in its place."""
        ...

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        """The target's id for each of the `size` tokens of a reduced vocabulary."""
        ...


def fused_param(
    weights: Weights,
    *sources: tuple[str, Shape],
    parallel: Parallelism | None = None,
    sections: Shape | None = None,
    quantisable: bool = False,
) -> nnx.Param:
    """One parameter from several checkpoint tensors, joined along their first axis.

    It remembers the tensors' names, so that it can be saved again. A mesh shards each tensor on its
    own, or each of `sections` if they are given.
    """
    taken = weights.take_matrix(*sources) if quantisable else weights.take(*sources)
    mesh, name = weights.mesh, sources[0][0]
    if mesh is None or parallel is None or axis_size(mesh, MODEL) == 1:
        return nnx.Param(place(mesh, name, taken, None), sources=sources)
    sections = sections or tuple(shape[parallel == "row"] for _, shape in sources)
    sharding = WeightSharding(mesh, parallel, sections)
    return nnx.Param(place(mesh, name, taken, sharding), sources=sources, weight_sharding=sharding)


matrix = functools.partial(fused_param, quantisable=True)
"""A parameter that only matmuls read, so that it can stay quantised."""


def param(
    weights: Weights, name: str, *shape: int, parallel: Parallelism | None = None
) -> nnx.Param:
    return fused_param(weights, (name, shape), parallel=parallel)


def table_unless(weights: Weights, name: str, twin: Matrix) -> nnx.Param | None:
    """An optional embedding or head, or None if it is absent or equals `twin`."""
    if not weights.has(name, usual=False):
        return None
    table = param(weights, name, *twin.shape, parallel="vocab")
    return None if weights.repeats(table.get_value(), twin) else table


def named_tensors(model: object) -> Iterator[tuple[str, Array]]:
    """A model's parameters under their checkpoint names, with the joined ones taken apart."""
    for node in jax.tree.leaves(model, is_leaf=is_variable):
        if not isinstance(node, nnx.Param):
            continue
        if isinstance(whole := in_checkpoint_order(node), QuantisedMatrix):
            for (name, _), segment in zip(node.sources, whole.segments, strict=True):
                names = [name + suffix for suffix in _SUFFIXES.get(type(segment), [""])]
                yield from zip(names, jax.tree.leaves(segment), strict=True)
        else:
            start = 0
            for name, (rows, *_) in node.sources:
                yield name, whole if len(node.sources) == 1 else whole[start : start + rows]
                start += rows


def fingerprint(model: object) -> str:
    """A digest of the shapes, and of each tensor's last row. It tells fine-tuned models apart."""
    digest = hashlib.sha256()
    rows = {name: (x.shape, x[-1:] if x.ndim else x) for name, x in named_tensors(model)}
    for name, (shape, row) in sorted(rows.items()):
        digest.update(f"{name}{shape}".encode() + np.asarray(to_host(row)).astype("<f4").tobytes())
    return digest.hexdigest()


def with_tensors(model: Model, tensors: Mapping[str, Array]) -> Model:
    """A copy of the model that holds these tensors. The others stay. None may be quantised."""

    def replaced(node: Any) -> Any:
        if not isinstance(node, nnx.Param) or not any(name in tensors for name, _ in node.sources):
            return node
        whole = jnp.concatenate([tensors.get(name, old) for name, old in named_tensors(node)])
        if sharding := sharding_of(node):
            whole = place(sharding.mesh, node.sources[0][0], to_host(whole), sharding)
        return jax.tree.map(lambda _: whole, node)

    return jax.tree.map(replaced, model, is_leaf=is_variable)


def is_quantised(model: object) -> bool:
    """Whether any of a model's weights is quantised."""
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, QuantisedMatrix))
    return any(isinstance(leaf, QuantisedMatrix) for leaf in leaves)


def value(weight: nnx.Variable | None) -> Array | None:
    return None if weight is None else weight.get_value()
