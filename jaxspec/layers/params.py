"""Creating a module's parameters from checkpoint tensors, and getting those tensors back.

A module's constructor asks a `Weights` object for each tensor by name and shape. So the same
constructor loads a checkpoint, validates one, or builds a random or abstract model.
"""

import functools
import hashlib
import operator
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
from jaxspec.runtime import xla_options
from pallas_kernels.lossless import unpack_all
from pallas_kernels.quantised import (
    Fp4,
    Fp8,
    Fp8Blocks,
    Matrix,
    Mxfp4,
    QuantisedMatrix,
    as_lossless,
    stacked_part,
)

Shape = tuple[int, ...]
Model = TypeVar("Model")

_SUFFIXES: dict[type, list[str]] = {
    Fp4: ["", "_scale", "_scale_2"],
    Mxfp4: ["", "_exponents"],
    Fp8: ["", "_scale"],
    Fp8Blocks: ["", "_scale_inv"],
}
"""For each quantised format, the suffixes that name its arrays: the codes, then the scales."""


class Weights(Protocol):
    """A source of tensors by checkpoint name: read from files, random or abstract."""

    @property
    def dtype(self) -> str: ...

    @property
    def mesh(self) -> Mesh | None:
        """The mesh on which to place the weights, or None for the default device.

        With a mesh, `take` may return a lazy tensor, so that a host reads only its own shards.
        """
        ...

    def has(self, name: str, default: bool) -> bool:
        """Whether an optional tensor exists. Random and abstract weights return `default`."""
        ...

    def take(self, *sources: tuple[str, Shape]) -> Array:
        """Return the named tensors, concatenated along their first axis."""
        ...

    def take_matrix(self, *sources: tuple[str, Shape]) -> Matrix:
        """Like `take`, but for the weights of linear layers, which may be quantised."""
        ...

    def take_stacked(self, *sources: tuple[str, Shape]) -> Matrix:
        """Like `take_matrix`, but for experts, which are alike and so share a single segment."""
        ...

    def is_tied(self, weight: Array, shared: Matrix) -> bool:
        """Whether `weight` is a duplicate of `shared`, so that only `shared` needs to be kept."""
        ...

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        """Return the target's token id for each of the `size` tokens of a reduced vocabulary."""
        ...


def fused_param(
    weights: Weights,
    *sources: tuple[str, Shape],
    parallel: Parallelism | None = None,
    sections: Shape | None = None,
    quantisable: bool = False,
) -> nnx.Param:
    """Create one parameter from checkpoint tensors, concatenated along their first axis.

    The parameter records the tensors' names and shapes, so that it can be saved again. Under tensor
    parallelism each tensor is sharded separately, so that a device gets, for example, its own heads
    of each of Q, K and V. If a checkpoint tensor is already fused, `sections` gives the sizes of
    the pieces to shard separately. Without `parallel` the parameter is replicated.
    """
    taken = weights.take_matrix(*sources) if quantisable else weights.take(*sources)
    return _placed(weights, taken, sources, parallel, sections)


def stacked_param(weights: Weights, *sources: tuple[str, Shape]) -> nnx.Param:
    """Create one parameter from the same tensor of every expert. A mesh shards it by whole experts."""
    taken = weights.take_stacked(*sources) if len(sources[0][1]) > 1 else weights.take(*sources)
    return _placed(weights, taken, sources, "expert", taken.shape[:1])


def _placed(
    weights: Weights,
    taken: Matrix,
    sources: tuple[tuple[str, Shape], ...],
    parallel: Parallelism | None,
    sections: Shape | None,
) -> nnx.Param:
    mesh, name = weights.mesh, sources[0][0]
    if mesh is None or parallel is None or axis_size(mesh, MODEL) == 1:
        return nnx.Param(place(mesh, name, taken, None), sources=sources)
    sections = sections or tuple(shape[parallel == "row"] for _, shape in sources)
    sharding = WeightSharding(mesh, parallel, sections)
    return nnx.Param(place(mesh, name, taken, sharding), sources=sources, weight_sharding=sharding)


matrix = functools.partial(fused_param, quantisable=True)
"""`fused_param` for a weight that only matmuls read, and which can therefore stay quantised."""


def param(
    weights: Weights, name: str, *shape: int, parallel: Parallelism | None = None
) -> nnx.Param:
    return fused_param(weights, (name, shape), parallel=parallel)


