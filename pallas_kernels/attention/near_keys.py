"""Attention to the near keys, with a thread block for each tree node and KV head."""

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


def attend_near(
    block: Block, near: Near, out: Partial, pipeline: Pipeline, node: Array, group: int
) -> None:
    """Attend one node's queries to its near keys.

    The node's window is copied from the KV cache, and its uncommitted slots are overwritten with
    the keys and values on the node's path.
    """
    start, first, last, committed = (near.spans[node, field] for field in range(4))
    ancestors = _ancestors(block.launch)(near.new_kv, block.kv_head, near.path.at[node], committed)
    queries, head = out.results.shape[-2:]
    # If a KV block takes most of the shared memory, the queries go eight at a time.
    count = ROWS if 8 * KEY_BLOCK * head > block.launch.instructions.smem_bytes else queries

    def work(softmax: Softmax, kv_smem: Any, *buffers: Any) -> None:
        kv = kv_smem.at[0]
        for half in (0, MAX_PATH):  # the window may span two pages
            block.fetch(block.batch, start + half, kv.at[:, pl.ds(half, MAX_PATH)], pipeline, 0)
        ancestors.fetch(pipeline, buffers)
        source = block.queries.at[block.kv_head]
        softmax.take_queries(source, node * group)
        pipeline.wait(0, step=0, steps=1)
        slabs = ancestors.lowest, lax.div(last, ROWS) + 1
        pl.loop(*slabs)(lambda slab: ancestors.place(kv, slab, buffers))
        zero_unused(kv.at[1], last + 1)
        commit_smem(block.launch)
        for done in range(0, queries, count):
            if done:
                softmax.take_queries(source, node * group + done)
            state = softmax.fold(softmax.begin(), kv, first, last)
            softmax.finish(state, *(ref.at[block.kv_head, node, pl.ds(done, count)] for ref in out))

    block.with_softmax(count, 1, work, *ancestors.scratch)
