"""The reference for a mixture of experts. No row is dropped, and only the chosen experts are read.

Each row is copied once for each of its experts, into tiles of rows that share an expert. A grouped
matmul multiplies every tile by its own expert's weight. If all the rows fit in one tile, nothing is
copied, and every chosen expert takes that tile.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import (
    narrow_exp,
    no_fma,
    ordered_sum,
    pad_axis,
    round_up,
    sum_partials,
)
from pallas_kernels.device import gather_rows
from pallas_kernels.matmul.reference import gated_matmul, matmul
from pallas_kernels.quantised import Matrix, stacked_part

MIN_TILE, MAX_TILE = 8, 64

Tiles = Int[Array, " tiles"]
"""The expert of each tile of rows. A tile is idle if that is outside the range of experts."""


class Routes(NamedTuple):
    """Each row's experts, likeliest first, and the weights of their outputs."""

    experts: Int[Array, "rows top_k"]
    weights: Float[Array, "rows top_k"]


def route(
    partials: Float[Array, "k_splits padded_rows experts"],
    *,
    rows: int,
    top_k: int,
    renormalise: bool,
) -> tuple[Array, Array]:
    """Choose `top_k` experts for each of the first `rows` rows, and return the fields of `Routes`.

    `partials` sums to the router's logits, and the lower index wins a tie. The weights are the softmax
    over the chosen experts if `renormalise` is set, and otherwise their shares of the softmax over all.
    """
    logits = sum_partials(partials)[:rows]
    best, experts = lax.top_k(logits, top_k)
    shares = narrow_exp(best - best[:, :1])
    total = ordered_sum(shares if renormalise else narrow_exp(logits - best[:, :1]))
    return experts, shares / total[:, None]


def tile_shape(rows: int, top_k: int, count: int) -> tuple[int, int]:
    """Return the most tiles that any routing can fill, and the rows in one.

    A tile has about twice the rows that an expert gets on average.
    """
    copies = rows * top_k
    size = min(round_up(min(-(-2 * copies // count), rows), MIN_TILE), MAX_TILE)
    return (copies + min(count, copies) * (size - 1)) // size, size


class _Dispatch(NamedTuple):
    """The inputs of a grouped matmul, and the row of its output for each choice of an expert."""

    x: Array
    tiles: Tiles
    size: int
    places: Int[Array, " choices"]


def _share_one_tile(x: Array, experts: Array) -> _Dispatch:
    """Give each choice of an expert a tile. It is idle if an earlier row has chosen the same expert."""
    (rows, top_k), flat = experts.shape, experts.reshape(-1)
    choices = jnp.arange(len(flat))
    first = choices if rows == 1 else (flat[:, None] == flat[None]).argmax(1)
    tiles = flat if rows == 1 else jnp.where(first == choices, flat, -1)
    return _Dispatch(pad_axis(x, 0, MIN_TILE), tiles, MIN_TILE, first * MIN_TILE + choices // top_k)


def _group_by_expert(x: Array, experts: Array, count: int) -> _Dispatch:
    rows, top_k = experts.shape
    tiles, size = tile_shape(rows, top_k, count)
    chosen = experts.reshape(-1, 1) == jnp.arange(count)[None]
    so_far = jnp.cumsum(chosen, axis=0)
    own_tiles = (so_far[-1] + size - 1) // size
    ends = jnp.cumsum(own_tiles)
    places = jnp.where(chosen, ((ends - own_tiles) * size)[None] + so_far - 1, 0).sum(1)
    spare = tiles * size
    sources = jnp.zeros(spare + 1, jnp.int32)
    sources = sources.at[jnp.where(chosen.any(1), places, spare)].set(
        jnp.arange(rows * top_k) // top_k
    )
    owners = (ends[None] <= jnp.arange(tiles)[:, None]).sum(1)
    return _Dispatch(x[sources[:spare]], owners, size, places)


def mix_experts(
    run_experts: Callable[[Array, Tiles, int], Array],
    x: Float[Array, "padded_rows hidden"],
    routes: Routes,
    count: int,
) -> Float[Array, "rows hidden"]:
    """Return the weighted sum of each routed row's experts in float32, added from the likeliest on.

    `run_experts(x, tiles, size)` runs each tile through its expert, as `grouped_matmul` does. An expert
    outside `range(count)` belongs to another device, and adds nothing.
    """
    experts, weights = routes
    x, tiles, size, places = (
        _share_one_tile(x, experts) if len(x) <= MIN_TILE else _group_by_expert(x, experts, count)
    )
    outputs = run_experts(x, tiles, size)[places].reshape(*experts.shape, -1)
    is_here = (experts >= 0) & (experts < count)
    terms = jnp.where(is_here[..., None], no_fma(outputs * weights[..., None]), 0)
    return sum_partials(terms.swapaxes(0, 1))


def _tile_by_tile(
    operation: Callable[..., Array],
    x: Array,
    weights: list[Matrix],
    tiles: Tiles,
    size: int,
    count: int,
) -> Array:
    """Call `operation(rows, *weights)` for each tile that is not idle, with its expert's weights."""
    x, is_idle = x.reshape(-1, size, x.shape[1]), (tiles < 0) | (tiles >= count)
    busy_first = jnp.argsort(is_idle)

    def run(index: Array) -> Array:
        part = functools.partial(gather_rows, ids=tiles[index])
        return operation(
            x[index % len(x)], *(stacked_part(weight, count, part) for weight in weights)
        )

    def fill(rank: Array, out: Array) -> Array:
        return out.at[busy_first[rank]].set(run(busy_first[rank]))

    one = jax.eval_shape(run, jnp.int32(0))
    out = lax.fori_loop(0, (~is_idle).sum(), fill, jnp.zeros((len(tiles), *one.shape), one.dtype))
    return out.reshape(-1, out.shape[-1])


def grouped_matmul(
    x: Float[Array, "rows k"], weight: Matrix, *, tiles: Tiles, size: int, count: int
) -> Float[Array, "1 tile_rows n"]:
    """Like `matmul`, with the weight of each tile's expert. An idle tile's result may be anything.

    `x` has `size` rows for each tile, or a single tile that they all share. `weight` has the rows of
    `count` experts.
    """
    return _tile_by_tile(
        lambda *pair: matmul(*pair, split_k=False)[0], x, [weight], tiles, size, count
    )[None]


def grouped_gated_matmul(
    x: Float[Array, "rows k"], gate: Matrix, up: Matrix, *, tiles: Tiles, size: int, count: int
) -> Float[Array, "tile_rows n"]:
    """Like `gated_matmul`, with the weights of each tile's expert."""
    return _tile_by_tile(gated_matmul, x, [gate, up], tiles, size, count)