def has_matrix(weights: Weights, name: str) -> bool:
    """Whether an optional matrix exists, in any format. Random and abstract weights have none."""
    return weights.has(name, default=False) or weights.has(f"{name}_packed", default=False)


def own_head(weights: Weights, name: str, shared: Matrix) -> nnx.Param | None:
    """Load a draft's optional LM head. Return None if it is absent or duplicates `shared`."""
    if not has_matrix(weights, name):
        return None
    head = matrix(weights, (name, shared.shape), parallel="vocab")
    return None if not is_quantised(head) and weights.is_tied(head.get_value(), shared) else head


def untied_table(weights: Weights, name: str, shared: Matrix) -> nnx.Param | None:
    """Load an optional embedding or LM head. Return None if it is absent or duplicates `shared`."""
    if not weights.has(name, default=False):
        return None
    table = param(weights, name, *shared.shape, parallel="vocab")
    return None if weights.is_tied(table.get_value(), shared) else table


_unpack_all = xla_options.jit(unpack_all, static_argnums=())


def restored(weight: Matrix) -> Matrix:
    """Return a lossless matrix as a plain one in bfloat16, and any other matrix as it is."""
    if (lossless := as_lossless(weight)) is None:
        return weight
    is_abstract = isinstance(lossless.codes, jax.ShapeDtypeStruct)
    return jax.eval_shape(unpack_all, lossless) if is_abstract else _unpack_all(lossless)


def _segments(whole: QuantisedMatrix, count: int) -> Iterator[Any]:
    """Yield a segment for each of the `count` tensors of a matrix, even if they are stacked in one."""
    if len(whole.segments) == count:
        yield from whole.segments
        return
    for index in range(count):
        part: Any = stacked_part(whole, count, operator.itemgetter(index))
        yield from part.segments


def named_tensors(model: object) -> Iterator[tuple[str, Array]]:
    """Yield a model's weights under their checkpoint names, with fused parameters split again."""
    for node in jax.tree.leaves(model, is_leaf=is_variable):
        if not isinstance(node, nnx.Param):
            continue
        if isinstance(whole := restored(in_checkpoint_order(node)), QuantisedMatrix):
            for (name, _), segment in zip(
                node.sources, _segments(whole, len(node.sources)), strict=True
            ):
                names = [name + suffix for suffix in _SUFFIXES.get(type(segment), [""])]
                yield from zip(names, jax.tree.leaves(segment), strict=True)
        else:
            start = 0
            for name, (rows, *_) in node.sources:
                yield name, whole if len(node.sources) == 1 else whole[start : start + rows]
                start += rows


def fingerprint(model: object) -> str:
    """Hash each tensor's name, shape and last row, which is enough to tell fine-tunes apart."""
    digest = hashlib.sha256()
    rows = {name: (x.shape, x[-1:] if x.ndim else x) for name, x in named_tensors(model)}
    for name, (shape, row) in sorted(rows.items()):
        digest.update(f"{name}{shape}".encode() + np.asarray(to_host(row)).astype("<f4").tobytes())
    return digest.hexdigest()


def with_tensors(model: Model, tensors: Mapping[str, Array]) -> Model:
    """Return a copy of the model in which the named tensors are replaced and the others are kept.

    A quantised parameter cannot be replaced.
    """

    def replaced(node: Any) -> Any:
        if not isinstance(node, nnx.Param) or not any(name in tensors for name, _ in node.sources):
            return node
        whole = jnp.concatenate([tensors.get(name, old) for name, old in named_tensors(node)])
        if sharding := sharding_of(node):
            whole = place(sharding.mesh, node.sources[0][0], to_host(whole), sharding)
        return jax.tree.map(lambda _: whole, node)

    return jax.tree.map(replaced, model, is_leaf=is_variable)


def lossless_names(model: object) -> set[str]:
    """Return the names of the tensors that a model keeps in lossless storage."""
    params = [x for x in jax.tree.leaves(model, is_leaf=is_variable) if isinstance(x, nnx.Param)]
    return {name for x in params if as_lossless(x.get_value()) for name, _ in x.sources}


def is_quantised(model: object) -> bool:
    """Whether any of a model's weights is quantised."""
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, QuantisedMatrix))
    return any(isinstance(leaf, QuantisedMatrix) for leaf in leaves)


def value(weight: nnx.Variable | None) -> Array | None:
    return None if weight is None else weight.get_value()
