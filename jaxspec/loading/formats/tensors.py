"""Lazy handles to the tensors of a checkpoint, which are the same for every file format."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
}
FLOATS = ("BF16", "F16", "F32", "F64")


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint file. Its data is not read until `read` or `mapped` is called."""

    path: Path
    shape: tuple[int, ...]
    dtype: str
    """A key of `DTYPES`."""
    read: Callable[[], np.ndarray]
    mapped: Callable[[], np.ndarray] | None = None
    """Like `read`, but through a memory map, where the format allows one."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize


class FusedTensor:
    """A lazy concatenation of arrays along their first axis, in a given dtype.

    Slicing it reads and converts only the requested part, so a host can load just its own shards.
    """

    def __init__(self, arrays: list[np.ndarray], dtype: np.dtype) -> None:
        self._arrays, self.dtype, self.ndim = arrays, dtype, arrays[0].ndim
        self.shape = (sum(map(len, arrays)), *arrays[0].shape[1:])

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        (start, stop, _), pieces = rows.indices(self.shape[0]), []
        for array in self._arrays:
            own = array[max(start, 0) : max(stop, 0), *rest]
            pieces.append(own.astype(self.dtype, copy=False))
            start, stop = start - len(array), stop - len(array)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


Tensors = Mapping[str, StoredTensor]
