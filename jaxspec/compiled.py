"""Programs compiled ahead of their first call, so that compile time is reported on its own."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxspec.decoding.inputs import Rules
from jaxspec.decoding.loop import run_round, run_rounds
from jaxspec.decoding.prefill import first_state
from jaxspec.decoding.refill import Refilled, empty_state, refilled_specs, run_refilling
from jaxspec.decoding.spread import WHOLE, result_specs, state_specs
from jaxspec.decoding.state import State, without_caches
from jaxspec.errors import PlanError
from jaxspec.layers.splits import partition_specs
from jaxspec.mesh import no_ambient_mesh, on_mesh, shardings
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.xla_options import own_program


class Layout(NamedTuple):
    """`PartitionSpec`s for a program. What comes from the host is whole on every device."""

    mesh: Mesh
    arguments: Sequence[Any]
    result: Any


class Program:
    """`function(models, *arguments)`, traced at once and compiled in the background.

    It takes the models as a list of their arrays, because flattening them costs milliseconds. The
    given arrays may be abstract, and `donate` counts the other arguments. The compiling thread sees
    JAX's global settings, but not those of a `with` block. On a mesh, a `layout` says where the
    arguments and the result lie. With `rounds`, on one Hopper GPU, a loop's turns do not wait for the
    host. That suits decoding, but makes a prefill slower.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        models: Any,
        *arguments: Any,
        donate: Sequence[int] = (),
        layout: Layout | None = None,
        rounds: bool = False,
        keep_unused: bool = False,
    ) -> None:
        leaves, structure = jax.tree.flatten(models)

        def call(leaves: list[Any], *arguments: Any) -> Any:
            return function(jax.tree.unflatten(structure, leaves), *arguments)

        call.__name__ = getattr(function, "func", function).__name__
        options: dict[str, Any] = {
            "donate_argnums": [i + 1 for i in donate],
            "keep_unused": keep_unused,
        }
        if layout is not None:
            inputs = (jax.tree.leaves(partition_specs(models)), *layout.arguments)
            options["in_shardings"] = shardings(layout.mesh, inputs)
            options["out_shardings"] = shardings(layout.mesh, layout.result)
        with own_program(rounds and not layout) as compiler_options:
            lowered = jax.jit(call, **options).lower(leaves, *arguments)
        self.outputs: Any = lowered.out_info
        """The result's shapes."""
        pool = ThreadPoolExecutor(1)
        compile = functools.partial(lowered.compile, compiler_options)
        self._pending: Any = compile, pool.submit(compile)
        pool.shutdown(wait=False)

    def wait(self) -> Any:
        """The executable. A failed compilation is repeated, since it may only have lacked memory."""
        if pending := self._pending:
            compile, future = pending
            self._compiled = compile() if future.exception() else future.result()
            self._pending = None
        return self._compiled

    def __call__(self, leaves: list[Any], *arguments: Any) -> Any:
        return self.wait()(leaves, *arguments)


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
        layout = Layout(plan.mesh, (result_specs(plan), WHOLE), WHOLE)
    elif plan.mesh is not None:
        state = state_specs(plan)
        result = refilled_specs(plan, gathered=True) if function is run_refilling else state
        layout = Layout(
            plan.mesh, [state if isinstance(x, State) else WHOLE for x in arguments], result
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
    rules: Rules,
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

    leaves = leaves if plan.mesh is None else on_mesh(plan.mesh, leaves)  # such as a user's draft
    misses, started, needed = _program.cache_info().misses, time.perf_counter(), []
    both, neither = _shapes(leaves, models), _shapes(*jax.tree.flatten(()))

    def start(function: Any, models: _Shapes, *arguments: Any) -> Program:
        needed.append(_program(function, plan, models, _shapes(*jax.tree.flatten(arguments))))
        return needed[-1]

    zero, none = np.int32(0), np.zeros(plan.batch, np.int32)
    decode = refill = copy = None
    if refilling:  # the first prompts go in by the same program, which saves compiling another
        empty = start(empty_state, neither, rules)
        state, limits = (
            empty.outputs,
            (np.int32(plan.max_context), None if stepping else zero, zero),
        )
        fill = start(run_refilling, both, state, none, tokens, lengths, rules, *limits)
        refill = functools.partial(fill, leaves)

        def prefill(tokens: Any, lengths: Any, rules: Rules) -> State:
            return fill(leaves, empty([], rules), none, tokens, lengths, rules, *limits).state

    else:
        first = start(first_state, both, tokens, lengths, rules)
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
