"""The reference for a mixture of experts. No row is dropped, and only the chosen experts are read.

Each row is copied once for each of its experts, into tiles of rows that share an expert. A grouped
matmul multiplies every tile by its own expert's weight.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import narrow_exp, no_fma, ordered_sum, round_up, sum_partials
from pallas_kernels.device import gather_rows
from pallas_kernels.matmul.reference import gated_matmul, matmul
from pallas_kernels.quantised import Matrix, stacked_part

MIN_TILE, MAX_TILE = 8, 64

Tiles = Int[Array, " tiles"]
"""The expert of each tile of rows. The idle tiles come last, and have the number of experts."""


class Routes(NamedTuple):
    """Each row's experts, likeliest first, and the weights of their outputs."""

    experts: Int[Array, "rows top_k"]
    weights: Float[Array, "rows top_k"]


def route(logits: Float[Array, "rows experts"], top_k: int, renormalise: bool) -> Routes:
    """Choose each row's `top_k` experts. The lower index wins a tie.

    The weights are the softmax over the chosen experts if `renormalise` is set, and otherwise their
    shares of the softmax over all experts.
    """
    best, experts = lax.top_k(logits, top_k)
    shares = narrow_exp(best - best[:, :1])
    total = ordered_sum(shares if renormalise else narrow_exp(logits - best[:, :1]))
    return Routes(experts, shares / total[:, None])


def tile_shape(rows: int, top_k: int, count: int) -> tuple[int, int]:
    """Return the most tiles that any routing can fill, and the rows in one.

    A tile has about twice the rows that an expert gets on average.
    """
    copies = rows * top_k
    size = min(round_up(min(-(-2 * copies // count), rows), MIN_TILE), MAX_TILE)
    return (copies + min(count, copies) * (size - 1)) // size, size


def mix_experts(
    run_experts: Callable[[Array, Tiles], Array],
    x: Float[Array, "rows hidden"],
    routes: Routes,
    count: int,
) -> Float[Array, "rows hidden"]:
    """Return the weighted sum of each row's experts in float32, added from the likeliest on.

    `run_experts(rows, tiles)` runs each tile of rows through its expert, and may return anything for
    an idle tile. An expert outside `range(count)` belongs to another device, and adds nothing.
    """
    rows, top_k = routes.experts.shape
    tiles, size = tile_shape(rows, top_k, count)
    chosen = routes.experts.reshape(-1, 1) == jnp.arange(count)[None]
    so_far = jnp.cumsum(chosen, axis=0)
    own_tiles = (so_far[-1] + size - 1) // size
    ends = jnp.cumsum(own_tiles)
    places = jnp.where(chosen, ((ends - own_tiles) * size)[None] + so_far - 1, 0).sum(1)
    is_here, spare = chosen.any(1), tiles * size
    sources = jnp.zeros(spare + 1, jnp.int32)
    sources = sources.at[jnp.where(is_here, places, spare)].set(jnp.arange(rows * top_k) // top_k)
    outputs = run_experts(x[sources[:spare]], (ends[None] <= jnp.arange(tiles)[:, None]).sum(1))
    weighted = no_fma(outputs[places] * routes.weights.reshape(-1, 1))
    terms = jnp.where(is_here[:, None], weighted, 0).reshape(rows, top_k, -1)
    return sum_partials(terms.swapaxes(0, 1))


def _tile_by_tile(
    operation: Callable[..., Array], x: Array, weights: list[Matrix], tiles: Tiles, count: int
) -> Array:
    """Call `operation(rows, *weights)` for each tile that is not idle, with its expert's weights."""
    x = x.reshape(len(tiles), -1, x.shape[1])

    def run(index: Array) -> Array:
        part = functools.partial(gather_rows, ids=tiles[index])
        return operation(x[index], *(stacked_part(weight, count, part) for weight in weights))

    one = jax.eval_shape(run, jnp.int32(0))
    empty = jnp.zeros((len(tiles), *one.shape), one.dtype)
    out = lax.fori_loop(0, (tiles < count).sum(), lambda i, out: out.at[i].set(run(i)), empty)
    return out.reshape(-1, out.shape[-1])


def grouped_matmul(
    x: Float[Array, "rows k"], weight: Matrix, *, tiles: Tiles, count: int
) -> Float[Array, "1 rows n"]:
    """Like `matmul`, with the weight of each tile's expert. `weight` has `count` experts' rows."""
    return _tile_by_tile(lambda *operands: matmul(*operands)[0], x, [weight], tiles, count)[None]


def grouped_gated_matmul(
    x: Float[Array, "rows k"], gate: Matrix, up: Matrix, *, tiles: Tiles, count: int
) -> Float[Array, "rows n"]:
    """Like `gated_matmul`, with the weights of each tile's expert."""
    return _tile_by_tile(gated_matmul, x, [gate, up], tiles, count)
