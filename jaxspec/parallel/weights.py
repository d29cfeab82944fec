"""How a weight is divided among the devices of a mesh's "model" axis.

A joined matrix is several *runs* of rows, such as queries, keys and values. A device holds its part of
each run, one after another, so that its block is the same matrix for a model with fewer heads. The
whole array is those blocks in order, and so not in the checkpoint's order.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import MODEL, axis_size, shard_size
from pallas_kernels.quantised import FP4_GROUP, FP8_BLOCK, Fp4, Fp8, Fp8Blocks, QuantisedMatrix

Parallelism = Literal["column", "row", "vocab"]
"""A device computes some of a product's outputs and keeps them; or sums over some of its inputs; or has
some tokens' rows, and every device gets all the results."""


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    mesh: Mesh
    parallel: Parallelism
    sections: tuple[int, ...]

    @property
    def axis(self) -> int:
        return int(self.parallel == "row")

    @property
    def devices(self) -> int:
        return axis_size(self.mesh, MODEL)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def sharding_of(node: object) -> WeightSharding | None:
    return node.get_metadata().get("weight_sharding") if isinstance(node, nnx.Variable) else None


def _segments(value: Any, sharding: WeightSharding) -> Iterator[tuple[Any, WeightSharding]]:
    """The separately quantised parts of a weight, each with its own runs."""
    if not isinstance(value, QuantisedMatrix):
        yield value, sharding
        return
    sections = list(sharding.sections)
    for segment in value.segments:
        rows = jax.tree.leaves(segment)[0].shape[0]
        count = (
            len(sections) if sharding.axis else list(itertools.accumulate(sections)).index(rows) + 1
        )
        yield segment, dataclasses.replace(sharding, sections=tuple(sections[:count]))
        sections = sections if sharding.axis else sections[count:]


def _map_sharded(function: Any, value: Any, sharding: WeightSharding | None) -> Any:
    """`function(array, runs, axis)` for each array. One that every device holds whole has no runs."""
    if sharding is None:
        return jax.tree.map(lambda x: function(x, (), 0), value)
    results, axis = [], sharding.axis
    for segment, own in _segments(value, sharding):
        for x in jax.tree.leaves(segment):
            whole = x.ndim <= axis or (
                isinstance(segment, Fp8) and axis == 1 and x is segment.scales
            )
            sections = (
                () if whole else tuple(n * x.shape[axis] // sum(own.sections) for n in own.sections)
            )
            results.append(function(x, sections, axis))
    return jax.tree.unflatten(jax.tree.structure(value), results)


def _check(name: str, value: Any, sharding: WeightSharding) -> None:
    axis = {"column": "outputs", "row": "inputs", "vocab": "vocabulary"}[sharding.parallel]
    for segment, own in _segments(value, sharding):
        tied = FP8_BLOCK if isinstance(segment, Fp8Blocks) else 1
        tied = FP4_GROUP if isinstance(segment, Fp4) and sharding.axis else tied
        for section in own.sections:
            if (per_device := shard_size(f"the {axis} of {name}", section, sharding.mesh)) % tied:
                raise PlanError(
                    f"The mesh's 'model' axis of {sharding.devices} gives each device {per_device} of the "
                    f"{axis} of {name}, which are quantised in groups of {tied}. Use a smaller "
                    "axis, or another quantisation."
                )


def _spec(_: Any, sections: Sequence[int], axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, MODEL) if sections else PartitionSpec()


def place(mesh: Mesh | None, name: str, value: Any, sharding: WeightSharding | None) -> Any:
    """Put a weight on the mesh. Only the slices for this process's devices are taken from `value`."""
    if mesh is None:
        return value
    if sharding is not None:
        _check(name, value, sharding)
    devices = axis_size(mesh, MODEL)

    def put(x: Any, sections: Sequence[int], axis: int) -> Any:
        named_sharding = NamedSharding(mesh, _spec(x, sections, axis))
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named_sharding)
        x = np.asarray(x) if isinstance(x, Array) else x

        @functools.cache
        def block(device: int) -> np.ndarray:
            if not sections:
                return np.array(x[:] if x.ndim else x)
            starts = itertools.accumulate(sections, initial=0)
            spans = (
                (start, section // devices)
                for start, section in zip(starts, sections, strict=False)
            )
            slices = (slice(start + device * n, start + (device + 1) * n) for start, n in spans)
            return np.concatenate([x[:, s] if axis else x[s] for s in slices], axis)

        def read(index: Any) -> np.ndarray:
            return block(index[axis].start * devices // x.shape[axis] if sections else 0)

        return jax.make_array_from_callback(x.shape, named_sharding, read).block_until_ready()

    return _map_sharded(put, value, sharding)


def in_checkpoint_order(weight: nnx.Variable) -> Any:
    """The weight's value, with its rows as the checkpoint has them."""
    sharding = sharding_of(weight)

    def restored(x: Array, sections: Sequence[int], _: int) -> Array:
        if sharding is None or len(sections) < 2:
            return x
        ends = [end // sharding.devices for end in itertools.accumulate(sections[:-1])]
        blocks = jnp.split(x.reshape(sharding.devices, -1, *x.shape[1:]), ends, axis=1)
        return jnp.concatenate([block.reshape(-1, *x.shape[1:]) for block in blocks])

    return _map_sharded(restored, weight.get_value(), sharding)


def partition_specs(models: Any) -> Any:
    """The same pytree, with each array's `PartitionSpec` in its place."""

    def specs(node: Any) -> Any:
        value = node.get_value() if is_variable(node) else node
        leaves = jax.tree.leaves(_map_sharded(_spec, value, sharding_of(node)))
        return jax.tree.unflatten(jax.tree.structure(node), leaves)

    return jax.tree.map(specs, models, is_leaf=is_variable)


def device_bytes(models: Any) -> int:
    """The bytes of a pytree's arrays on each device, abstract or real, counting a shared one once."""
    sizes: dict[int, int] = {}
    for node in jax.tree.leaves(models, is_leaf=is_variable):
        sharding = sharding_of(node)

        def count(
            x: Any, sections: Sequence[int], _: int, sharding: WeightSharding | None = sharding
        ) -> None:
            if hasattr(x, "shape"):
                whole = math.prod(x.shape) * jnp.dtype(x.dtype).itemsize
                sizes[id(x)] = whole // sharding.devices if sharding and sections else whole

        if sharding:
            _map_sharded(count, node.get_value(), sharding)
        else:  # every call of `generate` comes here, and `get_value` is slow
            for x in jax.tree.leaves(node):
                count(x, (), 0)
    return sum(sizes.values())
