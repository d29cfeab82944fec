"""The router's choice of experts, in one launch. A thread block takes one row."""

import functools
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.gpu.layouts import IN_EACH_WARP
from pallas_kernels.mosaic import Launcher, load_sum

_LANES, _SIGN = 32, np.uint32(2**31)


def _to_key(x: Array) -> Array:
    """Map a float32 to an unsigned integer of the same order, since a warp's integer maximum is fast."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return bits ^ ((bits >> np.uint32(31)) * (_SIGN - 1) | _SIGN)


def _from_key(key: Array) -> Array:
    bits = key ^ (((key ^ _SIGN) >> np.uint32(31)) * (_SIGN - 1) | _SIGN)
    return lax.bitcast_convert_type(bits, jnp.float32)


@functools.partial(jax.jit, static_argnames=("launch", "rows", "top_k", "renormalise"))
def route(
    launch: Launcher, partials: Array, *, rows: int, top_k: int, renormalise: bool
) -> tuple[Array, Array]:
    """See `pallas_kernels.experts.reference.route`."""
    last, partials = partials.shape[2] - 1, pad_axis(partials, 2, _LANES, -jnp.inf)

    def body(partials_ref: Any, experts_ref: Any, weights_ref: Any) -> None:
        row = lax.axis_index("row")
        logits = load_sum(partials_ref.at[:, row], IN_EACH_WARP)
        keys = _to_key(logits)
        columns = plgpu.broadcasted_iota(jnp.int32, logits.shape, 0, layout=IN_EACH_WARP)
        best, experts = [], []
        for _ in range(top_k):
            best.append(keys.max())
            experts.append(jnp.minimum(jnp.where(keys == best[-1], columns, last).min(), last))
            keys = jnp.where(columns == experts[-1], np.uint32(0), keys)
        best = [_from_key(key) for key in best]
        shares = [jnp.exp(logit - best[0]) for logit in best]
        total = sum(shares[1:], shares[0]) if renormalise else jnp.exp(logits - best[0]).sum()
        for rank, (expert, share) in enumerate(zip(experts, shares, strict=True)):
            experts_ref[row, rank], weights_ref[row, rank] = expert, share / total

    out = tuple(jax.ShapeDtypeStruct((rows, top_k), dtype) for dtype in (jnp.int32, jnp.float32))
    return launch(body, "route", approximate=True, out_type=out, grid=(rows,), grid_names=("row",))(
        partials
    )
