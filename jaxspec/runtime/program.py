"""Ahead-of-time compilation in a background thread, so that compile time is reported on its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxspec.parallel.mesh import shardings
from jaxspec.parallel.weights import partition_specs
from jaxspec.runtime.xla_options import compiler_options, loop_options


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
            "compiler_options": compiler_options()
            | (loop_options() if rounds and not layout else {}),
        }
        if layout is not None:
            inputs = (jax.tree.leaves(partition_specs(models)), *layout.arguments)
            options["in_shardings"] = shardings(layout.mesh, inputs)
            options["out_shardings"] = shardings(layout.mesh, layout.result)
        lowered = jax.jit(call, **options).lower(leaves, *arguments)
        self.outputs: Any = lowered.out_info
        """The result's shapes."""
        pool = ThreadPoolExecutor(1)
        self._pending: Any = lowered, pool.submit(lowered.compile)
        pool.shutdown(wait=False)

    def wait(self) -> Any:
        """The executable. A failed compilation is repeated, since it may only have lacked memory."""
        if pending := self._pending:
            lowered, future = pending
            self._compiled = lowered.compile() if future.exception() else future.result()
            self._pending = None
        return self._compiled

    def __call__(self, leaves: list[Any], *arguments: Any) -> Any:
        return self.wait()(leaves, *arguments)
