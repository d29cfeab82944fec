"""Batch-invariant arithmetic between the layers: elementwise functions and sums."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxspec.errors import PlanError
from jaxspec.runtime.devices import on_cpu
from pallas_kernels import batch_invariant
from pallas_kernels.batch_invariant import no_fma, pad_axis

SCOPE = "batch_invariant"
"""The name scope by which `check_target` tells this package's operations from the author's."""
_TILE = 1024

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def invariant(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark the operations of `function` as batch-invariant."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.named_scope(SCOPE):
            return function(*arguments, **options)

    return call


def elementwise(function: Callable[..., Array], *arrays: ArrayLike) -> Array:
    """Apply an elementwise function, such as an activation, with the same rounding at every shape.

    XLA rounds a formula differently according to its shape and the operations fused with it. Here the
    formula is compiled apart from those, and runs on pieces of a fixed size. The arrays are broadcast
    together and cast to float32. Pass every array that `function` reads as an argument.

    Example:
        >>> elementwise(lambda gate, up: jax.nn.silu(gate) * up, gate, up)
    """
    if not callable(function) or not arrays:
        raise PlanError("elementwise takes a function and then its arrays: elementwise(gelu, x).")
    wide = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in arrays))
    tiles = [pad_axis(x.ravel(), 0, 2 * _TILE).reshape(-1, _TILE) for x in wide]

    def apply(parts: list[Array]) -> Array:
        out = function(*parts)
        if getattr(out, "shape", None) != parts[0].shape:
            raise PlanError(
                "The function given to elementwise changed the shape of its arguments. Return one "
                "array, with one result for each element."
            )
        return out.astype(jnp.float32)

    if on_cpu():
        # jax 0.10 fuses through a barrier there, but not into a loop of at least two steps.
        out = lax.map(apply, tiles)
    else:
        out = lax.optimization_barrier(apply(lax.optimization_barrier(tiles)))
    return out.ravel()[: wide[0].size].reshape(wide[0].shape)


@invariant
def ordered_sum(x: Array) -> Array:
    """Sum over the last axis in float32, in an order that does not depend on the other axes."""
    return batch_invariant.ordered_sum(no_fma(x.astype(jnp.float32)))
