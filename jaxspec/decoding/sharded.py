"""The functional core on a mesh: under `shard_map`, each device runs it for its part of the plan."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxspec.decoding.inputs import SamplingInputs
from jaxspec.decoding.state import State, without_caches
from jaxspec.parallel.collectives import with_local_shards
from jaxspec.parallel.mesh import BATCH_SHARDED, DATA, MODEL, REPLICATED, shard_map_on
from jaxspec.parallel.weights import partition_specs
from jaxspec.plan import Buffer, Plan

Function = TypeVar("Function", bound=Callable[..., Any])


def group_specs(plan: Plan, group: str) -> dict[str, PartitionSpec]:
    return {
        name: PartitionSpec(
            *({b.batch_axis: DATA, b.head_axis: MODEL}.get(i) for i in range(len(b.shape)))
        )
        for name, b in plan.group(group).items()
    }


def state_specs(plan: Plan) -> State:
    fields: dict[str, Any] = {group: group_specs(plan, group) for group in ("target", "draft")}
    fields |= {"sampling": REPLICATED, "sampler": BATCH_SHARDED} | group_specs(plan, "loop")
    return State(plan, **fields)


def result_specs(plan: Plan) -> State:
    return without_caches(state_specs(plan))


def _argument_specs(plan: Plan, argument: Any) -> Any:
    if isinstance(argument, State):
        return state_specs(plan)
    if isinstance(argument, SamplingInputs):
        specs: Any = REPLICATED, BATCH_SHARDED, REPLICATED, BATCH_SHARDED
        return SamplingInputs(*specs)
    if argument is None or hasattr(argument, "spec"):
        return partition_specs(argument)
    return BATCH_SHARDED if jnp.ndim(argument) else REPLICATED


def _handed_over(plan: Plan, tree: Any, empty: Callable[[Buffer], Any]) -> Any:
    """The tree with this plan in each of its states, and `empty(buffer)` for their empty arrays."""

    def empties(group: str) -> dict[str, Any]:
        return {name: empty(b) for name, b in plan.group(group).items() if not b.bytes}

    def change(x: Any) -> Any:
        if not isinstance(x, State):
            return x
        groups = ("target", "draft") if x.target else ()  # results come without the caches
        models = {group: getattr(x, group) | empties(group) for group in groups}
        return x.replace(plan=plan, **models, **empties("loop"))

    return jax.tree.map(change, tree, is_leaf=lambda x: isinstance(x, State))


def _sent(plan: Plan, tree: Any) -> Any:
    """An empty array that crosses `shard_map` crashes the partitioner of jax 0.11.2."""
    return _handed_over(plan, tree, lambda _: None)


def _received(plan: Plan, tree: Any) -> Any:
    return _handed_over(plan, tree, lambda b: jnp.zeros(b.shape, b.dtype))


def sharded(out_specs: Callable[[Plan], Any] = state_specs) -> Callable[[Function], Function]:
    """Decorates `function(plan, *arguments)`, whose plain arrays have one entry for each sequence."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def call(plan: Plan, *arguments: Any) -> Any:
            if plan.mesh is None:
                return function(plan, *arguments)

            def local(*arguments: Any) -> Any:
                own = plan.local
                return _sent(plan, function(own, *_received(own, with_local_shards(arguments))))

            in_specs = tuple(_argument_specs(plan, x) for x in arguments)
            run = shard_map_on(
                plan.mesh, local, _sent(plan, in_specs), _sent(plan, out_specs(plan))
            )
            return _received(plan, run(*_sent(plan, arguments)))

        return call

    return decorate
