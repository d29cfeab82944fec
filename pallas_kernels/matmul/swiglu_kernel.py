"""The kernel for SwiGLU, after a matmul that cannot apply it itself."""

import math
from collections.abc import Sequence
from typing import Any

import jax.experimental.pallas as pl
from jax import Array, lax

from pallas_kernels.gpu import fp4_order
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher, load_sum, row_layout, when

MAX_PIECES = 4
"""A thread block computes up to this many pieces of a row, and stores each piece at once."""


def swiglu_of(
    launch: Launcher, gate_up: Sequence[Array], dtype: Any, for_fp4: bool = False
) -> Array:
    """Apply SwiGLU, with the rounding that it has inside `plain_matmul`.

    `gate_up` holds the split-K partial sums of the gate projection, with the up projection's columns after
    them. If the weight has a tail (see `choose_spans`), a second array holds the tail's columns. `for_fp4`
    writes the result in the column order that an NVFP4 matmul needs.
    """
    (_, rows, first_width), width = gate_up[0].shape, sum(x.shape[2] for x in gate_up) // 2
    out = fp4_order.Output(rows, width, dtype, for_fp4)
    size = math.gcd(width, fp4_order.PIECE)
    count = math.gcd(width // size, first_width // size, MAX_PIECES)

    def body(refs: Sequence[Any], out_ref: Any) -> None:
        row, first = lax.axis_index("row"), lax.axis_index("columns") * count

        def read(ref: Any, piece: Array) -> Array:
            return load_sum(ref.at[:, row, pl.ds(piece * size, size)], row_layout(size))

        def activate(up_ref: Any, up: Array) -> None:
            results = [swiglu(read(refs[0], first + i), read(up_ref, up + i)) for i in range(count)]
            for index, result in enumerate(results):
                out.store(out_ref, row, first + index, result)

        tail_piece = first + (width - first_width) // size
        when(len(refs) == 1 or tail_piece < 0)(lambda: activate(refs[0], first + width // size))
        when(len(refs) > 1 and tail_piece >= 0)(lambda: activate(refs[-1], tail_piece))

    grid, names = (width // size // count, rows), ("columns", "row")
    kernel = launch(body, "swiglu", out_type=out.type, grid=grid, grid_names=names)
    return out.result(kernel(list(gate_up)))
