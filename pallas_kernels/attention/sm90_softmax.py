"""An online softmax over blocks of keys, for one thread block on Hopper.

The keys are wgmma's 64-row operand and the queries its narrow one, so every value here is
transposed, and the work shrinks with the number of queries. A query's bits do not depend on it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.reference import KEY_BLOCK, MASKED_SCORE
from pallas_kernels.mosaic import broadcast, load, store
from pallas_kernels.sm90.layouts import ROWS, SLAB, TILE, WGMMA, store_transposed

BY_QUERY = WGMMA.reduce(0)


class Sums(NamedTuple):
    peak: Array  # [queries]: finite even before any key, so that a masked one weighs zero
    mass: Array  # [keys, queries]: a sum over the keys crosses warps, so it waits for the end
    out: tuple[Array, ...]  # [64 elements of the head, queries] each


def _for_each_key(x: Array) -> Array:
    return broadcast(x, (TILE, len(x)), 1, WGMMA)


def _for_each_query(value: float, count: int) -> Array:
    return plgpu.layout_cast(jnp.full((count,), value, jnp.float32), BY_QUERY)


def slab_rows(slab: Array) -> Any:
    return pl.ds(pl.multiple_of(slab * ROWS, ROWS), ROWS)


def slab_slots(slab: Array, head: int) -> Array:
    return slab * ROWS + plgpu.broadcasted_iota(jnp.int32, (ROWS, head), 0, layout=SLAB)


def clear_dead(values: Any, live: Array) -> None:
    """Zero a block's values from slot `live` on. A zero weight would not cancel a NaN there."""

    @pl.loop(lax.div(live, ROWS), KEY_BLOCK // ROWS)
    def _(slab: Array) -> None:
        rows = values.at[slab_rows(slab)]
        old = load(rows, SLAB)
        rows[...] = jnp.where(slab_slots(slab, old.shape[1]) < live, old, jnp.zeros_like(old))


@dataclasses.dataclass(frozen=True)
class Softmax:
    """Two buffers in shared memory: `[queries, head]` and `[queries, keys]`."""

    queries: Any
    weights: Any
    scale: float

    @property
    def _log2_scale(self) -> float:
        return math.log2(math.e) * self.scale

    def take_queries(self, source: Any, row: Array) -> None:
        self.queries[...] = load(source.at[pl.ds(row, self.queries.shape[0])], SLAB)
        plgpu.commit_smem()

    def begin(self) -> Sums:
        count, head = self.queries.shape
        zeros = plgpu.layout_cast(jnp.zeros((TILE, count), jnp.float32), WGMMA)
        return Sums(_for_each_query(MASKED_SCORE, count), zeros, (zeros,) * (head // TILE))

    def fold(self, sums: Sums, pair: Any, first: Array, last: Array) -> Sums:
        """Add a block of keys, of which a query sees the slots `first` to `last`: its own, or shared."""
        shape = sums.mass.shape
        accumulator = plgpu.ACC(shape, jnp.float32)

        def score(total: Any) -> Array:
            plgpu.wgmma(total, pair.at[0], self.queries.transpose((1, 0)))
            return total[...]

        def mix(*totals: Any) -> list[Array]:
            for chunk, total in enumerate(totals):
                values = pair.at[1, :, pl.ds(chunk * TILE, TILE)]
                plgpu.wgmma(total, values.transpose((1, 0)), self.weights.transpose((1, 0)))
            return [total[...] for total in totals]

        slot = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=WGMMA)
        first, last = (_for_each_key(x) if x.ndim else x for x in (first, last))
        seen = (slot >= first) & (slot <= last)
        scores = jnp.where(seen, pl.run_scoped(score, accumulator), -jnp.inf)
        peak = jnp.maximum(sums.peak, scores.max(axis=0))
        weights = jnp.exp2((scores - _for_each_key(peak)) * self._log2_scale)
        decay = _for_each_key(jnp.exp2((sums.peak - peak) * self._log2_scale))
        store_transposed(self.weights, weights)
        plgpu.commit_smem()
        mixed = pl.run_scoped(mix, *[accumulator] * len(sums.out))
        out = tuple(old * decay + new for old, new in zip(sums.out, mixed, strict=True))
        return Sums(peak, sums.mass * decay + weights, out)

    def finish(self, sums: Sums, results: Any, lse: Any) -> None:
        """Store each query's result, and the base-2 logarithm of its mass."""
        mass = jnp.maximum(sums.mass.sum(axis=0), 1)  # at least 1 already, unless it saw no key
        share = _for_each_key(1 / mass)
        for chunk, out in enumerate(sums.out):
            store_transposed(results.at[:, pl.ds(chunk * TILE, TILE)], out * share)
        store(lse, sums.peak * self._log2_scale + jnp.log2(mass))

    def skip(self, lse: Any) -> None:
        """Give every query no mass. The results are then never read as numbers."""
        store(lse, _for_each_query(MASKED_SCORE, lse.shape[0]))
