"""`storage="fp8"`: quantising a draft's matrices as they are loaded."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxspec.layers.params import Shape, has_matrix, restored
from jaxspec.loading.formats import quantised
from jaxspec.loading.random_weights import AbstractWeights
from jaxspec.parallel.mesh import to_host
from jaxspec.runtime import xla_options
from pallas_kernels.quantised import FP8_BLOCK, Fp8, Matrix, Quantised, QuantisedMatrix

DraftStorage = Literal["checkpoint", "fp8"]


def quantise_rows(weight: Float[Array, "n k"]) -> Fp8:
    """Round a matrix to FP8, with each row scaled so that its largest weight gets the largest code."""
    weight, largest = weight.astype(jnp.float32), float(jnp.finfo(jnp.float8_e4m3fn).max)
    scales = jnp.abs(weight).max(axis=1, keepdims=True) / largest
    scales = jnp.maximum(scales, jnp.finfo(jnp.float32).tiny)  # a row may be all zeros
    return Fp8((weight / scales).astype(jnp.float8_e4m3fn), scales)


_quantise = xla_options.jit(quantise_rows, static_argnums=())


def _pays(name: str, shape: Shape) -> bool:
    """Whether FP8 is worth it. The kernel would pad a narrow Markov head to more bytes than it has."""
    is_narrow_head = name.startswith("markov_head.") and shape[1] % FP8_BLOCK
    return not (is_narrow_head or name.startswith("confidence_head."))


class Fp8Weights:
    """A `Weights` that quantises the matrices of `inner` one by one, unless they are quantised already.

    `shared` maps the name of a matrix that the checkpoint may lack to the target's matrix that the
    draft would then read. The draft gets a quantised copy, if that has fewer bytes.
    """

    def __init__(self, inner: AbstractWeights, shared: Mapping[str, Matrix]) -> None:
        self._inner, self.dtype, self.mesh = inner, inner.dtype, inner.mesh
        self.take, self.take_token_map = inner.take, inner.take_token_map
        self.is_tied = inner.is_tied
        self._copied = {
            name: matrix
            for name, stored in shared.items()
            if not has_matrix(inner, name)
            and not isinstance(matrix := restored(stored), QuantisedMatrix)
            and (inner.is_abstract or not isinstance(matrix, jax.ShapeDtypeStruct))
        }

    def has(self, name: str, default: bool) -> bool:
        return name in self._copied or self._inner.has(name, default)

    def take_matrix(self, *sources: tuple[str, Shape]) -> Matrix:
        name, shape = sources[0]
        whole: Any = self._copied.get(name)
        if whole is None or whole.shape != shape:
            whole = self._inner.take_matrix(*sources)
        if not _pays(name, shape):
            return whole
        rows = [shape[0] for _, shape in sources]
        parts = whole.segments if isinstance(whole, QuantisedMatrix) else self._split(whole, rows)
        return QuantisedMatrix(tuple(map(self._in_fp8, parts)), whole.shape)

    def take_stacked(self, *sources: tuple[str, Shape]) -> Matrix:
        whole = self._inner.take_stacked(*sources)
        if isinstance(whole, QuantisedMatrix):
            return whole
        (part,) = self._split(whole, [whole.shape[0]])
        return QuantisedMatrix((self._in_fp8(part),), whole.shape)

    def _split(self, whole: Any, rows: list[int]) -> list[Any]:
        """Split a fused matrix into its tensors, since each is saved with scales of its own."""
        if self._inner.is_abstract:
            return [jax.ShapeDtypeStruct((n, whole.shape[1]), whole.dtype) for n in rows]
        if self.mesh is not None:  # a row's scale needs the whole row, whichever devices hold it
            whole = to_host(whole)
        bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
        return [whole[start:end] for start, end in bounds]

    def _in_fp8(self, part: Any) -> Quantised:
        if isinstance(part, Quantised):
            return part
        if self._inner.is_abstract:
            return quantised.shaped("fp8", part.shape, jax.ShapeDtypeStruct)
        return jax.block_until_ready(_quantise(part[:]))  # on a mesh, the slice reads the file
