"""The formats of quantised weights in device memory, and the reference matmul for them.

Every format dequantises in two steps: `unpack` gives some rows as floats, and `row_factors` gives
the scale that each row still needs, if any. A matmul applies that scale to its output.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from pallas_kernels.batch_invariant import no_fma, round_to
from pallas_kernels.device import on_cpu
from pallas_kernels.lossless import Lossless, unpack_all

FP4_GROUP = 16
MXFP4_GROUP = 32
FP8_BLOCK = 128
DEQUANTISED_AT_ONCE = 2**23
"""The most weights that a matmul holds dequantised at once, unless 128 rows are more.

An accelerator holds 16 times as many, because each step of a loop may wait for the host.
"""


def _fp4_values(packed: Array, group: int) -> Float[Array, "rows groups group"]:
    """Decode 4-bit floats. A byte holds two of them, with the even column in its low half."""
    codes = packed[..., None].astype(jnp.int32) >> 4 * jnp.arange(2)[None, None]
    codes = codes.reshape(len(packed), -1, group)
    # Codes 2 to 7 are the exponent and the mantissa's top bit. Code 1 is a half, and 0 is zero.
    level = codes & 7
    size = jnp.where(level < 2, level * (126 << 23), (level + 252) << 22)
    return lax.bitcast_convert_type(size | (codes & 8) << 28, jnp.float32)


class Fp4(NamedTuple):
    """An NVFP4 matrix, in which `weight = code * scale * factor`.

    Each group of 16 columns in a row has a scale, and the whole matrix has one factor.
    """

    codes: UInt8[Array, "n half_k"]
    scales: Float[Array, "n groups"]
    factor: Float[Array, "*experts"]

    def unpack(self, rows: Array) -> Array:
        """Return `code * scale` for these rows. bfloat16 holds the product exactly."""
        scales = self.scales[rows].astype(jnp.float32)[..., None]
        return (_fp4_values(self.codes[rows], FP4_GROUP) * scales).reshape(len(rows), -1)

    def row_factors(self) -> Array | None:
        return jnp.broadcast_to(self.factor, len(self.codes))


class Mxfp4(NamedTuple):
    """An MXFP4 matrix, in which `weight = code * 2 ** (exponent - 127)`.

    Each group of 32 columns in a row has an exponent.
    """

    codes: UInt8[Array, "n half_k"]
    exponents: UInt8[Array, "n groups"]

    def unpack(self, rows: Array) -> Array:
        # float32's exponent has the same bias.
        scales = lax.bitcast_convert_type(
            self.exponents[rows].astype(jnp.uint32) << 23, jnp.float32
        )
        return (_fp4_values(self.codes[rows], MXFP4_GROUP) * scales[..., None]).reshape(
            len(rows), -1
        )

    def row_factors(self) -> Array | None:
        return None


class Fp8(NamedTuple):
    """An FP8 matrix with a scale for each row."""

    codes: Float[Array, "n k"]
    scales: Float[Array, "n 1"]

    def unpack(self, rows: Array) -> Array:
        return self.codes[rows].astype(jnp.float32)

    def row_factors(self) -> Array | None:
        return self.scales[:, 0]


class Fp8Blocks(NamedTuple):
    """An FP8 matrix with a scale for each block of 128 by 128.

    A matmul rounds the scaled weights to the activations' dtype before it multiplies.
    """

    codes: Float[Array, "n k"]
    scales: Float[Array, "row_blocks column_blocks"]

    def unpack(self, rows: Array) -> Array:
        scales = jnp.repeat(self.scales[rows // FP8_BLOCK], FP8_BLOCK, axis=1)
        return self.codes[rows].astype(jnp.float32) * scales[:, : self.codes.shape[1]]

    def row_factors(self) -> Array | None:
        return None


Quantised = Fp4 | Mxfp4 | Fp8 | Fp8Blocks | Lossless


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantisedMatrix:
    """A matrix made of segments of rows, each quantised in its own way or not at all.

    A fused projection such as QKV needs this, because a checkpoint quantises each tensor
    separately. The experts of a layer share one segment, whose arrays are those of each expert,
    concatenated. Only `stacked_part` and the grouped matmul read such a matrix. A lossless
    matrix also has a single segment.
    """

    segments: tuple[Quantised | Array, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


Matrix = Array | QuantisedMatrix


def stacked_part(weight: Matrix, count: int, part: Callable[[Array], Array]) -> Matrix:
    """Return one of `count` matrices of the same shape that are concatenated in `weight`.

    `part` selects it from an array whose first axis has `count` entries.
    """
    if not isinstance(weight, QuantisedMatrix):
        return part(weight.reshape(count, -1, *weight.shape[1:]))

    def select(x: Array) -> Array:  # only NVFP4's factors have a single axis
        return part(x if x.ndim == 1 else x.reshape(count, -1, x.shape[1]))

    (segment,) = jax.tree.map(select, weight.segments)
    return QuantisedMatrix((segment,), (len(jax.tree.leaves(segment)[0]), *weight.shape[1:]))


def _scale_rows(segment: Quantised, values: Array, rows: Array | slice, axis: int) -> Array:
    """Multiply `values` by the segment's factors for `rows`, which lie along `axis`."""
    factors = segment.row_factors()
    return values if factors is None else values * jnp.expand_dims(factors[rows], 1 - axis)


