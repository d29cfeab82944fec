"""The user's device mesh: its two axes, and moving arrays onto it and off it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.errors import PlanError

DATA, MODEL = "data", "model"
"""The mesh's axes: `DATA` shards the batch, and `MODEL` shards the weights (tensor parallel)."""

REPLICATED, BATCH_SHARDED = PartitionSpec(), PartitionSpec(DATA)


def checked_mesh(mesh: Mesh | None) -> Mesh | None:
    """Check a user's mesh, and return a mesh of the same devices with axes of type `Auto`."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or sorted(mesh.axis_names) != [DATA, MODEL]:
        raise PlanError(
            f"mesh={mesh!r:.120} is not usable. Pass a jax.sharding.Mesh with the axes 'data' and "
            "'model', such as jax.make_mesh((1, jax.device_count()), ('data', 'model'))."
        )
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise PlanError(
            f"The mesh has devices of the processes {sorted(processes)}, and this is process "
            f"{jax.process_index()} of {jax.process_count()}. Use devices of every process, or only "
            "this one's."
        )
    return Mesh(mesh.devices, mesh.axis_names)


@contextlib.contextmanager
def no_ambient_mesh() -> Iterator[None]:
    """Clear, within the block, any mesh that the caller has set with `jax.set_mesh`.

    While one is set, JAX refuses eager operations on arrays that are on a different mesh.
    """
    with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield


def mesh_of(model: Any) -> Mesh | None:
    """Return a target's mesh or, for a draft, the mesh of the target that it was loaded for."""
    return getattr(getattr(model.spec, "target", model.spec), "mesh", None)


def axis_size(mesh: Mesh | None, axis: str) -> int:
    return 1 if mesh is None else mesh.shape[axis]


def shard_size(what: str, size: int, mesh: Mesh | None, axis: str = MODEL) -> int:
    """Return one device's share of `size`, or raise `PlanError` if the axis does not divide it.

    `what` names the size in the error message.
    """
    if size % (count := axis_size(mesh, axis)):
        fits = " or ".join([str(n) for n in range(1, count) if size % n == 0][-4:])
        resize_axis = f"Use one that does, such as {fits}"
        fix = f"Pass a multiple of {count}" if axis == DATA else resize_axis
        raise PlanError(
            f"The mesh's {axis!r} axis of {count} does not divide {what}, which is {size}. {fix}."
        )
    return size // count


def shardings(mesh: Mesh, specs: Any) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def replicate(mesh: Mesh | None, tree: Any) -> Any:
    """Replicate on every device those arrays of a pytree that are not yet on the mesh.

    All processes must pass the same values.
    """

    def placed(x: Any) -> Any:
        if mesh is None or getattr(getattr(x, "sharding", None), "mesh", None) == mesh:
            return x
        whole = to_host(x)
        replicated = NamedSharding(mesh, REPLICATED)
        return jax.make_array_from_callback(whole.shape, replicated, lambda _: whole)

    return jax.tree.map(placed, tree)


def _identity(x: Any) -> Any:
    return x


def to_host(tree: Any) -> Any:
    """Copy a pytree's arrays to the host, as whole NumPy arrays.

    If an array is sharded across processes, all of them must call this together.
    """
    leaves, structure = jax.tree.flatten(tree)
    remote: dict[int, Any] = {
        index: x
        for index, x in enumerate(leaves)
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)
    }
    if remote:
        replicated = NamedSharding(next(iter(remote.values())).sharding.mesh, REPLICATED)
        gathered = jax.jit(_identity, out_shardings=replicated)(remote)
        leaves = [gathered.get(index, x) for index, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, jax.device_get(leaves))


def shard_map_on(mesh: Mesh, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    """Wrap `function` in a `shard_map` on `mesh`.

    This also works under the caller's own `jax.set_mesh` with as many devices, whatever its axis
    types.
    """

    def call(*arguments: Any) -> Any:
        if not (ambient := jax.sharding.get_abstract_mesh()).empty and ambient.size != mesh.size:
            raise PlanError(
                f"jax.set_mesh has set {dict(ambient.shape)}, but the target is on {dict(mesh.shape)}. "
                "Set the target's mesh, or none."
            )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            if any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(arguments)):
                # With explicit axes, jax 0.12.1 shards an array by its type and ignores `in_specs`.
                arguments = jax.lax.with_sharding_constraint(arguments, shardings(mesh, in_specs))
            options = {"in_specs": in_specs, "out_specs": out_specs, "check_vma": False}
            return jax.shard_map(function, mesh=mesh, **options)(*arguments)

    return call
