"""Compiles the functions that work on an engine's store, and caches them by plan and by shape."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxspec.decoding.sharded import buffer_spec
from jaxspec.engine.models import Flat, Shapes, shapes_of
from jaxspec.parallel.collectives import with_local_shards
from jaxspec.parallel.mesh import (
    BATCH_SHARDED,
    REPLICATED,
    no_ambient_mesh,
    shard_map_on,
)
from jaxspec.parallel.weights import partition_specs
from jaxspec.plan import Plan
from jaxspec.runtime.devices import default_device
from jaxspec.runtime.program import Layout, Program
from jaxspec.specs import Arrays

_FOR_THE_HOST = ("log.", "swap.", "chunk_order.")
"""The buffers that the host reads. On a mesh, a program leaves them whole on every device."""


def _abstract(shapes: Shapes) -> Any:
    return jax.tree.unflatten(shapes[1], [jax.ShapeDtypeStruct(*x) for x in shapes[0]])


class StoreProgram(Program):
    """A program that takes some of the store's arrays by name, which are donated, and returns them.

    It remembers how long its latest steps took, so that a later call knows how many to ask for.
    """

    names: tuple[str, ...]
    recent: tuple[float, ...] = ()

    def record(self, seconds: float) -> None:
        self.recent = (*self.recent[-4:], seconds)

    @property
    def seconds(self) -> float | None:
        """The median time of a step, or None before the first. A first call is slow, and is outvoted."""
        return statistics.median_low(self.recent) if self.recent else None

    @property
    def fast_seconds(self) -> float | None:
        """The time of a step that the host did not delay, which is the second lowest of the last five.

        The lowest can be too low, if the host was late in noticing that the step before it had ended. It
        is used all the same until there are five, since the first few are slow.
        """
        return sorted(self.recent)[len(self.recent) // 5] if self.recent else None


def compile_program(
    function: Callable[..., Arrays],
    plan: Plan,
    models: tuple[Flat, ...],
    names: list[str],
    *arguments: Any,
    adds: tuple[str, ...] = (),
    **static: Any,
) -> StoreProgram:
    """Start to compile `function(plan, *models, store, *arguments, **static)`, unless it is cached.

    `store` holds the plan's buffers `names`, and the function returns those and the buffers `adds`. An
    argument is an array with a row for each sequence, or a dict of the plan's buffers.
    """
    shapes = tuple(model.shapes for model in models), shapes_of(*jax.tree.flatten(arguments))
    options = tuple(static.items())
    return _compile(function, plan, default_device(), *shapes, tuple(names), adds, options)


@functools.lru_cache(maxsize=128)
def _compile(
    function: Callable[..., Arrays],
    plan: Plan,
    device: Any,
    model_shapes: tuple[Shapes, ...],
    argument_shapes: Shapes,
    names: tuple[str, ...],
    adds: tuple[str, ...],
    static: tuple[tuple[str, Any], ...],
) -> StoreProgram:
    """The default `device` is part of the key, and a mesh that the caller has set must not be used."""
    models, arguments = tuple(map(_abstract, model_shapes)), _abstract(argument_shapes)
    store = {name: jax.ShapeDtypeStruct(*plan.buffers[name][:2]) for name in names}

    @functools.wraps(function)
    def call(models: Any, *rest: Any) -> Arrays:
        models = models if plan.mesh is None else with_local_shards(models)
        return function(plan.local, *models, *rest, **dict(static))

    def specs(names: Any, whole: tuple[str, ...] = ()) -> dict[str, Any]:
        return {
            n: REPLICATED if n.startswith(whole) else buffer_spec(plan.buffers[n]) for n in names
        }

    run, layout, results = call, None, (*names, *adds)
    if plan.mesh is not None:
        rest = (specs(x) if isinstance(x, dict) else BATCH_SHARDED for x in arguments)
        inputs = partition_specs(models), specs(names), *rest
        run = functools.wraps(function)(shard_map_on(plan.mesh, call, inputs, specs(results)))
        from_host = [REPLICATED] * len(arguments)
        layout = Layout(
            plan.mesh, [specs(names, _FOR_THE_HOST), *from_host], specs(results, _FOR_THE_HOST)
        )
    # A stretch overwrites its log, which `keep_unused` keeps at one address. On a mesh, an unused
    # argument can crash jax 0.11.2.
    keep_unused = plan.mesh is None and "log.records" in names
    # On the XLA backend, a prefill also has a loop in each layer.
    rounds = "log.records" in results or plan.backend == "xla"
    options: dict[str, Any] = {
        "rounds": rounds,
        "keep_unused": keep_unused,
        "backend": plan.backend,
    }
    with no_ambient_mesh() if plan.mesh is None else contextlib.nullcontext():
        program = StoreProgram(
            run, models, store, *arguments, donate=(0,), layout=layout, planned=True, **options
        )
    program.names = names
    return program


@functools.lru_cache(maxsize=128)
def copier(shape: tuple[int, ...], mesh: Mesh | None, device: Any) -> Program:
    """Start to compile a copy of one of a log's arrays, which the host reads while the next stretch runs.

    The stretch cannot return a new array itself. XLA records a CUDA graph again whenever one of its
    buffers moves, and that takes longer than a round.
    """

    def copy_log(_: Any, array: Any) -> Any:
        return jnp.copy(array)

    layout = None if mesh is None else Layout(mesh, [REPLICATED], REPLICATED)
    with no_ambient_mesh() if mesh is None else contextlib.nullcontext():
        return Program(copy_log, (), jax.ShapeDtypeStruct(shape, jnp.int32), layout=layout)


def compiled_so_far() -> int:
    """Count the programs that were not found in the cache."""
    return _compile.cache_info().misses
