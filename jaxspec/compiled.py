"""Programs compiled ahead of their first call, so that compile time is reported on its own."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.decoding.inputs import Rules
from jaxspec.decoding.loop import run_rounds
from jaxspec.decoding.prefill import empty_state, first_state, refill
from jaxspec.decoding.state import State
from jaxspec.errors import PlanError
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target


class Programs(NamedTuple):
    """Each takes the arguments of its function that follow the models. A state is donated."""

    prefill: Callable[..., State]
    """`first_state`."""
    decode: Callable[..., State]
    """`run_rounds`."""
    refill: Callable[..., State]
    """`refill`, where it was asked for."""


@functools.lru_cache(maxsize=64)
def _compile(
    function: Any, plan: Plan, models: Any, structure: Any, shapes: tuple[Any, ...]
) -> Any:
    """The program takes the models as a list of arrays, which spares each call their flattening."""

    def call(leaves: list[Any], *arguments: Any) -> Any:
        return function(plan, *jax.tree.unflatten(models, leaves), *arguments)

    call.__name__ = function.__name__
    arguments = jax.tree.unflatten(structure, shapes)
    donated = [index for index, x in enumerate(arguments) if isinstance(x, State)]
    return jax.jit(call, donate_argnums=donated).lower(*arguments).compile()


def programs(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: Any,
    lengths: Any,
    rules: Rules,
    refilling: bool = False,
) -> tuple[Programs, float]:
    """The programs for these shapes, and the seconds spent compiling: zero if they were cached."""
    leaves, models = jax.tree.flatten((target, draft))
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

    def bound(function: Any, models: Any, leaves: list[Any], *arguments: Any) -> Any:
        arrays, structure = jax.tree.flatten((leaves, *arguments))
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        return functools.partial(_compile(function, plan, models, structure, shapes), leaves)

    misses, started = _compile.cache_info().misses, time.perf_counter()
    everywhere = np.ones(plan.batch, bool)
    if refilling:  # the first prompts go in by the same program, which saves compiling another
        empty = bound(empty_state, jax.tree.structure(()), [], rules)
        state = empty.func.out_info
        again = bound(refill, models, leaves, state, everywhere, tokens, lengths, rules)

        def prefill(tokens: Any, lengths: Any, rules: Rules) -> State:
            return again(empty(rules), everywhere, tokens, lengths, rules)

    else:
        prefill = bound(first_state, models, leaves, tokens, lengths, rules)
        state, again = prefill.func.out_info, None
    decode = bound(run_rounds, models, leaves, state, state.budgets, np.int32(0), np.int32(0))
    seconds = (time.perf_counter() - started) * (_compile.cache_info().misses > misses)
    return Programs(prefill, decode, again), seconds


def with_models(function: Callable[..., Any], models: Any, donate: tuple[int, ...] = ()) -> Any:
    """`function(models, ...)` under `jax.jit`, for many short calls.

    The models are flattened once, because that takes milliseconds. `donate` counts the other arguments.
    """
    leaves, structure = jax.tree.flatten(models)

    def call(leaves: list[Any], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, leaves), *arguments)

    return functools.partial(jax.jit(call, donate_argnums=[i + 1 for i in donate]), leaves)
