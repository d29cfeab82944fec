"""The column order in which the 4-bit matmuls dequantise their weights.

A matmul needs its activations in the same order. Columns are permuted within each run of 256. As
stored, a run has four quarters of eight 32-bit words, and a word has two halves of four codes.
"""

from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import numpy as np
from jax import Array, lax

from pallas_kernels.mosaic import store

RUN = 256
PIECE = RUN // 2
"""The columns in one store: one for each thread, since Mosaic cannot scatter more at once."""
_STORED = (4, 8, 2, 4)  # quarter, word, half, code
_UNPACKED = (3, 1, 0, 2)  # code, word, quarter, half
_INVERSE = tuple(np.argsort(_UNPACKED).tolist())


def _within_runs(x: Array, order: tuple[int, ...]) -> Array:
    return x.transpose(0, 1, *(2 + axis for axis in order)).reshape(len(x), -1)


def to_fp4_order(x: Array) -> Array:
    """Permute the columns of the activations `x` into the 4-bit matmuls' order."""
    return _within_runs(x.reshape(len(x), -1, *_STORED), _UNPACKED)


class Output(NamedTuple):
    """A kernel's `[rows, width]` output, which can be written directly in the NVFP4 matmul's order.

    With `for_fp4`, and a width that is a multiple of `RUN`, the kernel writes permuted columns, and
    `result` restores their order with an XLA transpose. XLA cancels that transpose against the
    matmul's `to_fp4_order`, which saves a kernel launch.
    """

    rows: int
    width: int
    dtype: Any
    for_fp4: bool

    @property
    def reordered(self) -> bool:
        return self.for_fp4 and self.width % RUN == 0

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        runs = (self.width // RUN, *(_STORED[axis] for axis in _UNPACKED))
        shape = runs if self.reordered else (self.width,)
        return jax.ShapeDtypeStruct((self.rows, *shape), self.dtype)

    def store(self, ref: Any, row: Array, index: Array, piece: Array) -> None:
        """Write one of a row's equal pieces. If `reordered`, each must have `PIECE` columns."""
        if self.reordered:
            run, quarters = lax.div(index, 2), pl.ds(lax.rem(index, 2) * 2, 2)
            window = ref.at[row, run, :, :, quarters].transpose(_INVERSE)
        else:
            window = ref.at[row, pl.ds(pl.multiple_of(index * len(piece), len(piece)), len(piece))]
        store(window, piece.astype(self.dtype).reshape(window.shape))

    def result(self, written: Array) -> Array:
        """Return the array that the kernel wrote as `[rows, width]`, in the usual column order."""
        return _within_runs(written, _INVERSE) if self.reordered else written
