"""The compiled programs that the scheduler runs, cached by plan and by shape."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.decoding.inputs import SamplingInputs
from jaxspec.decoding.loop import run_round, run_rounds
from jaxspec.decoding.refill import (
    Queue,
    Refilled,
    admit_prompts,
    empty_state,
    refilled_specs,
    run_refilling,
)
from jaxspec.decoding.sharded import result_specs, state_specs
from jaxspec.decoding.state import State, without_caches
from jaxspec.engine.pace import Pace
from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import REPLICATED, no_ambient_mesh, replicate
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.devices import default_device
from jaxspec.runtime.program import Layout, Program
from jaxspec.targets.transformer import Transformer


class Programs(NamedTuple):
    """The compiled programs of one request, with the plan and the models already bound.

    Each program takes the remaining arguments of the function that it compiles, and donates its
    last `State` argument.
    """

    empty: Callable[..., State]
    """Runs `empty_state`."""
    admit: Callable[..., State]
    """Takes the arguments of `admit_prompts`, and then each busy slot's budget."""
    decode: Callable[..., State] | None
    """Runs `run_round` if `stepping`, else `run_rounds`. None if `refill` runs the rounds."""
    refill: Callable[..., Refilled] | None
    """Runs `run_refilling`. None unless `refilling` without `stepping`."""
    copy: Callable[..., State] | None
    """Runs `copy_results`. None unless `stepping`."""
    chunks: Pace
    """How many chunks a device prefills in one call."""
    rounds: Pace


class _PacedProgram(Program):
    """A program that keeps what its calls have shown of its speed, for later requests."""

    def __init__(self, plan: Plan, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.chunks, self.rounds = Pace(plan.mesh), Pace(plan.mesh)


def copy_results(plan: Plan, results: State, spare: State) -> State:
    """Copy a state's results, so that they can be read after the state is donated again.

    `spare` is an earlier copy, which is donated so that the new one reuses its memory. Nothing may
    be allocated between streamed rounds: XLA records a CUDA graph again whenever a buffer moves,
    and that takes longer than a round.
    """
    return jax.tree.map(jnp.copy, results)


_Shapes = tuple[tuple[Any, ...], Any]
"""A hashable description of a pytree: its leaves' shapes and dtypes, and its structure."""


def _shapes(leaves: list[Any], structure: Any) -> _Shapes:
    return tuple((x.shape, x.dtype) for x in leaves), structure


def _without_text(target: Target, draft: Draft | None) -> Target:
    """Drop the target's tokenizer and stop tokens, so that changing them compiles nothing.

    None of jaxspec's models reads them while it is traced, but a user's own draft might.
    """
    is_ours = draft is None or type(draft).__module__.startswith("jaxspec.")
    if type(target) is Transformer and is_ours:
        target = copy.copy(target)
        target.tokenizer, target.stop_ids = None, ()
    return target


@functools.lru_cache(maxsize=64)
def _program(function: Any, plan: Plan, device: Any, *shapes: _Shapes) -> _PacedProgram:
    """Start to compile `function` for a plan, the models' shapes and the arguments' shapes.

    The program is cached, so it must not pick up a mesh that the caller happens to have set, and the
    default `device` is part of the key.

    `keep_unused` keeps donated buffers in place. On a mesh it is off for all but the copy, because
    there an unused argument can crash jax 0.11.2.
    """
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
        # The copy all-gathers the results, since a later gather would wait behind the next round.
        layout = Layout(plan.mesh, (result_specs(plan), REPLICATED), REPLICATED)
    elif plan.mesh is not None:
        state = state_specs(plan)
        result = refilled_specs(plan, gathered=True) if function is run_refilling else state
        specs = [state if isinstance(x, State) else REPLICATED for x in arguments]
        layout = Layout(plan.mesh, specs, result)
    options = {
        "rounds": function in (run_round, run_rounds, run_refilling),
        "keep_unused": plan.mesh is None or function is copy_results,
    }
    with no_ambient_mesh() if plan.mesh is None else contextlib.nullcontext():
        return _PacedProgram(
            plan, call, models, *arguments, donate=donated, layout=layout, **options
        )


def programs(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    queue: Queue,
    inputs: SamplingInputs,
    refilling: bool = False,
    stepping: bool = False,
) -> tuple[Programs, float]:
    """Compile a request's programs, and return them with the seconds that compiling took.

    The programs compile concurrently, and the time is zero if all were cached. `refilling` asks for
    continuous batching, and `stepping` for one round per call, as `stream` needs. On a mesh,
    weights that are not on it yet, such as those of a user's own draft, are replicated.
    """
    leaves, models = jax.tree.flatten((_without_text(target, draft), draft))
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise PlanError(
                "Abstract weights cannot run. Load the model without weights='abstract'."
            )
        if not hasattr(leaf, "shape"):
            raise PlanError(
                f"A model holds {leaf!r:.80}, which is not an array. A draft must be a pytree of "
                "arrays: derive its class from flax.nnx.Module."
            )

    leaves = leaves if plan.mesh is None else replicate(plan.mesh, leaves)
    misses, started, pending = _program.cache_info().misses, time.perf_counter(), []
    both, no_models = _shapes(leaves, models), _shapes(*jax.tree.flatten(()))

    def start(function: Any, models: _Shapes, *arguments: Any) -> _PacedProgram:
        shapes = _shapes(*jax.tree.flatten(arguments))
        pending.append(_program(function, plan, default_device(), models, shapes))
        return pending[-1]

    zero, zeros = np.int32(0), np.zeros(plan.batch, np.int32)
    empty = start(empty_state, no_models, inputs)
    state, decode, refill, copier = empty.outputs, None, None, None
    if refilling and not stepping:  # one program both prefills and decodes, to compile less
        first = last = start(run_refilling, both, state, queue, inputs, zeros, zero, zero)
        refill = functools.partial(first, leaves)
    else:
        first = start(admit_prompts, both, state, queue, inputs)
        limits = (zeros,) if stepping else (zeros, zero, zero)
        last = start(run_round if stepping else run_rounds, both, state, *limits)
        decode = functools.partial(last, leaves)
    if stepping:
        results = without_caches(state)
        copier = functools.partial(start(copy_results, no_models, results, results), [])

    def admit(state: State, queue: Queue, inputs: SamplingInputs, allowed: Any) -> State:
        if refill:
            return refill(state, queue, inputs, allowed, zero, zero).state
        return first(leaves, state, queue, inputs)

    for program in pending:
        program.wait()
    seconds = (time.perf_counter() - started) * (_program.cache_info().misses > misses)
    functions = functools.partial(empty, []), admit, decode, refill, copier
    return Programs(*functions, first.chunks, last.rounds), seconds
