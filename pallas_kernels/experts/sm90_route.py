"""The router's choice of experts for Hopper, in one launch. A thread block takes one row."""

import functools
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.mosaic import Launcher, load_sum

_LANES = 32
_IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((_LANES,), (1,))),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(-2,),
    vector_dim=-1,
)
"""A register layout in which every warp holds the whole vector, so that a reduction needs no barrier."""


@functools.partial(jax.jit, static_argnames=("launch", "rows", "top_k", "renormalise"))
def route(
    launch: Launcher, partials: Array, *, rows: int, top_k: int, renormalise: bool
) -> tuple[Array, Array]:
    """See `pallas_kernels.experts.reference.route`."""
    last, partials = partials.shape[2] - 1, pad_axis(partials, 2, _LANES, -jnp.inf)

    def body(partials_ref: Any, experts_ref: Any, weights_ref: Any) -> None:
        row = lax.axis_index("row")
        logits = remaining = load_sum(partials_ref.at[:, row], _IN_EACH_WARP)
        columns = plgpu.broadcasted_iota(jnp.int32, logits.shape, 0, layout=_IN_EACH_WARP)
        best = []
        for rank in range(top_k):
            best.append(remaining.max())
            experts_ref[row, rank] = expert = jnp.where(remaining == best[-1], columns, last).min()
            remaining = jnp.where(columns == expert, -jnp.inf, remaining)
        shares = [jnp.exp(logit - best[0]) for logit in best]
        total = sum(shares[1:], shares[0]) if renormalise else jnp.exp(logits - best[0]).sum()
        for rank, share in enumerate(shares):
            weights_ref[row, rank] = share / total

    out = tuple(jax.ShapeDtypeStruct((rows, top_k), dtype) for dtype in (jnp.int32, jnp.float32))
    return launch(body, "route", out_type=out, grid=(rows,), grid_names=("row",))(partials)
