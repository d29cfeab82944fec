"""Two ways to put a tree node's uncommitted keys and values into their slots of a KV block.

Both take the block, `kv`, after its committed part has arrived, and overwrite it a slab at a time.
Slots after the node's own may hold anything afterwards.
"""

from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.online_softmax import slab_rows, slab_slots
from pallas_kernels.batch_invariant import round_up
from pallas_kernels.gpu.layouts import ROWS, SLAB
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import broadcast, load

MAX_COPY_WIDTH = 256
"""The most elements that TMA copies along one axis."""


class _Ancestors:
    """A node's path.

    Args:
        new_kv: The uncommitted keys and values, `[2, kv_heads, new_rows, head]`.
        path: The rows of `new_kv` on the path.
        committed: The slot of the path's first row.
    """

    def __init__(self, new_kv: Any, kv_head: Array, path: Any, committed: Array) -> None:
        self.new_kv, self.kv_head, self.path, self.committed = new_kv, kv_head, path, committed
        self.lowest = lax.div(committed, ROWS)


class CopiedAncestors(_Ancestors):
    """Copies the path into shared memory while the KV block arrives. This is the faster way."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        (length,), head = self.path.shape, self.new_kv.shape[-1]
        self.rows, self.width = (
            [self.path[step] for step in range(length)],
            min(head, MAX_COPY_WIDTH),
        )
        self.pieces = [pl.ds(start, self.width) for start in range(0, head, self.width)]

    @staticmethod
    def scratch(paths: Any, new_kv: Any) -> list[Any]:
        length, head = paths.shape[-1], new_kv.shape[-1]
        shape = (round_up(length + ROWS - 1, ROWS), 2, min(head, MAX_COPY_WIDTH))
        return [plgpu.SMEM(shape, new_kv.dtype)] * pl.cdiv(head, MAX_COPY_WIDTH)

    @staticmethod
    def count_copies(length: int, head: int) -> int:
        return length * pl.cdiv(head, MAX_COPY_WIDTH)

    def fetch(self, pipeline: Pipeline, buffers: Any) -> None:
        for piece, buffer in zip(self.pieces, buffers, strict=True):
            for step, row in enumerate(self.rows):
                place = buffer.at[lax.rem(self.committed, ROWS) + step]
                pipeline.copy(self.new_kv.at[:, self.kv_head, row, piece], place, 0)

    def place(self, kv: Any, slab: Array, buffers: Any) -> None:
        for piece, buffer in zip(self.pieces, buffers, strict=True):
            for which in range(2):
                rows = kv.at[which, slab_rows(slab), piece]
                new_kv = load(buffer.at[slab_rows(slab - self.lowest), which], SLAB)
                is_cached = slab_slots(slab, self.width) < self.committed
                rows[...] = jnp.where(is_cached, load(rows, SLAB), new_kv)


class LoadedAncestors(_Ancestors):
    """Loads the path straight into registers, which needs neither TMA nor more shared memory."""

    @staticmethod
    def scratch(paths: Any, new_kv: Any) -> list[Any]:
        return []

    @staticmethod
    def count_copies(length: int, head: int) -> int:
        return 0

    def fetch(self, pipeline: Pipeline, buffers: Any) -> None:
        """Nothing is fetched ahead."""

    def place(self, kv: Any, slab: Array, buffers: Any) -> None:
        (length,), head = self.path.shape, self.new_kv.shape[-1]
        first = jnp.maximum(slab * ROWS - self.committed, 0)
        steps = [jnp.minimum(first + offset, length - 1) for offset in range(min(ROWS, length))]
        rows, slots = [self.path[step] for step in steps], slab_slots(slab, head)
        pair = [load(kv.at[which, slab_rows(slab)], SLAB) for which in range(2)]
        for step, row in zip(steps, rows, strict=True):
            for which in range(2):
                new = load(self.new_kv.at[which, self.kv_head, row], SLAB.reduce(0))
                new = broadcast(new, slots.shape, 1, SLAB)
                pair[which] = jnp.where(slots == self.committed + step, new, pair[which])
        for which in range(2):
            kv[which, slab_rows(slab)] = pair[which]
