"""Reading safetensors files, one tensor at a time.

The format is parsed here because the `safetensors` package cannot hand FP8 tensors to NumPy, and
because its memory maps count the whole file towards the process's memory.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import REFETCH
from jaxspec.loading.formats.tensors import DTYPES, StoredTensor
from jaxspec.text.json_text import parse_json

_LARGEST_HEADER = 100_000_000


def read_header(path: Path) -> dict[str, StoredTensor]:
    """List the tensors of one file, after checking that each lies entirely within the file."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            first_bytes = file.read(8)
            length = int.from_bytes(first_bytes, "little")
            header = file.read(min(length, size, _LARGEST_HEADER))
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {REFETCH}") from None
    if first_bytes == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    try:
        entries = {n: e for n, e in parse_json(header).items() if n != "__metadata__"}
        return {name: _locate(path, name, e, 8 + length, size) for name, e in entries.items()}
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        raise CheckpointError(
            f"{path} is truncated, or is not a safetensors file: its header cannot be read. {REFETCH}"
        ) from None


def _locate(path: Path, name: str, entry: Any, start: int, size: int) -> StoredTensor:
    """Check a header entry, and return its tensor. `start` is the offset of the file's data."""
    if entry["dtype"] not in DTYPES:
        raise CheckpointError(
            f"{path}: {name} has the dtype {entry['dtype']}, which is not supported. "
            "Use a checkpoint in bfloat16, float16, float32, NVFP4 or FP8."
        )
    begin, end = map(int, entry["data_offsets"])
    shape, dtype = tuple(map(int, entry["shape"])), DTYPES[entry["dtype"]]

    def read(reader: Callable[..., Any] = np.fromfile, **options: Any) -> np.ndarray:
        raw = reader(path, np.uint8, offset=start + begin, **options)
        return np.asarray(raw).view(dtype).reshape(shape)

    whole = functools.partial(read, count=end - begin)
    mapped = functools.partial(read, np.memmap, mode="r", shape=(end - begin,))
    tensor = StoredTensor(path, shape, entry["dtype"], whole, mapped)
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
