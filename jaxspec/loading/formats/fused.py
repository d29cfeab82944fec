"""Splitting the tensors of a linear layer that a checkpoint stores fused, such as `qkv_proj`."""

import functools
import itertools
from types import EllipsisType

import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import Shape
from jaxspec.loading.families.common import Fusions
from jaxspec.loading.formats.tensors import StoredTensor, Tensors
from pallas_kernels.quantised import FP8_BLOCK

Rows = slice | EllipsisType


def parts_of(name: str, shape: Shape, fusions: Fusions) -> dict[str, Rows]:
    """Map the names that jaxspec has for a tensor to its rows under each. Most tensors stay whole."""
    module, _, suffix = name.rpartition(".")
    owner, _, layer = module.rpartition(".")
    if layer not in fusions:
        return {name: ...}
    names, rows = [f"{owner}.{part}.{suffix}" for part in fusions[layer]], fusions[layer].values()
    if shape in ((), (1,)):  # one scale for the whole layer
        return dict.fromkeys(names, ...)
    block = FP8_BLOCK if suffix == "weight_scale_inv" else 1
    if shape[0] * block != sum(rows) or any(count % block for count in rows):
        unit = f", in whole blocks of {block}" if block > 1 else ""
        raise CheckpointError(
            f"{name} has the shape {list(shape)}, which does not split into {dict(fusions[layer])} "
            f"rows{unit}. Use the config and the weights of one checkpoint."
        )
    bounds = itertools.accumulate((count // block for count in rows), initial=0)
    return dict(zip(names, itertools.starmap(slice, itertools.pairwise(bounds)), strict=True))


def _read_rows(tensor: StoredTensor, rows: slice) -> np.ndarray:
    return (tensor.mapped or tensor.read)()[rows]


def _part(tensor: StoredTensor, rows: Rows) -> StoredTensor:
    if rows is ...:
        return tensor
    read = functools.partial(_read_rows, tensor, rows)
    shape = (rows.stop - rows.start, *tensor.shape[1:])
    return tensor._replace(shape=shape, read=lambda: np.array(read()), mapped=read)


def unfused(tensors: Tensors, fusions: Fusions) -> Tensors:
    """Replace each fused tensor by its parts, which are still read lazily."""
    split: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        for part, rows in parts_of(name, tensor.shape, fusions).items():
            if part != name and part in tensors:
                raise CheckpointError(
                    f"{tensor.path.parent} holds both {name} and {part}, which is a part of it. "
                    "Remove one of them."
                )
            split[part] = _part(tensor, rows)
    return split
