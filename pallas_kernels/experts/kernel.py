"""The grouped matmul: the ordinary matmul kernels, with an expert for each row tile.

A thread block reads only its own expert's panel, and one of an idle tile returns at once. The experts
give enough blocks, so there is no split-K, and a row's sum does not depend on the tile's size.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch_invariant import round_to
from pallas_kernels.experts.mxfp4_kernel import mxfp4_matmul
from pallas_kernels.gpu.groups import Groups
from pallas_kernels.matmul.kernel import plain_matmul
from pallas_kernels.matmul.quantised_kernel import quantised_matmul
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher
from pallas_kernels.quantised import Matrix, Mxfp4, QuantisedMatrix


def _format(weight: Matrix) -> type:
    return type(weight.segments[0] if isinstance(weight, QuantisedMatrix) else weight)


def _product(launch: Launcher, x: Array, weight: Matrix, groups: Groups) -> Array:
    if not isinstance(weight, QuantisedMatrix):
        return plain_matmul(launch, x, [weight], False, groups=groups)
    if isinstance(weight.segments[0], Mxfp4):
        return mxfp4_matmul(launch, x, weight.segments[0], groups)
    return quantised_matmul(launch, x, weight.segments, False, groups)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames=("launch", "size", "count"))
def grouped_matmul(
    launch: Launcher, x: Array, weight: Matrix, *, tiles: Array, size: int, count: int
) -> Array:
    """See `pallas_kernels.experts.reference.grouped_matmul`."""
    return _product(launch, x, weight, Groups(tiles, size, count))


@functools.partial(jax.jit, static_argnames=("launch", "size", "count"))
def grouped_gated_matmul(
    launch: Launcher, x: Array, gate: Matrix, up: Matrix, *, tiles: Array, size: int, count: int
) -> Array:
    """See `pallas_kernels.experts.reference.grouped_gated_matmul`."""
    groups = Groups(tiles, size, count)
    if not isinstance(gate, QuantisedMatrix) and not isinstance(up, QuantisedMatrix):
        return plain_matmul(launch, x, [gate, up], False, groups=groups)[0]
    if _format(gate) is not _format(up) or _format(gate) is Mxfp4:
        halves = [_product(launch, x, weight, groups)[0] for weight in (gate, up)]
    else:  # one launch for both
        both = QuantisedMatrix(gate.segments + up.segments, gate.shape)  # type: ignore[union-attr]
        halves = jnp.split(_product(launch, x, both, groups)[0], 2, axis=1)
    return round_to(swiglu(*halves), x.dtype)
