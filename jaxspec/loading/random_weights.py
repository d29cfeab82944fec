"""Weights without a checkpoint: abstract ones for planning, and random ones for benchmarks."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import Shape
from jaxspec.loading.formats import quantised
from jaxspec.loading.formats.quantised import Expected, Scheme
from jaxspec.runtime import xla_options
from pallas_kernels.quantised import FP4_GROUP, MXFP4_GROUP, Matrix, Quantised, QuantisedMatrix

Sources = tuple[tuple[str, Shape], ...]


def _check_groups(scheme: Scheme | None, name: str, shape: Shape) -> None:
    kind = str(scheme).partition("-")[0].upper()
    if shape[1] % (group := {"NVFP4": FP4_GROUP, "MXFP4": MXFP4_GROUP}.get(kind, 1)):
        raise CheckpointError(
            f"{name} is {kind} with {shape[1]} columns, not a multiple of {group}. "
            "Use the config and the weights of one checkpoint."
        )


def _fused_shape(sources: Sources) -> Shape:
    return (sum(shape[0] for _, shape in sources), *sources[0][1][1:])


def module_name(name: str) -> str:
    return name.removesuffix(".weight")


class AbstractWeights:
    """A `Weights` that gives only shapes and dtypes, for planning and for `jax.eval_shape`.

    It is also the base class of the other kinds of `Weights`, which inherit `take_matrix`. `scheme`
    says how each module is quantised.
    """

    is_abstract = True

    def __init__(
        self, dtype: str, scheme: Expected = lambda _: None, mesh: Mesh | None = None
    ) -> None:
        self.dtype, self._scheme, self.mesh = dtype, scheme, mesh

    def has(self, name: str, default: bool) -> bool:
        return default

    def take(self, *sources: tuple[str, Shape]) -> Any:
        return jax.ShapeDtypeStruct(_fused_shape(sources), jnp.dtype(self.dtype))

    def take_matrix(self, *sources: tuple[str, Shape]) -> Any:
        schemes = [self._scheme(module_name(name)) for name, _ in sources]
        if not any(schemes):
            return self.take(*sources)
        segments = []
        for (name, shape), scheme in zip(sources, schemes, strict=True):
            _check_groups(scheme, name, shape)
            segment = self._quantised(scheme, name, shape) if scheme else self.take((name, shape))
            segments.append(segment)
        return QuantisedMatrix(tuple(segments), _fused_shape(sources))

    def take_stacked(self, *sources: tuple[str, Shape]) -> Any:
        (first, shape), scheme = sources[0], self._scheme(module_name(sources[0][0]))
        for name, _ in sources:
            if (other := self._scheme(module_name(name))) != scheme:
                raise CheckpointError(
                    f"{name} is {other or 'not quantised'}, but {first} is {scheme or 'not quantised'}. "
                    "Use a checkpoint in which all the experts of a layer have one format."
                )
        if scheme is None:
            return self.take(*sources)
        _check_groups(scheme, first, shape)
        return QuantisedMatrix((self._stacked(scheme, sources),), _fused_shape(sources))

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        return quantised.shaped(scheme, shape, jax.ShapeDtypeStruct)

    def _stacked(self, scheme: Scheme, sources: Sources) -> Quantised:
        return quantised.shaped(scheme, sources[0][1], jax.ShapeDtypeStruct, len(sources))

    def is_tied(self, weight: Array, shared: Matrix) -> bool:
        return True

    def take_token_map(self, size: int, vocab_size: int) -> Any:
        return jax.ShapeDtypeStruct((size,), jnp.int32)


@functools.partial(xla_options.jit, static_argnums=(0, 1, 2))
def _random(shape: Shape, dtype: str, is_norm: bool, seed: Array, index: Array) -> Array:
    """Draw a uniform weight: close to 1 for a norm, and otherwise with a variance of `1 / fan_in`.

    It is drawn in its own dtype, so that a large weight needs little more memory than its size.
    """
    key = jax.random.fold_in(jax.random.key(seed, impl="rbg"), index)
    noise = jax.random.uniform(key, shape, dtype, -1, 1)
    return 1 + noise / 8 if is_norm else noise * (3 / shape[-1]) ** 0.5


@functools.partial(xla_options.jit, static_argnums=(0, 1))
def _normal(shape: Shape, dtype: str, seed: Array, index: Array) -> Array:
    """Draw a normal matrix with a variance of `1 / fan_in`, from 16 random bits for each weight."""
    key = jax.random.fold_in(jax.random.key(seed, impl="rbg"), index)
    uniform = (jax.random.bits(key, shape, jnp.uint16).astype(jnp.float32) + 0.5) / 2**15 - 1
    return (jax.lax.erf_inv(uniform) * (2 / shape[-1]) ** 0.5).astype(dtype)


@functools.partial(xla_options.jit, static_argnums=(0, 1, 2))
def _random_quantised(
    scheme: Scheme, shape: Shape, stacked: int | None, seed: Array, index: Array
) -> Quantised:
    """Draw random codes and scales, whose dequantised weight has a variance near `1 / fan_in`."""
    key = jax.random.fold_in(jax.random.key(seed, impl="rbg"), index)

    def array(array_shape: Shape, dtype: Any) -> Array:
        if scheme == "mxfp4" and array_shape[1] == shape[1] // MXFP4_GROUP:  # the exponents
            usual = 127 + round(math.log2(shape[1] ** -0.5 / 3))
            return jax.random.randint(key, array_shape, usual - 1, usual + 1).astype(dtype)
        if dtype == jnp.uint8:
            return jax.random.bits(key, array_shape, jnp.uint8)
        if dtype == jnp.float8_e4m3fn and array_shape[1] == shape[1]:
            return jax.random.uniform(key, array_shape, jnp.bfloat16, -5, 5).astype(dtype)
        # The rest are scales. Both FP4 and FP8 codes have a standard deviation of about 3.
        size = 1 if dtype == jnp.float8_e4m3fn else shape[1] ** -0.5 / 3
        return (size * jax.random.uniform(key, array_shape, jnp.float32, 0.5, 1.5)).astype(dtype)

    return quantised.shaped(scheme, shape, array, stacked)


class RandomWeights(AbstractWeights):
    """Random weights, drawn on the device and scaled so that activations keep their magnitude."""

    is_abstract = False

    def __init__(self, dtype: str, seed: int, scheme: Expected, mesh: Mesh | None) -> None:
        super().__init__(dtype, scheme, mesh)
        self._seed, self._count = np.uint32(seed), itertools.count()

    def take_normal(self, *sources: tuple[str, Shape]) -> Array:
        """Return a matrix with the spread of a trained one. Of `take`'s weights, 1 in 128 is zero."""
        return _normal(_fused_shape(sources), self.dtype, self._seed, next(self._count))

    def take(self, *sources: tuple[str, Shape]) -> Array:
        is_norm = "norm" in sources[0][0] or sources[0][0].endswith(("scale", "scalar"))
        return _random(_fused_shape(sources), self.dtype, is_norm, self._seed, next(self._count))

    def _quantised(self, scheme: Scheme, name: str, shape: Shape) -> Quantised:
        return _random_quantised(scheme, shape, None, self._seed, next(self._count))

    def _stacked(self, scheme: Scheme, sources: Sources) -> Quantised:
        return _random_quantised(scheme, sources[0][1], len(sources), self._seed, next(self._count))

    def take_token_map(self, size: int, vocab_size: int) -> Array:
        return jnp.asarray(np.arange(size) * vocab_size // size, jnp.int32)
