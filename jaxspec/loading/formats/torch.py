"""`pytorch_model.bin` without PyTorch: a zip archive whose pickle may name only a few things."""

import collections
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxspec.errors import CheckpointError, is_integer
from jaxspec.loading.config import REFETCH
from jaxspec.loading.formats.safetensors import DTYPES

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


class PickledTensor(NamedTuple):
    """A strided view of one member of the archive. Offset and strides count elements."""

    path: Path
    member: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    def read(self) -> np.ndarray:
        dtype = np.dtype(DTYPES[self.dtype])
        strides = [stride * dtype.itemsize for stride in self.strides]
        try:
            with zipfile.ZipFile(self.path) as archive:
                raw = archive.read(self.member)
            # NumPy refuses a view that reaches outside its buffer.
            return np.ndarray(self.shape, dtype, raw, self.offset * dtype.itemsize, strides)
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError, OverflowError) as error:
            raise CheckpointError(
                f"{self.path} is damaged at {self.member}: {error}. {REFETCH}"
            ) from None


class _Unpickler(pickle.Unpickler):
    """Every name resolves to inert data or to a function of ours. Nothing is imported."""

    def __init__(self, archive: zipfile.ZipFile, member: str, path: Path) -> None:
        super().__init__(archive.open(member))
        self._folder, self._path = member.removesuffix("data.pkl"), path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._tensor
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise CheckpointError(
            f"{self._path} names {module}.{name}, but weights need only tensors, and jaxspec runs no "
            "code from a checkpoint. Use a plain state dict, or a safetensors file."
        )

    def _tensor(
        self, storage: Any, offset: int, shape: Any, strides: Any, *_: Any
    ) -> PickledTensor:
        member, dtype = storage
        return PickledTensor(self._path, member, dtype, offset, tuple(shape), tuple(strides))

    def persistent_load(self, identity: Any) -> tuple[str, str]:
        _, dtype, key, *_ = identity
        return f"{self._folder}data/{key}", dtype


def _is_tensor(name: object, tensor: object) -> bool:
    return (
        isinstance(name, str)
        and isinstance(tensor, PickledTensor)
        and tensor.dtype in _STORAGES.values()
        and all(is_integer(n) and n >= 0 for n in (tensor.offset, *tensor.shape, *tensor.strides))
    )


def read_pickle(path: Path) -> dict[str, PickledTensor]:
    try:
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
            f"{path} is truncated, or not in the zip format of PyTorch 1.6 and later ({error}). {REFETCH}"
        ) from None
    if not isinstance(tensors, dict) or not all(_is_tensor(*item) for item in dict.items(tensors)):
        raise CheckpointError(
            f"{path} is no flat dict of tensors. Save the model's state dict alone."
        )
    return dict(dict.items(tensors))
