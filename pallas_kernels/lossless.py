"""A format that holds bfloat16 weights exactly, in 12 bits each.

Nearly all the exponents of a row lie in a window of 16, so a weight keeps its sign, its mantissa and
a 4-bit offset from the row's base. The few others are *outliers*, which a short list corrects.

A *tile* has 64 rows and 256 columns, in four *planes* of 64 columns. Two neighbouring weights share a
32-bit word. The first three planes are stored with each bit in its place, which leaves the top four
bits of every exponent free. Those hold the fourth plane.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, UInt8, UInt32

TILE_ROWS, TILE_COLUMNS, PLANES = 64, 256, 4
PLANE_COLUMNS = TILE_COLUMNS // PLANES
PLANE_BYTES = 2 * PLANE_COLUMNS
STEP_BYTES = (PLANES - 1) * PLANE_BYTES
"""The bytes of one row of a tile."""
LIST_WORDS = 32
"""The length of a tile's list of outliers, including its first word."""
_WINDOW, _WINDOWS_TRIED, _PANELS_AT_ONCE = 16, 8, 16
_THREADS = 4
"""The threads that share a row in the kernel. A plane's words are stored by thread, for wide loads."""


def _twice(half: int) -> np.uint32:
    return np.uint32(half * 0x10001)


def decode(stored: list[Array], bases: Array) -> list[Array]:
    """Turn the words of three stored planes into the bfloat16 pairs of four, but for the outliers."""
    a, b, c = stored
    fourth = (
        a >> np.uint32(11) & _twice(0x000F)
        | b >> np.uint32(7) & _twice(0x00F0)
        | c >> np.uint32(3) & _twice(0x0700)
        | c << np.uint32(1) & _twice(0x8000)
    )
    return [x + bases for x in (*(plane & _twice(0x87FF) for plane in stored), fourth)]


