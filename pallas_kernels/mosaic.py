"""What the Mosaic GPU kernels share: layouts, and the way they are launched."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax


def row_layout(width: int) -> Any:
    """Registers for one row, whose width is a multiple of 64."""
    for vector in (4, 2, 1):
        if width % (128 * vector) == 0:
            return plgpu.Layout.WG_STRIDED((width,), vector)
    return plgpu.Layout.WGMMA.reduce(1)


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def broadcast(vector: Array, shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    """A matrix of this shape and layout, along whose `axis` the vector lies."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def load_sum(ref: Any, layout: Any) -> Array:
    """The sum over the first axis, first to last, such as of a split matmul's parts."""
    return functools.reduce(
        jnp.add, [load(ref.at[partial], layout) for partial in range(ref.shape[0])]
    )


def store(ref: Any, value: Array) -> None:
    """Store with any access pattern. From jax 0.12, plain assignment refuses an imperfect one."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Launches kernels on the GPU or, given `plgpu.InterpretGPUParams`, in the CPU interpreter."""

    interpret: Any = None

    def __call__(
        self,
        body: Callable[..., None],
        name: str,
        reduced: int = 16,
        approximate: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """`reduced` is the most columns of a wgmma product that are summed at once.

        With `approximate`, exponentials and logarithms are the hardware's, good to about 22 bits.
        """
        if max(options["grid"][:-1], default=0) > 65535:  # only the last axis may be longer
            raise ValueError(f"The {name} kernel's grid {options['grid']} is beyond CUDA's limit.")
        # Lane semantics takes every layout as written. The default infers them, and for a buffer
        # that is copied a few rows at a time jax 0.11.2 infers swizzled tiles of under 8 rows.
        # Attention then went wrong on the GPU, but not in the interpreter.
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=approximate,
            reduction_scratch_bytes=128 * max(reduced, 16),
        )
        return plgpu.kernel(
            body, interpret=self.interpret, kernel_name=name, compiler_params=params, **options
        )
