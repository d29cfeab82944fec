"""Asynchronous copies into shared memory, through TMA or, before Hopper, through `cp.async`.

`plgpu.emit_pipeline` also hides that difference. But it cannot start one loop's copies while the
loop before is still storing its result, or choose among several weights at run time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import Array, lax

from pallas_kernels.gpu.l2_cache import evict_first
from pallas_kernels.gpu.layouts import ROWS, SLAB
from pallas_kernels.mosaic import Launcher, load, store, when


def commit_smem(launch: Launcher) -> None:
    """Order this block's accesses to shared memory before those of wgmma and TMA, if it uses them."""
    if launch.instructions.tma:
        plgpu.commit_smem()


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A ring of `stages` slots in shared memory. Step `i` of a loop reads slot `i % stages`.

    Give `barriers` to the kernel as scratch, and pass what it receives for them to `bind`.
    """

    launch: Launcher
    stages: int
    copies: int
    """How many calls of `copy` fill a slot."""
    others: int = 0
    """How many calls of `copy_activations` and `copy_any` do."""
    ready: Any = None

    @property
    def barriers(self) -> Any:
        if not self.launch.instructions.tma:
            return None
        return plgpu.Barrier(num_arrivals=self.copies + self.others, num_barriers=self.stages)

    def bind(self, ready: Any) -> "Pipeline":
        return dataclasses.replace(self, ready=ready)

    def slot(self, step: Array) -> Array:
        return lax.rem(step, self.stages)

    def copy(self, source: Any, destination: Any, slot: Any) -> None:
        """Start a copy of a multiple of 32 rows, all within their array, into a swizzled buffer of `slot`."""
        if self.launch.instructions.tma:
            plgpu.copy_gmem_to_smem(source, destination, self.ready.at[slot])
        else:
            in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            plgpu.copy_gmem_to_smem(source, destination, oob_mode=in_bounds)

    def stream(self, source: Any, destination: Any, slot: Any) -> None:
        """Like `copy`, for weights or keys, which the L2 cache need not keep for a later kernel."""
        self.copy(source, destination, slot)
        evict_first(self.launch)

    def copy_activations(self, source: Any, destination: Any, slot: Any) -> None:
        """Like `copy`, for any multiple of 8 rows. `cp.async` needs an equal share for each warp."""
        rows, columns = destination.shape
        if rows * columns % (4 * ROWS * 64) == 0:
            self.copy(source, destination, slot)
        else:
            self.copy_any(source, destination, slot, SLAB)

    def copy_any(self, source: Any, destination: Any, slot: Any, layout: Any) -> None:
        """Like `copy`, for any buffer. Without TMA, the values go through registers in `layout`.

        That is synchronous. But for a buffer with no swizzle, Mosaic's `cp.async` would ignore the
        source's strides.
        """
        if self.launch.instructions.tma:
            self.copy(source, destination, slot)
        else:
            store(destination, load(source, layout))

    def wait(self, slot: Any, step: Any, steps: Any) -> None:
        """Wait until the copies of `step`, one of `steps` in all, have arrived in `slot`."""
        if self.launch.instructions.tma:
            plgpu.barrier_wait(self.ready.at[slot])
        elif self.stages == 1:
            plgpu.wait_gmem_to_smem(0)
        else:  # `cp.async` waits for all but a constant number of the latest copies, so `others` is left out
            later = (self.stages - 1) * self.copies
            when(step + self.stages <= steps)(lambda: plgpu.wait_gmem_to_smem(later))
            when(step + self.stages > steps)(lambda: plgpu.wait_gmem_to_smem(0))

    def refill(self, step: Array, steps: Any, fetch: Callable[[Array], None], loaded: bool) -> None:
        """Give the slot of `step` to its next step. `loaded` says that it was read into registers."""
        if loaded:
            commit_smem(self.launch)
        when(step + self.stages < steps)(lambda: fetch(step + self.stages))
