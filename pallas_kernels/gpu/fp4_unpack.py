"""Dequantisation of 4-bit weights in registers, for NVFP4 and MXFP4.

A tile has 64 rows and 256 columns. It comes out in bfloat16, as wgmma's wide operand, with its columns
in the order of `to_fp4_order`. A thread takes whole groups, so that it converts each scale only once.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.gpu.bitcast import (
    QUARTERS,
    by_quarters,
    select_bits,
    to_pairs,
    to_words,
    widen_fp8,
)
from pallas_kernels.mosaic import Launcher, load


def load_quarters(ref: Any) -> Array:
    return load(ref, by_quarters(ref.shape[1]))


def _scale(launch: Launcher, x: Array, factor: Array | float) -> Array:
    """Compute `x * factor` for a bfloat16 `x` that may be subnormal.

    XLA on a CPU flushes subnormals to zero, so in the interpreter they are rebuilt from their bits.
    """
    if launch.interpret is None:
        return x * factor
    bits = lax.bitcast_convert_type(x, jnp.int16)
    fraction = jnp.where(bits < 0, -1, 1) * (bits & 0x7F).astype(x.dtype) / 128
    return jnp.where(bits & 0x7F80, x * factor, fraction * (factor * 2.0**-126))


def _for_each_word(launch: Launcher, scales: Array, codes: Array) -> Array:
    """Repeat each word of `scales`, which holds one bfloat16 twice, for its group's words of `codes`."""
    groups = [scales[:, i : i + QUARTERS] for i in range(0, scales.shape[1], QUARTERS)]
    repeats = codes.shape[1] // scales.shape[1]
    return to_pairs(launch, jnp.concatenate([x for x in groups for _ in range(repeats)], axis=1))


def _decode(launch: Launcher, codes: Array) -> Iterator[Array]:
    """Turn words of codes into four blocks of bfloat16 columns, which read as `code / 2**126`.

    A code's sign bit moves to a bfloat16's sign, and its other three bits to the low end of the
    exponent and the top of the mantissa. The two codes of a byte move together, and the lower one
    then follows by four more bits. That is 11 integer instructions for eight codes.
    """
    sign_bits, kept = np.uint32(0x88008800), np.uint32(0x81C081C0)
    low_bytes = codes << np.uint32(8), codes << np.uint32(2)
    high_bytes = codes, codes >> np.uint32(6)
    for signs, rest in (low_bytes, high_bytes):
        both = select_bits(launch, sign_bits, signs, rest)
        yield from (to_pairs(launch, words & kept) for words in (both << np.uint32(4), both))


def unpack_nvfp4(launch: Launcher, codes: Array, scales: Array) -> Array:
    """Dequantise a tile to `code * scale / 256`, which bfloat16 holds exactly."""
    codes, scales = to_words(launch, codes), to_words(launch, widen_fp8(launch, scales) * 2.0**118)
    scales += scales >> np.uint32(16)  # fills the empty low half, in one instruction fewer than `|`
    scales = _for_each_word(launch, scales, codes)
    return jnp.concatenate([_scale(launch, x, scales) for x in _decode(launch, codes)], axis=1)


def unpack_mxfp4(launch: Launcher, codes: Array, exponents: Array) -> Array:
    """Dequantise a tile to `code * 2 ** (exponent - 127)`, which bfloat16 holds exactly.

    This takes two multiplications, because a scale times `2**126` could overflow.
    """
    codes, exponents = to_words(launch, codes), to_words(launch, exponents.astype(jnp.uint32))
    scales = exponents * np.uint32(2**7 + 2**23)  # bfloat16's exponent has the same bias
    scales = _for_each_word(launch, scales, codes)
    blocks = [_scale(launch, x, 2.0**126) * scales for x in _decode(launch, codes)]
    return jnp.concatenate(blocks, axis=1)
