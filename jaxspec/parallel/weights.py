"""Tensor-parallel sharding of weights over a mesh's "model" axis.

A fused matrix has several *sections* of rows, such as the queries, keys and values of a QKV
projection. A device's shard holds its slice of each section, one after another, so the shard is the
same fused matrix for a model with fewer heads. The global array is the shards in device order, so
its rows are not in the checkpoint's order.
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

Parallelism = Literal["column", "row", "vocab", "expert"]
"""How a weight is sharded: column-, row-, vocabulary- or expert-parallel.

- `"column"` shards the outputs, and each device keeps its own.
- `"row"` shards the inputs, so each device computes a partial sum of every output.
- `"vocab"` shards the tokens of an embedding or LM head, and every device gets all the results.
- `"expert"` gives each device whole experts, of those that are concatenated in the weight.
"""


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    """How one weight is sharded. It is stored in the metadata of the weight's `nnx.Variable`."""

    mesh: Mesh
    parallel: Parallelism
    sections: tuple[int, ...]
    """The size of each section along the sharded axis, before sharding."""

    @property
    def axis(self) -> int:
        """The sharded axis. Weights are stored `[out, in]`, so row-parallel shards axis 1."""
        return int(self.parallel == "row")

    @property
    def devices(self) -> int:
        return axis_size(self.mesh, MODEL)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def sharding_of(node: object) -> WeightSharding | None:
    return node.get_metadata().get("weight_sharding") if isinstance(node, nnx.Variable) else None


def _segments(value: Any, sharding: WeightSharding) -> Iterator[tuple[Any, WeightSharding]]:
    """Yield each separately quantised segment of a weight, with a sharding of its own sections."""
    if not isinstance(value, QuantisedMatrix):
        yield value, sharding
        return
    sections = list(sharding.sections)
    for segment in value.segments:
        rows = jax.tree.leaves(segment)[0].shape[0]
        ends = list(itertools.accumulate(sections))
        count = len(sections) if sharding.axis else ends.index(rows) + 1
        yield segment, dataclasses.replace(sharding, sections=tuple(sections[:count]))
        sections = sections if sharding.axis else sections[count:]


def _map_sharded(function: Any, value: Any, sharding: WeightSharding | None) -> Any:
    """Map `function(array, sections, axis)` over a weight's arrays, such as its codes and scales.

    `sections` is scaled to each array's own length along `axis`, and is empty for a replicated one.
    """
    if sharding is None:
        return jax.tree.map(lambda x: function(x, (), 0), value)
    results, axis = [], sharding.axis
    for segment, own in _segments(value, sharding):
        for x in jax.tree.leaves(segment):
            is_row_scale = isinstance(segment, Fp8) and x is segment.scales
            replicated = x.ndim <= axis or (is_row_scale and axis == 1)
            scaled = (n * x.shape[axis] // sum(own.sections) for n in own.sections)
            results.append(function(x, () if replicated else tuple(scaled), axis))
    return jax.tree.unflatten(jax.tree.structure(value), results)


def _check(name: str, value: Any, sharding: WeightSharding) -> None:
    """Raise `PlanError` unless each section shards evenly, and into whole quantisation groups."""
    axis = {"column": "outputs", "row": "inputs", "vocab": "vocabulary"}.get(
        sharding.parallel, "rows"
    )
    for segment, own in _segments(value, sharding):
        group = FP8_BLOCK if isinstance(segment, Fp8Blocks) else 1
        group = FP4_GROUP if isinstance(segment, Fp4) and sharding.axis else group
        for section in own.sections:
            if (per_device := shard_size(f"the {axis} of {name}", section, sharding.mesh)) % group:
                raise PlanError(
                    f"The mesh's 'model' axis of {sharding.devices} gives each device {per_device} of the "
                    f"{axis} of {name}, which are quantised in groups of {group}. Use a smaller "
                    "axis, or another quantisation."
                )


def _spec(_: Any, sections: Sequence[int], axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, MODEL) if sections else PartitionSpec()


def place(mesh: Mesh | None, name: str, value: Any, sharding: WeightSharding | None) -> Any:
    """Put a weight on the mesh, sharded as `sharding` says, or replicated if that is None.

    Only the slices for this process's devices are read from `value`.
    """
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
        def shard(device: int) -> np.ndarray:
            if not sections:
                return np.array(x[:] if x.ndim else x)
            starts = itertools.accumulate(sections, initial=0)
            spans = zip(starts, [section // devices for section in sections], strict=False)
            slices = (slice(start + device * n, start + (device + 1) * n) for start, n in spans)
            return np.concatenate([x[:, s] if axis else x[s] for s in slices], axis)

        def read(index: Any) -> np.ndarray:
            return shard(index[axis].start * devices // x.shape[axis] if sections else 0)

        return jax.make_array_from_callback(x.shape, named_sharding, read).block_until_ready()

    return _map_sharded(put, value, sharding)


def in_checkpoint_order(weight: nnx.Variable) -> Any:
    """Return a weight's value with its rows in the checkpoint's order, not grouped by device."""
    sharding = sharding_of(weight)

    def restored(x: Array, sections: Sequence[int], _: int) -> Array:
        if sharding is None or len(sections) < 2:
            return x
        ends = [end // sharding.devices for end in itertools.accumulate(sections[:-1])]
        xp: Any = np if isinstance(x, np.ndarray) else jnp
        pieces = xp.split(x.reshape(sharding.devices, -1, *x.shape[1:]), ends, axis=1)
        return xp.concatenate([piece.reshape(-1, *x.shape[1:]) for piece in pieces])

    return _map_sharded(restored, weight.get_value(), sharding)


def partition_specs(models: Any) -> Any:
    """Return the models' pytree with each array replaced by its `PartitionSpec`."""

    def specs(node: Any) -> Any:
        value = node.get_value() if is_variable(node) else node
        leaves = jax.tree.leaves(_map_sharded(_spec, value, sharding_of(node)))
        return jax.tree.unflatten(jax.tree.structure(node), leaves)

    return jax.tree.map(specs, models, is_leaf=is_variable)


def device_bytes(models: Any) -> int:
    """Return the bytes that a pytree's arrays, abstract or real, take on each device.

    An array that appears twice counts once.
    """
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
        else:  # most weights are not sharded, and `get_value` is slow
            for x in jax.tree.leaves(node):
                count(x, (), 0)
    return sum(sizes.values())
