"""The references for a Gated DeltaNet layer's per-token work before and after its recurrence.

Before the recurrence come a short causal convolution, the L2 norm of the queries and keys, and the
decay and `beta`. After it comes a gated RMSNorm. A *tap* here is one position of the convolution's
filter.
"""

from collections.abc import Sequence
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
    round_to,
    sum_partials,
)
from pallas_kernels.deltanet.reference import DeltaSteps, where_live
from pallas_kernels.matmul.reference import matmul, swiglu
from pallas_kernels.quantised import Matrix

UNIT_EPS = 1e-6
"""The epsilon of the L2 norm that scales queries and keys to unit length."""


class ConvWeights(NamedTuple):
    """The weights between a layer's input projection and its recurrence."""

    filter: Float[Array, "channels taps"]
    rates: Matrix
    """The projection from the layer's input to each head's decay rate, then each head's `beta`."""
    decay: Float[Array, "2 heads"]
    """The checkpoint's `A_log` and `dt_bias`: the log of each decay rate's scale, and its bias."""


def _normed(x: Array, squares: int = 1, eps: float = UNIT_EPS) -> Array:
    """Scale the last axis so that its squares add up to `squares`, summing in a fixed order."""
    return x * lax.rsqrt(no_fma(ordered_sum(no_fma(x * x)) / squares) + eps)[..., None]


def _for_each_row(vector: Array, rows: tuple[int, ...]) -> Array:
    return lax.broadcast(vector.astype(jnp.float32), rows)


def _convolve(
    conv_filter: Array, history: Sequence[Float[Array, "*rows channels"]], key_heads: int, key: int
) -> tuple[Array, Array, Float[Array, "*rows value_channels"]]:
    """Return each token's queries, keys and values. `history` holds each tap's input, oldest first."""
    rows = history[0].shape[:-1]
    taps = (
        _for_each_row(conv_filter[:, tap], rows) * x.astype(jnp.float32)
        for tap, x in enumerate(history)
    )
    convolved = swiglu(sum(map(no_fma, taps), jnp.float32(0)), 1)
    queries, keys, values = jnp.split(convolved, [n * key_heads * key for n in (1, 2)], -1)
    queries, keys = (_normed(x.reshape(*rows, key_heads, key)) for x in (queries, keys))
    return queries * key**-0.5, keys, values


def gates(conv: ConvWeights, rates: Float[Array, "*rows two_heads"]) -> tuple[Array, Array]:
    """Return each head's `log_decay` and `beta`. `rates` is the layer's input projected by `conv.rates`."""
    rate, beta = jnp.split(rates, 2, -1)
    log_scale, bias = (_for_each_row(x, rates.shape[:-1]) for x in conv.decay)
    return -narrow_exp(log_scale) * jax.nn.softplus(rate + bias), jax.nn.sigmoid(beta)


def convolve_prompt(
    conv_filter: Float[Array, "channels taps"],
    inputs: Float[Array, "earlier_and_rows channels"],
    count: Int[Array, ""],
    *,
    key_heads: int,
    key: int,
) -> tuple[Array, Array, Float[Array, "rows value_channels"]]:
    """Return the queries, keys and values of consecutive tokens, with zeros after the first `count`.

    `inputs` begins with the `taps - 1` inputs before the first token.
    """
    rows = len(inputs) - conv_filter.shape[1] + 1
    history = [inputs[tap : tap + rows] for tap in range(conv_filter.shape[1])]
    results = _convolve(conv_filter, history, key_heads, key)
    return jax.tree.map(lambda x: where_live(jnp.arange(rows) < count, x), results)


def tree_steps(
    conv: ConvWeights,
    x: Float[Array, "rows hidden"],
    partials: Float[Array, "k_splits records width"],
    windows: Float[Array, "batch layers earlier channels"],
    layer: Int[Array, ""],
    places: Int[Array, "batch nodes taps"],
    *,
    key_heads: int,
    key: int,
) -> tuple[
    Float[Array, "batch nodes channels"], Float[Array, "batch nodes key_heads key"], DeltaSteps
]:
    """Return each tree node's own input to the convolution, its queries and its `DeltaSteps`.

    Node `n` of sequence `b` is row `b * nodes + n` of `x`. `windows` holds the convolution's inputs
    for each sequence's last committed tokens. `places` says where each tap of a node finds its
    input:

    - A place of 0 or more is a row of `partials`, the input projection's split-K partial sums. The
      input is that row's first `channels` columns, rounded to the dtype of `x`.
    - A negative place counts from the end of the sequence's window. One before the window's start
      gives zeros.
    """
    (batch, nodes, _), (earlier, channels) = places.shape, windows.shape[2:]
    current = round_to(sum_partials(partials)[:, :channels], x.dtype)[jnp.maximum(places, 0)]
    old = windows[jnp.arange(batch)[:, None, None], layer, earlier + jnp.clip(places, -earlier, -1)]
    history = jnp.where(places[..., None] >= 0, current, where_live(places >= -earlier, old))
    rates = matmul(x[: batch * nodes], conv.rates, split_k=False).reshape(batch, nodes, -1)
    inputs = jnp.unstack(history, axis=2)
    queries, keys, values = _convolve(conv.filter, inputs, key_heads, key)
    values = values.reshape(batch, nodes, conv.decay.shape[1], -1)
    steps = DeltaSteps(keys, values, *gates(conv, rates))
    # The barrier makes verify use exactly the numbers that commit later reads from the records.
    queries, steps = lax.optimization_barrier((queries, steps))
    return inputs[-1], queries, steps


def gated_norm(
    read: Float[Array, "live_rows heads value"],
    partials: Float[Array, "k_splits rows width"],
    weight: Float[Array, " value"],
    *,
    eps: float,
    for_fp4: bool = False,
) -> Float[Array, "rows heads_by_value"]:
    """Apply RMSNorm to each head of the recurrence's output `read`, and multiply by a SiLU gate.

    The gate is the last columns of `partials`, the input projection's split-K partial sums. The
    result has as many rows as `partials`, and those past the end of `read` are padding. `for_fp4`
    is a hint that an NVFP4 matmul reads the result. It changes only a kernel's speed.
    """
    del for_fp4
    rows, heads, value = read.shape
    scale = lax.broadcast(weight.astype(jnp.float32), (rows, heads))
    normed = (_normed(read, value, eps) * scale).reshape(rows, -1)
    gate = sum_partials(partials)[:rows, -heads * value :]
    return pad_axis(round_to(swiglu(gate, normed), weight.dtype), 0, partials.shape[1])
