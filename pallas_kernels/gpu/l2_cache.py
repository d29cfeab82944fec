"""A hint that keeps a stream of weights or keys from flushing the L2 cache.

The small kernels between the matmuls are bound by latency, and are faster if their code and their inputs
are still in that cache. Pallas has no argument for the hint, so it is added to an instruction that Pallas
has already emitted. That is an NVVM operation in jax 0.11, and inline PTX in jax 0.12.
"""

from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.mosaic import Launcher

_POLICY = "createpolicy.fractional.L2::evict_first.b64 {}, 1.0;"
_COPY_SUFFIX = ".global.mbarrier::complete_tx::bytes"


def _hint_operation(copy: Any) -> None:
    with ir.InsertionPoint(copy):
        policy: Any = llvm.inline_asm(
            ir.IntegerType.get_signless(64), [], _POLICY.format("$0"), "=l"
        )
        places = copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            *places, [], l2_cache_hint=policy, predicate=copy.predicate
        )
    copy.erase()


def _hint_ptx(copy: Any) -> None:
    text = copy.asm_string.value.replace(_COPY_SUFFIX, f"{_COPY_SUFFIX}.L2::cache_hint")
    lines = ".reg .b64 policy;", _POLICY.format("policy"), text.replace(";", ", policy;")
    copy.asm_string = ir.StringAttr.get(f"{{ {' '.join(lines)} }}")


def evict_first(launch: Launcher) -> None:
    """Call this straight after a TMA copy, to have the L2 cache drop that copy's data before any other."""
    if launch.interpret is not None or not launch.instructions.tma:
        return

    @plgpu.inline_mgpu()
    def add_hint(_: Any) -> None:
        for emitted in reversed(list(ir.InsertionPoint.current.block.operations)):
            if isinstance(emitted, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):
                return _hint_operation(emitted)
            if isinstance(emitted, llvm.InlineAsmOp) and _COPY_SUFFIX in emitted.asm_string.value:
                return _hint_ptx(emitted)
        raise NotImplementedError(
            "This version of jax emits a copy that the kernels do not know. Install an older one."
        )

    add_hint()
