"""Bit casts to and from 32-bit words, so that one integer instruction handles two 16-bit values.

Pallas has no bit cast between widths. `to_words` and `to_pairs` only reinterpret registers, and
cost no instruction.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu.layouts import TILE, WGMMA
from pallas_kernels.mosaic import Launcher

QUARTERS = 4
"""The number of threads that share a row of wgmma's 64-row operand. Each holds part of two rows."""

_LONGEST_LOAD = 16


def by_quarters(columns: int) -> Any:
    """Return a `[64, columns]` register layout in which threads hold contiguous quarter rows."""
    per_thread = columns // QUARTERS
    loads = ((_LONGEST_LOAD,),) if per_thread > _LONGEST_LOAD else ()
    tiles = ((TILE, columns), (16, columns), (8, columns), (per_thread,), *loads)
    row = -3 - len(loads)
    return plgpu.Layout.TILED(
        plgpu.Tiling(tiles), warp_dims=(row - 4,), lane_dims=(row, row + 1), vector_dim=-1
    )


WORDS = by_quarters(QUARTERS)
"""The register layout of `to_words`' result."""


def to_words(launch: Launcher, x: Array) -> Array:
    """Reinterpret `x`, which has the layout `by_quarters`, as uint32 words.

    Column `4i + q` of the result is word `i` of the row's quarter `q`.
    """
    shape = (TILE, x.shape[1] * x.dtype.itemsize // 4)
    if launch.interpret is not None:
        grouped = x.reshape(TILE, QUARTERS, -1, 4 // x.dtype.itemsize)
        words = lax.bitcast_convert_type(grouped, jnp.uint32).reshape(TILE, QUARTERS, -1)
        return words.swapaxes(1, 2).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=(by_quarters(x.shape[1]),),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.uint32, WORDS),
    )
    def reinterpret(_: Any, x: Any) -> Any:
        count = mgpu.utils.bitwidth(x.registers.flat[0].type) // 32
        whole = ir.VectorType.get((count,), ir.IntegerType.get_signless(32))
        words = [
            mgpu.utils.vector_slice(vector.bitcast(whole, register), slice(i, i + 1))
            for register in x.registers.flat
            for i in range(count)
        ]
        layout = WORDS.to_mgpu()
        registers = np.array(words, object).reshape(2, -1).T.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=False)

    return reinterpret(x)


def widen_fp8(launch: Launcher, x: Array) -> Array:
    """Convert from FP8 to float32. Ampere has no instruction for it, so there the bits are moved."""
    if launch.instructions.fp8:
        return x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.uint16)
    bits = (bits + (bits & np.uint16(0x80))) << np.uint16(7)  # float16 has one more exponent bit
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256


def to_pairs(launch: Launcher, words: Array) -> Array:
    """Reinterpret each word as two bfloat16 columns, low half first, in wgmma's register layout."""
    shape = (TILE, 2 * words.shape[1])
    if launch.interpret is not None:
        return lax.bitcast_convert_type(words, jnp.bfloat16).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=(WORDS,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, WGMMA)
    )
    def reinterpret(_: Any, words: Any) -> Any:
        pair, layout = ir.VectorType.get((2,), ir.BF16Type.get()), WGMMA.to_mgpu()
        pairs = [vector.bitcast(pair, word) for word in words.registers.flat]
        registers = np.array(pairs, object).reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return reinterpret(words)


def select_bits(launch: Launcher, mask: np.uint32, ones: Array, zeros: Array) -> Array:
    """Take the bits of `ones` where `mask` is set, and elsewhere those of `zeros`.

    This is one instruction. Written with `&` and `|`, the compiler would merge it with later masks,
    and end up with more.
    """
    if launch.interpret is not None:
        return ones & mask | zeros & ~mask

    @plgpu.inline_mgpu(
        arg_types=(WORDS, WORDS), return_type=plgpu.ShapeDtypeStruct(ones.shape, jnp.uint32, WORDS)
    )
    def select(_: Any, ones: Any, zeros: Any) -> Any:
        word, ptx = ir.IntegerType.get_signless(32), f"lop3.b32 $0, $1, $2, {mask}, 0xE4;"

        def one(*pair: Any) -> Any:
            scalars = [mgpu.utils.bitcast(x, word) for x in pair]
            selected: Any = llvm.inline_asm(word, scalars, ptx, "=r,r,r")
            return mgpu.utils.bitcast(selected, pair[0].type)

        registers = np.frompyfunc(one, 2, 1)(ones.registers, zeros.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=ones.layout, _is_signed=False)

    return select(ones, zeros)
