"""Safetensors files, read one tensor at a time.

The container is parsed here because the `safetensors` package cannot hand FP8 tensors to NumPy, and
because its memory maps count the whole file against the process.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import REFETCH
from jaxspec.loading.source import INDEX, Source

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
_LARGEST_HEADER = 100_000_000


class Tensor(NamedTuple):
    """Where a tensor lies in its file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    def read(self) -> np.ndarray:
        raw = np.fromfile(self.path, np.uint8, self.bytes, offset=self.offset)
        return raw.view(DTYPES[self.dtype]).reshape(self.shape)

    def mapped(self) -> np.ndarray:
        """Like `read`, but only the pages that are touched leave the disk."""
        raw = np.memmap(self.path, np.uint8, "r", self.offset, (self.bytes,))
        return np.asarray(raw).view(DTYPES[self.dtype]).reshape(self.shape)


class FusedTensor:
    """Arrays joined along their first axis and converted, but only where they are sliced."""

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


def read_header(path: Path) -> dict[str, Tensor]:
    """The tensors of one file, each checked to lie whole within it."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(8)
            length = int.from_bytes(opening, "little")
            header = file.read(min(length, size, _LARGEST_HEADER))
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {REFETCH}") from None
    if opening == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    try:
        entries = {n: e for n, e in json.loads(header).items() if n != "__metadata__"}
        return {name: _locate(path, name, e, 8 + length, size) for name, e in entries.items()}
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        raise CheckpointError(
            f"{path} is truncated, or no safetensors file: its header cannot be read. {REFETCH}"
        ) from None


def _locate(path: Path, name: str, entry: Any, start: int, size: int) -> Tensor:
    if entry["dtype"] not in DTYPES:
        raise CheckpointError(
            f"{path}: {name} has the dtype {entry['dtype']}, which is not supported. "
            "Use a checkpoint in bfloat16, float16, float32, NVFP4 or FP8."
        )
    begin, end = map(int, entry["data_offsets"])
    tensor = Tensor(path, start + begin, tuple(map(int, entry["shape"])), entry["dtype"])
    if begin < 0 or end - begin != tensor.bytes:
        raise CheckpointError(
            f"{path} is damaged: {name} has {end - begin} bytes, but its shape needs "
            f"{tensor.bytes}. {REFETCH}"
        )
    if start + end > size:
        raise CheckpointError(
            f"{path} is truncated: {name} ends at byte {start + end:,}, but the file has "
            f"{size:,}. {REFETCH}"
        )
    return tensor


def read_shards(source: Source, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """The tensors of the shards that a checkpoint's index names. Only those with a wanted one are read."""
    index = source.json(INDEX).section("weight_map")
    for name, shard in index.values.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            index.refuse(name, "must name a file in the checkpoint's folder.")
    listed = {name: shard for name, shard in index.values.items() if wanted(name)}
    shards = sorted(set(listed.values()))
    folder = source.fetch(shards)
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        raise CheckpointError(
            f"{folder} lacks {', '.join(missing)}, which {INDEX} lists. Download every shard."
        )
    headers = {shard: read_header(folder / shard) for shard in shards}
    for name, shard in listed.items():
        if name not in headers[shard]:
            raise CheckpointError(
                f"{folder / shard} lacks the tensor {name}, which {INDEX} places there. "
                "Download the index and its shards from one revision."
            )
    unlisted = {name: t for header in headers.values() for name, t in header.items()}
    return unlisted | {name: headers[shard][name] for name, shard in listed.items()}
