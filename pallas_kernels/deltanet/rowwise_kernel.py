"""The kernels for a Gated DeltaNet layer's per-token work around its recurrence.

One thread block handles one head of one token.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.deltanet.reference import WIDTH, DeltaSteps
from pallas_kernels.deltanet.rowwise_reference import UNIT_EPS, ConvWeights
from pallas_kernels.gpu import fp4_order
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher, load, load_sum, row_layout, store, when
from pallas_kernels.quantised import dequantised

_HEAD = row_layout(WIDTH)


def _columns(head: Array) -> Any:
    return pl.ds(pl.multiple_of(head * WIDTH, WIDTH), WIDTH)


def _wide(ref: Any) -> Array:
    """Load a vector, widened to float32."""
    return load(ref, row_layout(ref.shape[0])).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("launch", "key_heads", "key"))
def tree_steps(
    launch: Launcher, conv: ConvWeights, x: Array, partials: Array, windows: Array, layer: Array,
    places: Array, *, key_heads: int, key: int,
) -> tuple[Array, Array, DeltaSteps]:  # fmt: skip
    """See `pallas_kernels.deltanet.rowwise_reference.tree_steps`.

    Each head has an extra thread block that projects its decay rate and its `beta`, which is faster
    than launching a matmul for them.
    """
    (batch, nodes, taps), (earlier, channels) = places.shape, windows.shape[2:]
    heads = conv.decay.shape[1]
    assert (key, channels) == (WIDTH, (2 * key_heads + heads) * WIDTH)
    conv_blocks = channels // WIDTH

    def body(
        conv: Any, x_ref: Any, partials_ref: Any, windows_ref: Any, layer_ref: Any, places_ref: Any,
        conv_input_ref: Any, queries_ref: Any, out: Any,
    ) -> None:  # fmt: skip
        row, task = lax.axis_index("row"), lax.axis_index("task")
        here, columns = (lax.div(row, nodes), lax.rem(row, nodes)), _columns(task)

        def tap_input(tap: int) -> Array:
            place = places_ref[*here, tap]
            current = load_sum(partials_ref.at[:, jnp.maximum(place, 0), columns], _HEAD)
            slot = earlier + jnp.clip(place, -earlier, -1)
            old = _wide(windows_ref.at[here[0], layer_ref[0], slot, columns])
            old = jnp.where(place >= -earlier, old, 0)
            return jnp.where(place >= 0, current.astype(jnp.float32), old).astype(x.dtype)

        @when(task < conv_blocks)
        def _() -> None:
            history = [tap_input(tap) for tap in range(taps)]
            terms = [
                _wide(conv.filter.at[columns, tap]) * value.astype(jnp.float32)
                for tap, value in enumerate(history)
            ]
            convolved = swiglu(functools.reduce(jnp.add, terms), 1.0)
            store(conv_input_ref.at[*here, columns], history[-1])

            @when(task < 2 * key_heads)
            def _() -> None:
                unit = convolved * lax.rsqrt(jnp.sum(convolved * convolved) + UNIT_EPS)
                index = task - key_heads
                when(index < 0)(lambda: store(queries_ref.at[*here, task], unit * key**-0.5))
                when(index >= 0)(lambda: store(out.keys.at[*here, index], unit))

            @when(task >= 2 * key_heads)
            def _() -> None:
                store(out.values.at[*here, task - 2 * key_heads], convolved)

        @when(task >= conv_blocks)
        def _() -> None:
            head = task - conv_blocks
            log_scale, bias = (conv.decay[which, head].astype(jnp.float32) for which in range(2))
            terms = [_wide(x_ref.at[row]) * _wide(conv.rates.at[head + i]) for i in (0, heads)]
            rate, beta = map(jnp.sum, terms)
            softplus = jnp.maximum(rate + bias, 0) + jnp.log(1 + jnp.exp(-jnp.abs(rate + bias)))
            out.log_decay[*here, head] = -jnp.exp(log_scale) * softplus
            out.beta[*here, head] = 1 / (1 + jnp.exp(-beta))

    def per_node(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, nodes, *shape), dtype)

    keys, values, rates = per_node(key_heads, key), per_node(heads, WIDTH), per_node(heads)
    steps: Any = DeltaSteps._make((keys, values, rates, rates))
    return launch(
        body,
        "delta_steps",
        out_type=(per_node(channels, dtype=x.dtype), keys, steps),
        grid=(conv_blocks + heads, batch * nodes),
        grid_names=("task", "row"),
    )(conv._replace(rates=dequantised(conv.rates)), x, partials, windows, layer.reshape(1), places)


@functools.partial(jax.jit, static_argnames=("launch", "eps", "for_fp4"))
def gated_norm(
    launch: Launcher,
    read: Array,
    partials: Array,
    weight: Array,
    *,
    eps: float,
    for_fp4: bool = False,
) -> Array:
    """See `pallas_kernels.deltanet.rowwise_reference.gated_norm`.

    Padding rows are computed from the last row of `read`, whereas the reference zeroes them.
    """
    (live_rows, heads, value), rows = read.shape, partials.shape[1]
    assert value == WIDTH
    assert partials.shape[2] % WIDTH == 0
    out = fp4_order.Output(rows, heads * WIDTH, weight.dtype, for_fp4)

    def body(read_ref: Any, partials_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        x, scale = _wide(read_ref.at[jnp.minimum(row, live_rows - 1), head]), _wide(weight_ref)
        columns = _columns(partials.shape[2] // WIDTH - heads + head)
        gate = load_sum(partials_ref.at[:, row, columns], _HEAD)
        normed = x * lax.rsqrt(jnp.sum(x * x) / WIDTH + eps) * scale
        out.store(out_ref, row, head, swiglu(gate, normed))

    kernel = launch(
        body, "gated_norm", out_type=out.type, grid=(heads, rows), grid_names=("head", "row")
    )
    return out.result(kernel(read, partials, weight))
