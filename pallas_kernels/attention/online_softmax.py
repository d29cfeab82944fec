"""An online softmax over blocks of keys, for one thread block.

The keys are the tensor cores' wide operand and the queries their narrow one. So scores and outputs are
held transposed, with a column for each query, and fewer queries take less work. A query's bits do
not depend on the number of queries.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.reference import KEY_BLOCK, MASKED_SCORE
from pallas_kernels.gpu.layouts import ROWS, SLAB, TILE, WGMMA, store_transposed
from pallas_kernels.gpu.pipeline import commit_smem
from pallas_kernels.gpu.tensor_cores import products
from pallas_kernels.mosaic import Launcher, broadcast, load, store

BY_QUERY = WGMMA.reduce(0)
"""The register layout of a vector with one element for each query."""
MANY_QUERIES = 32
"""From this many queries on, the softmax weights are summed in a separate product.

That needs fewer registers, so three thread blocks fit on an SM.
"""


class SoftmaxState(NamedTuple):
    """The running state of the online softmax, held in registers."""

    row_max: Array
    """The running maximum, `[queries]`. It starts finite, so a masked key gets a weight of zero."""
    row_sum: Array
    """The denominator, `[queries]`."""
    out: tuple[Array, ...]
    """The unnormalised output, as a `[64, queries]` array for each 64 elements of the head."""


def for_each_key(x: Array) -> Array:
    return broadcast(x, (TILE, len(x)), 1, WGMMA)


def for_each_query(value: float, count: int) -> Array:
    return plgpu.layout_cast(jnp.full((count,), value, jnp.float32), BY_QUERY)


def _any_row(launch: Launcher, x: Array) -> Array:
    """Return a row of a matrix whose rows are all equal. Each thread takes its own, which is free."""
    if launch.interpret is not None:
        return x[0]
    row = plgpu.ShapeDtypeStruct(x.shape[1:], x.dtype, BY_QUERY)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=row)
    def take(_: Any, x: Any) -> Any:
        layout = BY_QUERY.to_mgpu()
        registers = x.registers.reshape(-1, 2)[:, 0].reshape(layout.registers_shape(row.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return take(x)


def slab_rows(slab: Array) -> Any:
    """Return the slice of a KV block for one slab, which is eight consecutive slots."""
    return pl.ds(pl.multiple_of(slab * ROWS, ROWS), ROWS)


def slab_slots(slab: Array, head: int) -> Array:
    """Return, for each element of a slab, the index of its slot in the KV block."""
    return slab * ROWS + plgpu.broadcasted_iota(jnp.int32, (ROWS, head), 0, layout=SLAB)


def zero_unused(values: Any, live: Array) -> None:
    """Zero a KV block's values from slot `live` on. A zero weight would not cancel a NaN there."""

    @pl.loop(lax.div(live, ROWS), KEY_BLOCK // ROWS)
    def _(slab: Array) -> None:
        rows = values.at[slab_rows(slab)]
        old = load(rows, SLAB)
        rows[...] = jnp.where(slab_slots(slab, old.shape[1]) < live, old, jnp.zeros_like(old))


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The online softmax for one tile of queries: call `begin`, `fold` for each block, `finish`.

    `queries` is a `[queries, head]` buffer in shared memory. `weights` is a `[queries, keys]`
    buffer there, through which a block's softmax weights reach the second matmul.
    """

    launch: Launcher
    queries: Any
    weights: Any
    scale: float

    @property
    def _log2_scale(self) -> float:
        return math.log2(math.e) * self.scale

    def take_queries(self, source: Any, row: Array) -> None:
        """Copy the tile of queries that starts at `row` of `source` into shared memory."""
        self.queries[...] = load(source.at[pl.ds(row, self.queries.shape[0])], SLAB)
        commit_smem(self.launch)

    def begin(self) -> SoftmaxState:
        count, head = self.queries.shape
        zeros = plgpu.layout_cast(jnp.zeros((TILE, count), jnp.float32), WGMMA)
        row_max, row_sum = (for_each_query(value, count) for value in (MASKED_SCORE, 0))
        return SoftmaxState(row_max, row_sum, (zeros,) * (head // TILE))

    def fold(
        self, state: SoftmaxState | None, pair: Any, first: Array, last: Array
    ) -> SoftmaxState:
        """Add one KV block to the running sums. `pair` holds its keys stacked on its values.

        A query attends to the block's slots `first` to `last`, both included. Each limit is a
        scalar for all the queries, or a vector with an element for each. A `state` of None gives
        the same bits as that of `begin`, with less work.
        """
        count, head = self.queries.shape
        slot = plgpu.broadcasted_iota(jnp.int32, (TILE, count), 0, layout=WGMMA)
        first, last = (for_each_key(x) if x.ndim else x for x in (first, last))
        mask = (slot >= first) & (slot <= last)
        (scores,) = products(self.launch, [pair.at[0]], self.queries)
        scores = jnp.where(mask, scores, -jnp.inf)
        new_max = jnp.maximum(MASKED_SCORE if state is None else state.row_max, scores.max(axis=0))
        weights = jnp.exp2((scores - for_each_key(new_max)) * self._log2_scale)
        store_transposed(self.weights, weights)
        commit_smem(self.launch)
        values = [pair.at[1, :, pl.ds(at, TILE)].transpose((1, 0)) for at in range(0, head, TILE)]
        # A product with ones sums the weights, which saves a reduction across lanes and warps.
        ones = plgpu.layout_cast(jnp.ones((TILE, KEY_BLOCK), self.weights.dtype), WGMMA)
        if count >= MANY_QUERIES:
            (sums,) = products(self.launch, [ones], self.weights)
            out = products(self.launch, values, self.weights)
        else:
            *out, sums = products(self.launch, [*values, ones], self.weights)
        row_sum = _any_row(self.launch, sums)
        if state is not None:
            rescale = jnp.exp2((state.row_max - new_max) * self._log2_scale)
            row_sum = state.row_sum * rescale + row_sum
            out = [a * for_each_key(rescale) + b for a, b in zip(state.out, out, strict=True)]
        return SoftmaxState(new_max, row_sum, tuple(out))

    def normalised(self, state: SoftmaxState) -> tuple[list[Array], Array]:
        """Return each query's result, arranged as `state.out` is, and its log-sum-exp in base 2."""
        row_sum = jnp.maximum(state.row_sum, 1)  # below 1 only if every key was masked
        normaliser = for_each_key(1 / row_sum)
        # Without the maximum, some kernels would fuse the product into the sum, and others not.
        lse = jnp.maximum(state.row_max * self._log2_scale, MASKED_SCORE) + jnp.log2(row_sum)
        return [out * normaliser for out in state.out], lse

    def finish(self, state: SoftmaxState, results_ref: Any, lse_ref: Any) -> None:
        results, lse = self.normalised(state)
        for chunk, result in enumerate(results):
            store_transposed(results_ref.at[:, pl.ds(chunk * TILE, TILE)], result)
        store(lse_ref, lse)

    def skip(self, lse: Any) -> None:
        """Mark a split as empty, so that the merge ignores its unwritten results."""
        store(lse, for_each_query(MASKED_SCORE, lse.shape[0]))
