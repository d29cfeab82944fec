"""Helpers that all the Mosaic GPU kernels use to load, store, broadcast and launch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.instruction_sets import HOPPER_SET, InstructionSet


def row_layout(width: int) -> Any:
    """Return the register layout for a vector of `width` elements, which is a multiple of 64."""
    for vector in (4, 2, 1):
        if width % (128 * vector) == 0:
            return plgpu.Layout.WG_STRIDED((width,), vector)
    return plgpu.Layout.WGMMA.reduce(1)


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def broadcast(vector: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    """Broadcast a vector to a matrix of this shape and layout. The vector lies along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def load_sum(ref: Any, layout: Any) -> Array:
    """Load `ref` and sum its first axis in order, as for the partial sums of a split-K matmul."""
    terms = [load(ref.at[split], layout) for split in range(ref.shape[0])]
    return functools.reduce(jnp.add, terms)


def store(ref: Any, value: Array) -> None:
    """Store with any access pattern. From jax 0.12, plain assignment refuses an inefficient one."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def as_index(condition: Array) -> Array:
    """Turn a boolean into 0 or 1.

    For each cast from a boolean, the one in `lax.cond` included, Mosaic starts a process that asks the
    assembler for its version. A model's kernels have about ninety, which would slow every start-up.
    """
    return lax.select(condition, jnp.int32(1), jnp.int32(0))


def when(condition: Array | bool) -> Callable[[Callable[[], Any]], None]:
    """Like `pl.when`, but faster to lower. See `as_index`."""
    if isinstance(condition, bool):
        return pl.when(condition)
    return lambda body: lax.switch(as_index(condition), [lambda: None, body])


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Launches kernels on the GPU or, given `plgpu.InterpretGPUParams`, in the CPU interpreter."""

    interpret: Any = None
    instructions: InstructionSet = HOPPER_SET

    def __call__(
        self,
        body: Callable[..., None],
        name: str,
        reduced: int = 16,
        approximate: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """Turn `body` into a kernel that can be called on arrays.

        Kernels are lowered with lane semantics, which takes every layout as written. The default
        semantics infers layouts, and for a buffer that is copied a few rows at a time, jax 0.11.2
        infers swizzled tiles of under 8 rows. Attention is then wrong on the GPU, though right in
        the interpreter.

        Args:
            reduced: The most columns of a wgmma result that the kernel reduces at once. This sizes
                the shared memory for reductions across warps.
            approximate: Use the hardware's exponential and logarithm, good to about 22 bits.
            options: The other arguments of `plgpu.kernel`, which must include `grid`.
        """
        if max(options["grid"][:-1], default=0) > 65535:  # only the last axis may be longer
            raise ValueError(f"The {name} kernel's grid {options['grid']} is beyond CUDA's limit.")
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=approximate,
            reduction_scratch_bytes=128 * max(reduced, 16),
        )
        return plgpu.kernel(
            body, interpret=self.interpret, kernel_name=name, compiler_params=params, **options
        )
