"""Linear layers, embedding lookups, and reshaping to and from the kernels' flat rows."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.parallel.collectives import LocalShard
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import pad_axis, sum_partials
from pallas_kernels.device import gather_rows
from pallas_kernels.quantised import Matrix


def lookup(table: Array | LocalShard, ids: Array) -> Array:
    """Return `table[ids]` without reading the other rows. The table may be vocabulary-parallel."""
    return (
        table.rows(ids, gather_rows) if isinstance(table, LocalShard) else gather_rows(table, ids)
    )


def linear(kernels: Kernels, x: Array, weight: Matrix, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias` over the last axis, in float32. The bias may be one for each row."""
    out = sum_partials(kernels.matmul(x.reshape(-1, x.shape[-1]), weight))
    if bias is not None:
        out = out + jnp.atleast_2d(bias.astype(jnp.float32))
    # A grouped matmul can return more rows than it takes.
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], -1)


def add_bias(partials: Array, bias: nnx.Param | Array | None) -> Array:
    """Add a bias to a matmul's split-K partial sums, which leaves a single one.

    The splits are added first, because for many rows the matmul has already done so.
    """
    if bias is None:
        return partials
    return (sum_partials(partials) + jnp.atleast_2d(bias[...].astype(jnp.float32)))[None]


def flatten_rows(kernels: Kernels, x: Array, axes: int) -> Array:
    """Merge the first `axes` axes into one axis of rows, padded to `kernels.row_multiple`."""
    return pad_axis(x.reshape(-1, *x.shape[axes:]), 0, kernels.row_multiple)


def unflatten_rows(x: Array, shape: tuple[int, ...]) -> Array:
    """Undo `flatten_rows` on the second-last axis: drop the padding, and restore `shape`."""
    return x[..., : math.prod(shape), :].reshape(*x.shape[:-2], *shape, x.shape[-1])
