"""Quantised weights as they stay in device memory, and the XLA twin of a product with them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from pallas_kernels.batch_invariant import no_fma, round_to

FP4_GROUP = 16
FP8_BLOCK = 128
DEQUANTISED_AT_ONCE = 2**23
"""The most weights that a product holds unpacked, or one block of rows if that is more."""


class Fp4(NamedTuple):
    """NVFP4: `weight = code * scale * factor`. A byte's low half holds the even column."""

    codes: UInt8[Array, "n half_k"]
    scales: Float[Array, "n groups"]
    factor: Float[Array, ""]

    def unpack(self, rows: Array) -> Array:
        """`code * scale`, which bfloat16 holds exactly."""
        packed = self.codes[rows]
        codes = jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(len(rows), -1, FP4_GROUP)
        level = (codes & 7).astype(jnp.float32)
        size = jnp.where(level < 4, level / 2, jnp.where(level < 6, level - 2, 2 * level - 8))
        values = (
            jnp.where(codes > 7, -size, size) * self.scales[rows].astype(jnp.float32)[..., None]
        )
        return values.reshape(len(rows), -1)

    def row_factors(self) -> Array | None:
        return jnp.broadcast_to(self.factor, len(self.codes))


class Fp8(NamedTuple):
    """FP8 with a scale for each row."""

    codes: Float[Array, "n k"]
    scales: Float[Array, "n 1"]

    def unpack(self, rows: Array) -> Array:
        return self.codes[rows].astype(jnp.float32)

    def row_factors(self) -> Array | None:
        return self.scales[:, 0]


class Fp8Blocks(NamedTuple):
    """FP8 with a scale for each block of 128 by 128. A product rounds them to the activations' dtype."""

    codes: Float[Array, "n k"]
    scales: Float[Array, "row_blocks column_blocks"]

    def unpack(self, rows: Array) -> Array:
        scales = jnp.repeat(self.scales[rows // FP8_BLOCK], FP8_BLOCK, axis=1)
        return self.codes[rows].astype(jnp.float32) * scales[:, : self.codes.shape[1]]

    def row_factors(self) -> Array | None:
        return None


Quantised = Fp4 | Fp8 | Fp8Blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantisedMatrix:
    """A matrix whose runs of rows are each quantised in their own way, or not at all."""

    segments: tuple[Quantised | Array, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


Matrix = Array | QuantisedMatrix


def _scaled(segment: Quantised, values: Array, rows: Array | slice, axis: int) -> Array:
    factors = segment.row_factors()
    return values if factors is None else values * jnp.expand_dims(factors[rows], 1 - axis)


def take_rows(weight: Matrix, rows: Array, dtype: DTypeLike) -> Array:
    """Rows of a matrix that is one tensor of its checkpoint, unpacked."""
    if not isinstance(weight, QuantisedMatrix):
        return weight[rows]
    (segment,) = weight.segments
    assert isinstance(segment, Quantised)
    return _scaled(segment, segment.unpack(rows), rows, axis=0).astype(dtype)


def dequantised(weight: Matrix) -> Array:
    """A small matrix as one array, in float32 if any of it is quantised."""
    if not isinstance(weight, QuantisedMatrix):
        return weight
    arrays = [
        _scaled(segment, segment.unpack(jnp.arange(len(segment.codes))), slice(None), axis=0)
        if isinstance(segment, Quantised)
        else segment.astype(jnp.float32)
        for segment in weight.segments
    ]
    return jnp.concatenate(arrays)


def is_fp4(weight: object) -> bool:
    return isinstance(weight, QuantisedMatrix) and all(
        isinstance(segment, Fp4) for segment in weight.segments
    )


Product = Callable[[Array, Array], Array]


def _segment_product(product: Product, x: Array, segment: Quantised) -> Array:
    n, k = len(segment.codes), x.shape[1]
    size = min(n, max(FP8_BLOCK, DEQUANTISED_AT_ONCE // k // FP8_BLOCK * FP8_BLOCK))

    def block(start: Array) -> Array:
        rows = jnp.minimum(start + jnp.arange(size), n - 1)
        return product(x, round_to(segment.unpack(rows), x.dtype))

    # Tied to `x`, so that XLA cannot unpack the weight once and for all ahead of a loop.
    x, segment = lax.optimization_barrier((x, segment))
    blocks = lax.map(jax.checkpoint(block), jnp.arange(0, n, size))
    return no_fma(
        _scaled(segment, blocks.swapaxes(0, 1).reshape(len(x), -1)[:, :n], slice(n), axis=1)
    )


def dequantised_product(product: Product, x: Array, weight: Matrix) -> Float[Array, "rows n"]:
    """`x @ weight.T` by a `product` for plain matrices, unpacking a block of rows at a time."""
    if not isinstance(weight, QuantisedMatrix):
        return product(x, weight)
    outputs = [
        _segment_product(product, x, segment)
        if isinstance(segment, Quantised)
        else product(x, segment)
        for segment in weight.segments
    ]
    return jnp.concatenate(outputs, axis=1)