class Lossless(NamedTuple):
    """A bfloat16 matrix of whole tiles."""

    codes: UInt8[Array, "n bytes"]
    """The tiles, one after another. Only the size of this array follows the matrix's rows."""
    bases: UInt32[Array, " n"]
    """Each row's lowest exponent, in its place in both halves of a word."""
    outliers: UInt32[Array, "*panels steps 32"]
    """Each tile's list. Byte `p` of its first word counts the outliers up to the end of plane `p`.

    Each later word has an outlier's row in bits 22 to 27, its column within the plane in bits 16 to 21,
    and below them the bits in which the weight differs from what `decode` gives.
    """

    def unpack(self, rows: Array) -> Array:
        """Return these rows. They stay in bfloat16, since a CPU's conversion can lose a subnormal."""
        tiles = self.codes.reshape(*self.outliers.shape[:2], TILE_ROWS, STEP_BYTES)
        codes = tiles[rows // TILE_ROWS, :, rows % TILE_ROWS].reshape(
            len(rows), -1, PLANES - 1, _THREADS, 8, 4
        )
        words = lax.bitcast_convert_type(codes, jnp.uint32).swapaxes(-1, -2)
        words = jnp.stack(
            decode(list(jnp.unstack(words, axis=2)), self.bases[rows, None, None, None]), 2
        )
        bits = lax.bitcast_convert_type(words, jnp.uint16).reshape(len(rows), -1, TILE_COLUMNS)
        bits ^= _corrections(self.outliers[rows // TILE_ROWS], rows % TILE_ROWS)
        return lax.bitcast_convert_type(bits, jnp.bfloat16).reshape(len(rows), -1)

    def row_factors(self) -> Array | None:
        return None


def _corrections(lists: Array, rows: Array) -> Array:
    """Spread the outliers of row `rows[i]` in `lists[i]` over `[rows, steps, TILE_COLUMNS]`."""
    ends = lax.bitcast_convert_type(lists[..., 0], jnp.uint8)
    entries = lists[..., 1:].astype(jnp.int32)
    plane = (jnp.arange(LIST_WORDS - 1)[None, None, :, None] >= ends[:, :, None]).sum(-1)
    columns = plane * PLANE_COLUMNS + (entries >> 16) % PLANE_COLUMNS
    columns = jnp.where(entries >> 22 == rows[:, None, None], columns, TILE_COLUMNS)
    zeros = jnp.zeros((*lists.shape[:2], TILE_COLUMNS), jnp.uint16)
    places = *np.ogrid[: len(lists), : lists.shape[1], :1][:2], columns
    return zeros.at[places].set(entries.astype(jnp.uint16), mode="drop")


def _best_bases(exponents: Array) -> Array:
    """Choose the window that holds the most of each row's exponents, at or a little below its highest."""
    bases = jnp.maximum(
        exponents.max(1, keepdims=True) + 1 - _WINDOW - jnp.arange(_WINDOWS_TRIED)[None], 0
    )
    offsets = exponents[:, None] - bases[..., None]
    inside = ((offsets >= 0) & (offsets < _WINDOW)).sum(-1)
    return jnp.take_along_axis(bases, inside.argmax(1)[:, None], 1)


def _list_outliers(differences: Array) -> tuple[Array, Array]:
    """Make one tile's list from `[planes, rows, columns]`, and return whether it has room for all."""
    flat = differences.ravel()
    counts = jnp.cumsum(flat != 0)
    ends = counts.reshape(PLANES, -1)[:, -1]
    places = jnp.searchsorted(counts, jnp.arange(1, LIST_WORDS))
    entries = places % (TILE_ROWS * PLANE_COLUMNS) << 16 | flat[jnp.minimum(places, len(flat) - 1)]
    entries = jnp.where(places < len(flat), entries, 0).astype(jnp.uint32)
    header = lax.bitcast_convert_type(ends.astype(jnp.uint8), jnp.uint32)
    return jnp.concatenate([header[None], entries]), ends[-1] < LIST_WORDS


def _pack_panel(weight: Array) -> tuple[Lossless, Array]:
    bits = lax.bitcast_convert_type(weight, jnp.uint16).astype(jnp.int32)
    bases = _best_bases(bits >> 7 & 0xFF) << 7
    offsets = (bits & 0x7FFF) - bases
    codes = bits & 0x8000 | offsets & 0x07FF

    def by_plane(x: Array) -> Array:
        return x.reshape(TILE_ROWS, -1, PLANES, PLANE_COLUMNS)

    lists, fits = jax.vmap(_list_outliers)(by_plane(bits ^ codes + bases).transpose(1, 2, 0, 3))
    *planes, last = jnp.unstack(by_plane(codes), axis=2)
    spare = last << 11, last << 7, last << 3 & 0x3800 | last >> 1 & 0x4000
    stored = jnp.stack([a | b & 0x7800 for a, b in zip(planes, spare, strict=True)], axis=2)
    stored = stored.astype(jnp.uint16).reshape(TILE_ROWS, -1, 8, _THREADS, 2).swapaxes(2, 3)
    codes = lax.bitcast_convert_type(stored, jnp.uint8).reshape(TILE_ROWS, -1, STEP_BYTES)
    codes = codes.swapaxes(0, 1).reshape(TILE_ROWS, -1)
    return Lossless(codes, bases[:, 0].astype(jnp.uint32) * _twice(1), lists), fits.all()


def can_pack(shape: tuple[int, ...]) -> bool:
    return shape[0] % TILE_ROWS == shape[1] % TILE_COLUMNS == 0


def pack(weight: Float[Array, "n k"]) -> tuple[Lossless, Bool[Array, ""]]:
    """Pack a bfloat16 matrix of whole tiles. The result is valid only if the flag is true.

    The flag is false if a tile has more outliers than its list holds, as in a pruned matrix.
    """
    panels = weight.reshape(-1, TILE_ROWS, weight.shape[1])
    (codes, bases, lists), fits = lax.map(_pack_panel, panels, batch_size=_PANELS_AT_ONCE)
    return Lossless(codes.reshape(len(weight), -1), bases.ravel(), lists), fits.all()


def unpack_all(weight: Lossless) -> Float[Array, "n k"]:
    """Undo `pack`, a few panels at a time."""
    panels = jnp.arange(len(weight.codes)).reshape(-1, TILE_ROWS)
    return lax.map(weight.unpack, panels, batch_size=_PANELS_AT_ONCE).reshape(panels.size, -1)
