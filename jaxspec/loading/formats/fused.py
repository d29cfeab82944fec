"""Splitting the tensors that a checkpoint stores fused, such as `qkv_proj` or a stack of experts."""

import itertools
import operator
from types import EllipsisType

import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import Shape
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.families.common import Family, Fusions
from jaxspec.loading.families.stacked_experts import Split, View, Views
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


def splitter(family: Family, stack: StackSpec) -> Split:
    """Return the function that splits every fused tensor of a model's checkpoint."""
    fusions = family.fusions(stack.widest_attention)

    def split(name: str, shape: Shape) -> Views | None:
        if name in (parts := parts_of(name, shape, fusions)):
            return family.split_experts(name, shape)
        return {part: operator.itemgetter(rows) for part, rows in parts.items()}

    return split


def _part(tensor: StoredTensor, view: View) -> StoredTensor:
    def mapped() -> np.ndarray:
        return view((tensor.mapped or tensor.read)())

    shape = view(np.broadcast_to(np.False_, tensor.shape)).shape
    return tensor._replace(shape=shape, read=lambda: np.array(mapped()), mapped=mapped)


def unfused(tensors: Tensors, split: Split) -> Tensors:
    """Replace each fused tensor by its parts, which are still read lazily."""
    found: dict[str, StoredTensor] = {}
    origins = {name: name for name in tensors}
    for name, tensor in tensors.items():
        if (views := split(name, tensor.shape)) is None:
            found[name] = tensor
        for part, view in (views or {}).items():
            if (other := origins.setdefault(part, name)) != name:
                raise CheckpointError(
                    f"{tensor.path.parent} holds both {name} and {other}, which both give {part}. "
                    "Remove one of them."
                )
            found[part] = _part(tensor, view)
    return found
