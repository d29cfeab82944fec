"""The compiled programs that the scheduler runs, cached by plan and by shape."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.decoding.inputs import SamplingInputs
from jaxspec.decoding.loop import run_round, run_rounds
from jaxspec.decoding.prefill import first_state
from jaxspec.decoding.refill import Refilled, empty_state, refilled_specs, run_refilling
from jaxspec.decoding.sharded import result_specs, state_specs
from jaxspec.decoding.state import State, without_caches
from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import REPLICATED, no_ambient_mesh, replicate
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.program import Layout, Program


class Programs(NamedTuple):
    """Each takes the arguments of its function that follow the models. A state is donated."""

    prefill: Callable[..., State]
    """`first_state`."""
    decode: Callable[..., State] | None
    """`run_rounds`, or `run_round` where `stepping` was asked for. None where `refill` runs the rounds."""
    refill: Callable[..., Refilled] | None
    """`run_refilling`, where it was asked for."""
    copy: Callable[..., State] | None
    """`copy_results`, where `stepping` was asked for."""


def copy_results(plan: Plan, results: State, spare: State) -> State:
    """A copy that outlives the state's next donation. It takes the memory of `spare`, an earlier one.

    XLA records a CUDA graph again when a buffer moves, which takes longer than a round. So nothing may
    be allocated between streamed rounds.
    """
    return jax.tree.map(jnp.copy, results)


_Shapes = tuple[tuple[Any, ...], Any]


def _shapes(leaves: list[Any], structure: Any) -> _Shapes:
    return tuple((x.shape, x.dtype) for x in leaves), structure


@functools.lru_cache(maxsize=64)
def _program(function: Any, plan: Plan, *shapes: _Shapes) -> Program:
    models, arguments = (
        jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*x) for x in leaves])
        for leaves, structure in shapes
    )

    @functools.wraps(function)
    def call(models: Any, *arguments: Any) -> Any:
        return function(plan, *models, *arguments)

    donated = [index for index, x in enumerate(arguments) if isinstance(x, State)][-1:]
    layout = None
    if plan.mesh is not None and function is copy_results:
        # It gathers at once. A later gather would wait for the next round.
        layout = Layout(plan.mesh, (result_specs(plan), REPLICATED), REPLICATED)
    elif plan.mesh is not None:
        state = state_specs(plan)
        result = refilled_specs(plan, gathered=True) if function is run_refilling else state
        layout = Layout(
            plan.mesh, [state if isinstance(x, State) else REPLICATED for x in arguments], result
        )
    options = {
        "rounds": function in (run_round, run_rounds, run_refilling),
        # Donated buffers then stay in place. On a mesh, an unused argument can crash jax 0.11.2.
        "keep_unused": plan.mesh is None or function is copy_results,
    }
    # The program is cached, so it must not take on a mesh that the caller happens to have set.
    with no_ambient_mesh() if plan.mesh is None else contextlib.nullcontext():
        return Program(call, models, *arguments, donate=donated, layout=layout, **options)


def programs(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: Any,
    lengths: Any,
    inputs: SamplingInputs,
    refilling: bool = False,
    stepping: bool = False,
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

    leaves = leaves if plan.mesh is None else replicate(plan.mesh, leaves)  # such as a user's draft
    misses, started, needed = _program.cache_info().misses, time.perf_counter(), []
    both, neither = _shapes(leaves, models), _shapes(*jax.tree.flatten(()))

    def start(function: Any, models: _Shapes, *arguments: Any) -> Program:
        needed.append(_program(function, plan, models, _shapes(*jax.tree.flatten(arguments))))
        return needed[-1]

    zero, none = np.int32(0), np.zeros(plan.batch, np.int32)
    decode = refill = copy = None
    if refilling:  # the first prompts go in by the same program, which saves compiling another
        empty = start(empty_state, neither, inputs)
        state = empty.outputs
        limits = np.int32(plan.max_context), None if stepping else zero, zero
        fill = start(run_refilling, both, state, none, tokens, lengths, inputs, *limits)
        refill = functools.partial(fill, leaves)

        def prefill(tokens: Any, lengths: Any, inputs: SamplingInputs) -> State:
            return fill(leaves, empty([], inputs), none, tokens, lengths, inputs, *limits).state

    else:
        first = start(first_state, both, tokens, lengths, inputs)
        prefill, state = functools.partial(first, leaves), first.outputs
    if stepping:
        decode = functools.partial(start(run_round, both, state, none), leaves)
        copy = functools.partial(start(copy_results, neither, *[without_caches(state)] * 2), [])
    elif not refilling:
        decode = functools.partial(start(run_rounds, both, state, none, zero, zero), leaves)
    for program in needed:
        program.wait()
    seconds = (time.perf_counter() - started) * (_program.cache_info().misses > misses)
    return Programs(prefill, decode, refill, copy), seconds
