"""The main loop of the matmuls that dequantise their weights in registers."""

from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import Launcher
from pallas_kernels.sm90.layouts import SWIZZLED, TILE

STAGES = 2


def _wgmma(launch: Launcher, total: Any, wide: Array, narrow: Any) -> None:
    """Run wgmma with its wide operand in registers.

    The interpreter can only read that operand from memory, so there it goes through shared memory.
    """
    if launch.interpret is None:
        return plgpu.wgmma(total, wide, narrow)

    def staged(ref: Any) -> None:
        ref[...] = wide
        plgpu.wgmma(total, ref, narrow)

    return pl.run_scoped(staged, plgpu.SMEM(wide.shape, wide.dtype, transforms=SWIZZLED))


def pipelined_product(
    launch: Launcher,
    steps: int,
    x_smem: Any,
    fetch: Callable[[Any, Any], None],
    unpack: Callable[[Array, Array], Array],
) -> Array:
    """Sum the products of `steps` tiles of weights with the activations, into `[TILE, rows]`.

    Args:
        x_smem: The activations in shared memory, `[stages, rows, columns]`.
        fetch: `fetch(step, slot)` starts to copy a step's weights and activations into a slot.
        unpack: `unpack(step, slot)` waits for those copies, and returns the dequantised weights.
    """
    stages, rows, _ = x_smem.shape

    def accumulate(total: Any) -> Array:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            slot = lax.rem(step, stages)
            _wgmma(launch, total, unpack(step, slot), x_smem.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(0)
            if stages < steps:
                plgpu.commit_smem()  # every warp has read the slot before a copy overwrites it
                pl.when(step + stages < steps)(lambda: fetch(step + stages, slot))

        return total[...]

    for step in range(stages):
        fetch(step, step)
    return pl.run_scoped(accumulate, plgpu.ACC((TILE, rows), jnp.float32))
