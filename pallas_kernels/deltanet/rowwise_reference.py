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


def make_steps(
    conv: ConvWeights,
    history: Sequence[Float[Array, "*rows channels"]],
    rates: Float[Array, "*rows two_heads"],
    key_heads: int,
    key: int,
) -> tuple[Float[Array, "*rows key_heads key"], DeltaSteps]:
    """Compute each token's queries and its `DeltaSteps`.

    `history` holds the convolution's input at each tap, oldest first and the token's own last.
    `rates` is the layer's input projected by `conv.rates`.
    """
    rows, heads = rates.shape[:-1], conv.decay.shape[1]

    def broadcast(vector: Array) -> Array:
        return lax.broadcast(vector.astype(jnp.float32), rows)

    taps = (broadcast(conv.filter[:, tap]) * x.astype(jnp.float32) for tap, x in enumerate(history))
    convolved = swiglu(sum(map(no_fma, taps), jnp.float32(0)), 1)
    queries, keys, values = jnp.split(convolved, [n * key_heads * key for n in (1, 2)], -1)
    queries, keys = (_normed(x.reshape(*rows, key_heads, key)) for x in (queries, keys))
    (rate, beta), (log_scale, bias) = jnp.split(rates, 2, -1), map(broadcast, conv.decay)
    log_decay = -narrow_exp(log_scale) * jax.nn.softplus(rate + bias)
    step = DeltaSteps(keys, values.reshape(*rows, heads, -1), log_decay, jax.nn.sigmoid(beta))
    # The barrier makes verify use exactly the numbers that commit later reads from the records.
    return lax.optimization_barrier((queries * key**-0.5, step))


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
    return inputs[-1], *make_steps(conv, inputs, rates, key_heads, key)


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
