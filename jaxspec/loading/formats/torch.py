"""Reading `pytorch_model.bin` without PyTorch.

The file is a zip archive that holds a pickle and the tensors' raw data. A pickle can run arbitrary
code, so the unpickler accepts only the few names that a state dict needs.
"""

import collections
import functools
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.errors import CheckpointError, is_integer
from jaxspec.loading.config import REFETCH
from jaxspec.loading.formats.tensors import DTYPES, StoredTensor

_STORAGES = {
    "BoolStorage": "BOOL",
    "ByteStorage": "U8",
    "CharStorage": "I8",
    "ShortStorage": "I16",
    "IntStorage": "I32",
    "LongStorage": "I64",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
}
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")


def _read(path: Path, member: str, dtype: str, offset: int, shape: Any, strides: Any) -> np.ndarray:
    """Read a tensor as a view of an archive member. `offset` and `strides` count elements."""
    size = np.dtype(DTYPES[dtype]).itemsize
    try:
        with zipfile.ZipFile(path) as archive:
            raw = archive.read(member)
        # NumPy refuses a view that reaches outside its buffer.
        return np.ndarray(shape, DTYPES[dtype], raw, offset * size, [n * size for n in strides])
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, OverflowError) as error:
        raise CheckpointError(f"{path} is damaged at {member}: {error}. {REFETCH}") from None


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing. A name resolves to inert data or to our own function."""

    def __init__(self, archive: zipfile.ZipFile, member: str, path: Path) -> None:
        super().__init__(archive.open(member))
        self._folder, self._path = member.removesuffix("data.pkl"), path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._tensor
        if module == "torch._utils" and name in _PARAMETERS:
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise CheckpointError(
            f"{self._path} names {module}.{name}, but weights need only tensors, and jaxspec runs no "
            "code from a checkpoint. Use a plain state dict, or a safetensors file."
        )

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
        """Stand in for PyTorch's `_rebuild_tensor_v2`, and return a `StoredTensor`.

        A malformed tensor gives None, which `read_pickle` then refuses.
        """
        (member, dtype), shape, strides = storage, tuple(shape), tuple(strides)
        sizes = (offset, *shape, *strides)
        if dtype not in _STORAGES.values() or not all(is_integer(n) and n >= 0 for n in sizes):
            return None
        read = functools.partial(_read, self._path, member, dtype, offset, shape, strides)
        return StoredTensor(self._path, shape, dtype, read)

    def persistent_load(self, identity: Any) -> tuple[str, str]:
        _, dtype, key, *_ = identity
        return f"{self._folder}data/{key}", dtype


def _is_tensor(name: object, tensor: object) -> bool:
    return isinstance(name, str) and isinstance(tensor, StoredTensor)


def read_pickle(path: Path) -> dict[str, StoredTensor]:
    """List the tensors of a PyTorch state dict, without reading their data."""
    try:
        with path.open("rb") as file:
            if file.read(8) == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        with zipfile.ZipFile(path) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            order = member.removesuffix("data.pkl") + "byteorder"
            if order in archive.namelist() and archive.read(order) != b"little":
                raise CheckpointError(f"{path} is big-endian. Convert it to safetensors.")
            tensors = _Unpickler(archive, member, path).load()
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(
            f"{path} is truncated, or not in the zip format of PyTorch 1.6 and later ({error}). "
            f"{REFETCH} If it is in the older format, convert it to safetensors."
        ) from None
    if not isinstance(tensors, dict) or not all(_is_tensor(*item) for item in dict.items(tensors)):
        raise CheckpointError(
            f"{path} is no flat dict of tensors. Save the model's state dict alone."
        )
    return dict(dict.items(tensors))
