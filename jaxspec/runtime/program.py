"""Ahead-of-time compilation in a background thread, so that compile time is reported on its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxspec.parallel.mesh import shardings
from jaxspec.parallel.weights import partition_specs
from jaxspec.runtime.xla_options import compiler_options, loop_options, planned_options


class Layout(NamedTuple):
    """The `PartitionSpec`s of a program's arguments and result on a mesh.

    An argument that comes from the host is replicated on every device.
    """

    mesh: Mesh
    arguments: Sequence[Any]
    result: Any


class Program:
    """A function that is traced at once and compiled in a background thread.

    Call the program as `program(jax.tree.leaves(models), *arguments)`. It takes the models already
    flattened, because flattening them costs milliseconds. The compiling thread sees JAX's global
    settings, but not those of a `with` block.

    Args:
        function: Traced as `function(models, *arguments)`.
        models: A pytree of weights. Its arrays, like those of `arguments`, may be abstract.
        donate: The indices, within `arguments`, of those to donate.
        layout: On a mesh, how the arguments and the result are sharded.
        rounds: On a single Hopper GPU, put loops into the CUDA graph, so that their iterations do
            not wait for the host. That suits decoding, but makes the kernels' prefill slower.
        planned: Whether a plan has checked that the program's buffers fit the device.
        backend: The plan's backend, if the program decodes.
        keep_unused: As for `jax.jit`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        models: Any,
        *arguments: Any,
        donate: Sequence[int] = (),
        layout: Layout | None = None,
        rounds: bool = False,
        planned: bool = False,
        backend: str | None = None,
        keep_unused: bool = False,
    ) -> None:
        leaves, structure = jax.tree.flatten(models)

        def call(leaves: list[Any], *arguments: Any) -> Any:
            return function(jax.tree.unflatten(structure, leaves), *arguments)

        call.__name__ = getattr(function, "func", function).__name__
        graph_options = loop_options(backend) if rounds and not layout else {}
        options: dict[str, Any] = {
            "donate_argnums": [i + 1 for i in donate],
            "keep_unused": keep_unused,
            "compiler_options": compiler_options(backend)
            | (planned_options() if planned else {})
            | graph_options,
        }
        if layout is not None:
            inputs = (jax.tree.leaves(partition_specs(models)), *layout.arguments)
            options["in_shardings"] = shardings(layout.mesh, inputs)
            options["out_shardings"] = shardings(layout.mesh, layout.result)
        lowered = jax.jit(call, **options).lower(leaves, *arguments)
        self.outputs: Any = lowered.out_info
        """The shapes and dtypes of the result, which are known before compilation ends."""
        pool = ThreadPoolExecutor(1)
        self._pending: Any = lowered, pool.submit(lowered.compile)
        pool.shutdown(wait=False)

    def wait(self) -> Any:
        """Wait for the compilation, and return the executable.

        If the background compilation failed, it is retried here, since it may only have lacked
        memory.
        """
        if pending := self._pending:
            lowered, future = pending
            self._compiled = lowered.compile() if future.exception() else future.result()
            self._pending = None
        return self._compiled

    def __call__(self, leaves: list[Any], *arguments: Any) -> Any:
        return self.wait()(leaves, *arguments)
