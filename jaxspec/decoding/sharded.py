"""Runs the decoding functions on a device mesh, under `shard_map`.

The batch is sharded over the mesh's `"data"` axis, and the weights and heads over its `"model"`
axis. Each device runs the same code as a lone device would, with `plan.local` as its plan.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxspec.decoding.inputs import SamplingInputs
from jaxspec.decoding.state import State
from jaxspec.parallel.collectives import with_local_shards
from jaxspec.parallel.mesh import BATCH_SHARDED, DATA, MODEL, REPLICATED, shard_map_on
from jaxspec.parallel.weights import partition_specs
from jaxspec.plan import Buffer, Plan

Function = TypeVar("Function", bound=Callable[..., Any])


def buffer_spec(buffer: Buffer) -> PartitionSpec:
    mesh_axes = {buffer.batch_axis: DATA, buffer.head_axis: MODEL}
    return PartitionSpec(*map(mesh_axes.get, range(len(buffer.shape))))


def group_specs(plan: Plan, group: str) -> dict[str, PartitionSpec]:
    """Return the partition spec of each buffer in one of the plan's groups."""
    return {name: buffer_spec(buffer) for name, buffer in plan.group(group).items()}


def state_specs(plan: Plan) -> State:
    """Return a `State` that holds partition specs in place of arrays."""
    fields: dict[str, Any] = {group: group_specs(plan, group) for group in ("target", "draft")}
    fields |= {"sampling": REPLICATED, "sampler": BATCH_SHARDED} | group_specs(plan, "loop")
    return State(plan, **fields)


def _argument_specs(plan: Plan, argument: Any) -> Any:
    """Infer an argument's partition specs from its type. An argument with a `spec` is a model."""
    if isinstance(argument, State):
        return state_specs(plan)
    if isinstance(argument, SamplingInputs):
        specs: Any = REPLICATED, BATCH_SHARDED, REPLICATED, BATCH_SHARDED, REPLICATED
        return SamplingInputs(*specs)
    if argument is None or hasattr(argument, "spec"):
        return partition_specs(argument)
    return jax.tree.map(lambda x: BATCH_SHARDED if jnp.ndim(x) else REPLICATED, argument)


def _rebind_states(plan: Plan, tree: Any, empty: Callable[[Buffer], Any]) -> Any:
    """Give each `State` in `tree` this plan, and `empty(buffer)` for each zero-size array."""

    def empties(group: str) -> dict[str, Any]:
        return {name: empty(b) for name, b in plan.group(group).items() if not b.bytes}

    def change(x: Any) -> Any:
        if not isinstance(x, State):
            return x
        models = {group: getattr(x, group) | empties(group) for group in ("target", "draft")}
        return x.replace(plan=plan, **models, **empties("loop"))

    return jax.tree.map(change, tree, is_leaf=lambda x: isinstance(x, State))


def _drop_empty(plan: Plan, tree: Any) -> Any:
    """Replace the states' zero-size arrays by None, before they enter or leave `shard_map`.

    A zero-size array that crosses that boundary crashes the partitioner of jax 0.11.2.
    """
    return _rebind_states(plan, tree, lambda _: None)


def _restore_empty(plan: Plan, tree: Any) -> Any:
    """Put back the zero-size arrays that `_drop_empty` removed, with the shapes of this plan."""
    return _rebind_states(plan, tree, lambda b: jnp.zeros(b.shape, b.dtype))


def sharded(out_specs: Callable[[Plan], Any] = state_specs) -> Callable[[Function], Function]:
    """Decorate `function(plan, *arguments)` so that it runs under `shard_map` on the plan's mesh.

    Without a mesh, the function is called directly. A plain array among the arguments must be a
    scalar, which is replicated, or have the batch as its first axis. `out_specs(plan)` gives the
    partition specs of the result.
    """

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def call(plan: Plan, *arguments: Any) -> Any:
            if plan.mesh is None:
                return function(plan, *arguments)

            def local(*arguments: Any) -> Any:
                arguments = _restore_empty(plan.local, with_local_shards(arguments))
                return _drop_empty(plan, function(plan.local, *arguments))

            in_specs = _drop_empty(plan, tuple(_argument_specs(plan, x) for x in arguments))
            run = shard_map_on(plan.mesh, local, in_specs, _drop_empty(plan, out_specs(plan)))
            return _restore_empty(plan, run(*_drop_empty(plan, arguments)))

        return call

    return decorate
