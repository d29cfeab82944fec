"""The kernel for a Gated DeltaNet layer's convolution and L2 norms over a chunk of a prompt.

One thread block handles one head of 16 tokens.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import round_up
from pallas_kernels.deltanet.reference import WIDTH
from pallas_kernels.deltanet.rowwise_reference import UNIT_EPS
from pallas_kernels.gpu.layouts import BY_ROW
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher, broadcast, load, store, when

TOKENS = 16


@functools.partial(jax.jit, static_argnames=("launch", "key_heads", "key"))
def convolve_prompt(
    launch: Launcher, conv_filter: Array, inputs: Array, count: Array, *, key_heads: int, key: int
) -> tuple[Array, Array, Array]:
    """See `pallas_kernels.deltanet.rowwise_reference.convolve_prompt`."""
    assert key == WIDTH
    (channels, taps), shape = conv_filter.shape, (TOKENS, WIDTH)
    rows = len(inputs) - taps + 1
    full_rows, heads = round_up(rows, TOKENS), channels // WIDTH

    def body(filter_ref: Any, inputs_ref: Any, count_ref: Any, *out_refs: Any) -> None:
        first, head = lax.axis_index("rows") * TOKENS, lax.axis_index("head")
        columns = pl.ds(pl.multiple_of(head * WIDTH, WIDTH), WIDTH)

        def term(tap: int) -> Array:
            weights = load(filter_ref.at[tap, columns], BY_ROW.reduce(0)).astype(jnp.float32)
            x = load(inputs_ref.at[pl.ds(first + tap, TOKENS), columns], BY_ROW)
            return broadcast(weights, shape, 1, BY_ROW) * x.astype(jnp.float32)

        convolved = swiglu(functools.reduce(jnp.add, map(term, range(taps))), 1.0)
        live = first + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=BY_ROW) < count_ref[0]
        x = jnp.where(live, convolved, 0)

        def write(which: int, scale: float | None) -> None:
            result = x
            if scale is not None:
                factor = lax.rsqrt(jnp.sum(x * x, axis=1) + UNIT_EPS) * scale
                result = x * broadcast(factor, shape, 0, BY_ROW)
            store(out_refs[which].at[pl.ds(first, TOKENS), head - which * key_heads], result)

        kind = jnp.minimum(lax.div(head, key_heads), 2)
        for which, scale in enumerate((key**-0.5, 1.0, None)):
            when(kind == which)(functools.partial(write, which, scale))

    sizes = key_heads, key_heads, heads - 2 * key_heads
    queries, keys, values = launch(
        body,
        "convolve_prompt",
        out_type=[jax.ShapeDtypeStruct((full_rows, n, WIDTH), jnp.float32) for n in sizes],
        grid=(heads, full_rows // TOKENS),
        grid_names=("head", "rows"),
    )(conv_filter.T, jnp.pad(inputs, ((0, full_rows - rows), (0, 0))), count.reshape(1))
    return queries[:rows], keys[:rows], values[:rows].reshape(rows, -1)
