"""`storage="lossless"`: packing a target's matrices into 12 bits a weight as they are loaded."""

import warnings
from collections.abc import Container
from typing import Any, Literal

import jax
from jax import Array

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import Shape
from jaxspec.loading.random_weights import AbstractWeights, RandomWeights
from jaxspec.runtime import xla_options
from pallas_kernels.lossless import can_pack, pack
from pallas_kernels.quantised import Matrix, QuantisedMatrix

TargetStorage = Literal["checkpoint", "lossless"]
MIN_OUTPUTS = 256
"""A matrix with fewer outputs, such as a router's, waits on latency and not on its bytes."""
_TOO_MANY = "has too many zeros, or other weights far from the rest of their rows, to be packed"

_pack = xla_options.jit(pack, static_argnums=())


def _packed(weight: Array) -> QuantisedMatrix | None:
    segment, fits = _pack(weight)
    return QuantisedMatrix((segment,), weight.shape) if fits else None


def repacked(name: str, weight: Array) -> QuantisedMatrix:
    """Pack the new value of a lossless matrix. An engine's programs cannot take it in another format."""
    if (packed := _packed(weight)) is None:
        raise CheckpointError(
            f"The new {name} {_TOO_MANY}. Create an Engine for a target without storage='lossless'."
        )
    return packed


class LosslessWeights:
    """A `Weights` that packs the matrices of `inner` one by one. Experts and tables stay as they are.

    With `names`, exactly the matrices that begin with one of those tensors are packed.
    """

    def __init__(self, inner: AbstractWeights, names: Container[str] | None = None) -> None:
        if inner.dtype != "bfloat16" or inner.mesh is not None:
            cause = "a mesh" if inner.mesh is not None else f"dtype={inner.dtype!r}"
            raise CheckpointError(
                f"storage='lossless' does not work with {cause}. Load in bfloat16 on one device, or "
                "leave storage out."
            )
        self._inner, self._names, self.dtype, self.mesh = inner, names, inner.dtype, inner.mesh
        self.has, self.take, self.take_stacked = inner.has, inner.take, inner.take_stacked
        self.is_tied, self.take_token_map = inner.is_tied, inner.take_token_map

    def take_matrix(self, *sources: tuple[str, Shape]) -> Matrix:
        name = sources[0][0]
        whole: Any = self._inner.take_matrix(*sources)
        pays = whole.shape[0] >= MIN_OUTPUTS and can_pack(whole.shape)
        if isinstance(whole, QuantisedMatrix) or not pays or name not in (self._names or [name]):
            return whole
        if self._inner.is_abstract:
            return QuantisedMatrix((jax.eval_shape(pack, whole)[0],), whole.shape)
        if isinstance(self._inner, RandomWeights):
            whole = self._inner.take_normal(*sources)
        if self._names is not None:
            return repacked(name, whole)
        if (packed := _packed(whole)) is None:
            warnings.warn(f"{name} {_TOO_MANY}, so it stays in bfloat16.", stacklevel=1)
        return packed or whole
