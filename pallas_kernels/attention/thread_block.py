"""What a thread block of the attention kernel needs for any keys: its copies and its shared memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.online_softmax import (
    Softmax,
)
from pallas_kernels.attention.reference import (
    KEY_BLOCK,
    locate,
)
from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.gpu.layouts import (
    SWIZZLED,
)
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import Launcher


def by_tile(x: Array, group: int, count: int, filler: int) -> Array:
    """Turn a table `[batch, nodes]` into one with an entry for each query, `[batch, tiles, count]`."""
    return pad_axis(jnp.repeat(x, group, axis=1), 1, count, filler).reshape(len(x), -1, count)


@dataclasses.dataclass(frozen=True)
class Block:
    """One thread block's view of the kernel's arrays."""

    queries: Any
    cache: Any
    pages: Any
    launch: Launcher
    layer: Array
    kv_head: Array
    batch: Array
    scale: float
    is_prefill: bool
    """Whether the queries are a prompt's, whose many tiles all read the same keys from the L2 cache."""

    def fetch(
        self, sequence: Array, start: Array, pair: Any, pipeline: Pipeline, stage: Any
    ) -> None:
        """Start copying keys and values from position `start` on, until `pair` is full.

        They must lie within one page. This makes two copies for that stage of the pipeline.
        """
        count, copy = pair.shape[1], pipeline.copy if self.is_prefill else pipeline.stream
        page, slot = locate(self.cache, self.pages, sequence, start)
        for which in range(2):
            source = self.cache.at[self.layer, which, page, self.kv_head]
            rows = source.at[pl.ds(pl.multiple_of(slot, count), count)]
            copy(rows, pair.at[which], stage)

    def with_softmax(self, count: int, stages: int, work: Callable[..., None], *more: Any) -> None:
        """Allocate shared memory for `count` queries, and call `work`.

        `work` receives the `Softmax`, a buffer for `stages` KV blocks, and a buffer for each
        scratch type in `more`. It starts its copies first, and loads the queries while they arrive.
        """
        head = self.cache.shape[-1]

        def scoped(queries: Any, weights: Any, *rest: Any) -> None:
            work(Softmax(self.launch, queries, weights, self.scale), *rest)

        shapes = ((count, head), (count, KEY_BLOCK), (stages, 2, KEY_BLOCK, head))
        buffers = [plgpu.SMEM(shape, self.cache.dtype, transforms=SWIZZLED) for shape in shapes]
        pl.run_scoped(scoped, *buffers, *more)
