"""A hint that keeps a stream of weights or keys from flushing the L2 cache.

The small kernels between the matmuls are bound by latency, and are faster if their code and their inputs
are still in that cache.
"""

from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.mosaic import Launcher

_POLICY = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"


def evict_first(launch: Launcher) -> None:
    """Have the L2 cache drop the data of the latest TMA copy before any other.

    Pallas has no argument for this, so the hint is added to the instruction that it has just emitted.
    """
    if launch.interpret is not None or not launch.instructions.tma:
        return

    @plgpu.inline_mgpu()
    def add_hint(_: Any) -> None:
        emitted = list(ir.InsertionPoint.current.block.operations)
        *_, copy = (
            x for x in emitted if isinstance(x, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp)
        )
        with ir.InsertionPoint(copy):
            policy: Any = llvm.inline_asm(ir.IntegerType.get_signless(64), [], _POLICY, "=l")
            places = copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar
            nvvm.cp_async_bulk_tensor_shared_cluster_global(
                *places, [], l2_cache_hint=policy, predicate=copy.predicate
            )
        copy.erase()

    add_hint()
