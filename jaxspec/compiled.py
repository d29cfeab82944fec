"""Programs compiled ahead of their first call, so that compile time is reported on its own."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.decoding.loop import run_rounds
from jaxspec.decoding.prefill import first_state
from jaxspec.decoding.state import State
from jaxspec.errors import PlanError
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target


class Programs(NamedTuple):
    prefill: Callable[..., State]
    """From `(target, draft, *inputs)`, where the inputs are those of `first_state`."""
    decode: Callable[..., State]
    """From `(target, draft, state, budgets, most rounds)`. The state is donated."""


@functools.lru_cache(maxsize=32)
def _compile(plan: Plan, structure: Any, shapes: tuple[Any, ...]) -> Programs:
    target, draft, *inputs = jax.tree.unflatten(structure, shapes)
    prefill = jax.jit(functools.partial(first_state, plan)).lower(target, draft, *inputs)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), prefill.out_info)
    loop = jax.jit(functools.partial(run_rounds, plan), donate_argnums=2)
    return Programs(
        prefill.compile(), loop.lower(target, draft, state, state.budgets, np.int32(0)).compile()
    )


def programs(
    plan: Plan, target: Target, draft: Draft | None, *inputs: Any
) -> tuple[Programs, float]:
    """The programs for these shapes, and the seconds spent compiling: zero if they were cached."""
    leaves, structure = jax.tree.flatten((target, draft, *inputs))
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise PlanError(
                "Abstract weights cannot run. Load the model without weights='abstract'."
            )
        if not hasattr(leaf, "shape"):
            raise PlanError(
                f"A model holds {leaf!r:.80}, which is no array. A draft must be a pytree of "
                "arrays: derive its class from flax.nnx.Module."
            )
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    misses, started = _compile.cache_info().misses, time.perf_counter()
    compiled = _compile(plan, structure, shapes)
    return compiled, (time.perf_counter() - started) * (_compile.cache_info().misses > misses)


def with_models(function: Callable[..., Any], models: Any, donate: tuple[int, ...] = ()) -> Any:
    """`function(models, ...)` under `jax.jit`, for many short calls.

    The models are flattened once, because that takes milliseconds. `donate` counts the other arguments.
    """
    leaves, structure = jax.tree.flatten(models)

    def call(leaves: list[Any], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, leaves), *arguments)

    return functools.partial(jax.jit(call, donate_argnums=[i + 1 for i in donate]), leaves)