def take_rows(weight: Matrix, rows: Array, dtype: DTypeLike) -> Array:
    """Gather rows of a matrix. A quantised one must have one segment, and gives rows in `dtype`."""
    if not isinstance(weight, QuantisedMatrix):
        return weight[rows]
    (segment,) = weight.segments
    assert isinstance(segment, Quantised)
    if isinstance(segment, Lossless):  # this takes less memory than unpacking many rows at once
        return unpack_all(segment)[rows].astype(dtype)
    return _scale_rows(segment, segment.unpack(rows), rows, axis=0).astype(dtype)


def dequantised(weight: Matrix) -> Array:
    """Return a small matrix as one plain array, in float32 if any of it is quantised."""
    if not isinstance(weight, QuantisedMatrix):
        return weight
    arrays = [
        _scale_rows(segment, segment.unpack(jnp.arange(len(segment.codes))), slice(None), axis=0)
        if isinstance(segment, Quantised)
        else segment.astype(jnp.float32)
        for segment in weight.segments
    ]
    return jnp.concatenate(arrays)


def without_first_rows(weight: Matrix, skip: int) -> tuple[Matrix, int]:
    """Drop the segments that lie within a matrix's first `skip` rows, and count the rows still to skip."""
    if not isinstance(weight, QuantisedMatrix):
        return weight, skip
    if (rows := len(jax.tree.leaves(weight.segments[0])[0])) > skip:
        return weight, skip
    shape = (weight.shape[0] - rows, *weight.shape[1:])
    return without_first_rows(QuantisedMatrix(weight.segments[1:], shape), skip - rows)


def as_lossless(weight: object) -> Lossless | None:
    segment = weight.segments[0] if isinstance(weight, QuantisedMatrix) else None
    return segment if isinstance(segment, Lossless) else None


def is_fp4(weight: object) -> bool:
    return isinstance(weight, QuantisedMatrix) and all(
        isinstance(segment, Fp4) for segment in weight.segments
    )


Product = Callable[[Array, Array], Array]


def _segment_product(product: Product, x: Array, segment: Quantised) -> Array:
    """Compute `x @ segment.T`, dequantising one block of the segment's rows at a time."""
    n, k = len(segment.codes), x.shape[1]
    most = DEQUANTISED_AT_ONCE * (1 if on_cpu() else 16)
    size = min(n, max(FP8_BLOCK, most // k // FP8_BLOCK * FP8_BLOCK))

    def block(start: Array) -> Array:
        rows = jnp.minimum(start + jnp.arange(size), n - 1)
        weights = segment.unpack(rows)
        if on_cpu() or not isinstance(segment, Fp4 | Mxfp4):
            return product(x, round_to(weights, x.dtype))
        # Even and odd columns are multiplied apart. A thread of XLA's kernel then dequantises eight
        # weights instead of four, which is almost twice as fast.
        halves = [(a[:, 0::2], a[:, 1::2]) for a in (x, weights.astype(x.dtype))]
        return jnp.add(*map(product, *halves))

    # The barrier ties the weight to `x`, so XLA cannot hoist its dequantisation out of a loop.
    x, segment = lax.optimization_barrier((x, segment))
    blocks = lax.map(jax.checkpoint(block), jnp.arange(0, n, size))
    unscaled = blocks.swapaxes(0, 1).reshape(len(x), -1)[:, :n]
    if isinstance(segment, Lossless):
        return unscaled
    return no_fma(_scale_rows(segment, unscaled, slice(n), axis=1))


def dequantised_product(product: Product, x: Array, weight: Matrix) -> Float[Array, "rows n"]:
    """Compute `x @ weight.T` for a weight that may be quantised.

    `product` does the same for plain arrays. It is given one dequantised block of the weight at a time.
    """
    if not isinstance(weight, QuantisedMatrix):
        return product(x, weight)
    outputs = [
        _segment_product(product, x, segment)
        if isinstance(segment, Quantised)
        else product(x, segment)
        for segment in weight.segments
    ]
    return jnp.concatenate(outputs, axis=1)
