"""Attention to the near keys, with a thread block for each tree node and KV head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
from jax import Array, lax

from pallas_kernels.attention.ancestors import CopiedAncestors, LoadedAncestors
from pallas_kernels.attention.merge_kernel import Partial
from pallas_kernels.attention.online_softmax import Softmax, zero_unused
from pallas_kernels.attention.reference import KEY_BLOCK, MAX_PATH
from pallas_kernels.attention.thread_block import Block
from pallas_kernels.gpu.layouts import ROWS
from pallas_kernels.gpu.pipeline import Pipeline, commit_smem
from pallas_kernels.mosaic import Launcher


class Near(NamedTuple):
    """The inputs for the near keys: the window of 64 positions that each node reads on its own."""

    spans: Array  # [rows, 4]: the window's start, then first, last and committed relative to it
    path: Array  # [rows, path]
    new_kv: Array  # [2, kv_heads, new_rows, head]


def _ancestors(launch: Launcher) -> type[CopiedAncestors | LoadedAncestors]:
    return CopiedAncestors if launch.instructions.wgmma else LoadedAncestors


def near_pipeline(launch: Launcher, near: Near) -> Pipeline:
    """Return a pipeline of one stage, for the window's four copies and those of the ancestors."""
    ancestors = _ancestors(launch).count_copies(near.path.shape[1], near.new_kv.shape[-1])
    return Pipeline(launch, 1, copies=4 + ancestors)


def window_scratch(launch: Launcher, near: Near) -> list[Any]:
    """Return the scratch types of a `Window`'s `buffers`."""
    return _ancestors(launch).scratch(near.path, near.new_kv)


class Window:
    """One node's near keys on their way into shared memory. The constructor starts the copies.

    The window is copied from the KV cache into the KV block `kv`, and its uncommitted slots are
    overwritten with the keys and values on the node's path. `buffers` are those of `window_scratch`.
    """

    def __init__(
        self, block: Block, near: Near, pipeline: Pipeline, node: Array, kv: Any, buffers: Any
    ) -> None:
        start, self.first, self.last, committed = (near.spans[node, field] for field in range(4))
        path = near.new_kv, block.kv_head, near.path.at[node], committed
        self._ancestors, self._pipeline = _ancestors(block.launch)(*path), pipeline
        self._kv, self._buffers = kv, buffers
        self.new_slabs = self._ancestors.lowest, lax.div(self.last, ROWS) + 1
        """The range of the slabs that hold uncommitted slots."""
        for half in (0, MAX_PATH):  # the window may span two pages
            block.fetch(block.batch, start + half, kv.at[:, pl.ds(half, MAX_PATH)], pipeline, 0)
        self._ancestors.fetch(pipeline, buffers)

    def assemble(self) -> None:
        """Wait for the copies, and put the path in its place. The caller commits these writes."""
        self._pipeline.wait(0, step=0, steps=1)
        pl.loop(*self.new_slabs)(lambda slab: self._ancestors.place(self._kv, slab, self._buffers))
        zero_unused(self._kv.at[1], self.last + 1)


def attend_near(
    block: Block,
    near: Near,
    out: Partial,
    pipelines: Sequence[Pipeline],
    task: Array,
    nodes: int,
    group: int,
) -> None:
    """Attend the queries of the sequence's node `task` to its near keys."""
    node = block.batch * nodes + task
    queries, head = out.results.shape[-2:]
    # If a KV block takes most of the shared memory, the queries go eight at a time.
    count = ROWS if 8 * KEY_BLOCK * head > block.launch.instructions.smem_bytes else queries

    def work(softmax: Softmax, kv_smem: Any, *buffers: Any) -> None:
        kv, source = kv_smem.at[0], block.queries.at[block.kv_head]
        window = Window(block, near, pipelines[0], node, kv, buffers)
        softmax.take_queries(source, node * group)
        window.assemble()
        commit_smem(block.launch)
        for done in range(0, queries, count):
            if done:
                softmax.take_queries(source, node * group + done)
            state = softmax.fold(None, kv, window.first, window.last)
            softmax.finish(state, *(ref.at[block.kv_head, node, pl.ds(done, count)] for ref in out))

    block.with_softmax(count, 1, work, *window_scratch(block.launch, near))
