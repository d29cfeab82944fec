"""The reference for a mixture of experts. No row is dropped, and only the chosen experts are read."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import narrow_exp, no_fma, ordered_sum, round_up, sum_partials

MIN_TILE, MAX_TILE = 8, 128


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


def mix_experts(
    run_expert: Callable[[Array, Array], Array],
    x: Float[Array, "rows hidden"],
    routes: Routes,
    count: int,
) -> Float[Array, "rows hidden"]:
    """Return the weighted sum of each row's experts in float32, added from the likeliest on.

    The rows are sorted by expert, and `run_expert(expert, rows)` runs one tile of them at a time. So
    the result is batch invariant if `run_expert` is. An expert outside `range(count)` belongs to
    another device, and adds nothing.
    """
    (rows, top_k), hidden = routes.experts.shape, x.shape[1]
    tile = min(
        round_up(-(-2 * rows * top_k // count), MIN_TILE), round_up(rows, MIN_TILE), MAX_TILE
    )
    is_here = (routes.experts >= 0) & (routes.experts < count)
    experts = jnp.where(is_here, routes.experts, count).ravel()
    order = jnp.argsort(experts, stable=True)
    sorted_rows = jnp.pad(order // top_k, (0, tile))
    sizes = (experts[:, None] == jnp.arange(count)[None]).sum(0)
    tiles = (sizes + tile - 1) // tile
    first_row, first_tile = jnp.cumsum(sizes) - sizes, jnp.cumsum(tiles) - tiles

    def run_tile(index: Array, outputs: Array) -> Array:
        # A tile may reach into the rows of later experts, whose own tiles then overwrite them.
        expert = (first_tile + tiles <= index).sum()
        start = first_row[expert] + (index - first_tile[expert]) * tile
        out = run_expert(expert, x[lax.dynamic_slice_in_dim(sorted_rows, start, tile)])
        return lax.dynamic_update_slice_in_dim(outputs, out, start, 0)

    empty = jnp.zeros((rows * top_k + tile, hidden), jnp.float32)
    outputs = lax.fori_loop(0, tiles.sum(), run_tile, empty)[jnp.argsort(order)]
    weighted = no_fma(outputs.reshape(rows, top_k, hidden) * routes.weights[..., None])
    return sum_partials(jnp.where(is_here[..., None], weighted, 0).swapaxes(0, 1))
