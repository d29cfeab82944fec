"""The reference for the bias, QK norm and RoPE that follow a fused QKV projection."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from pallas_kernels.batch_invariant import no_fma, round_to, sum_partials
from pallas_kernels.norm.reference import rms_norm


class Rotation(NamedTuple):
    """RoPE's cosines and sines for each row. Element `j` of a head rotates with `j + half`."""

    cos: Float[Array, "rows half"]
    sin: Float[Array, "rows half"]


def has_rope_kernel(head_dim: int, rotary_dim: int) -> bool:
    """Return whether the Pallas backend has a kernel for these widths. If not, it takes `qkv_rope` below."""
    return head_dim % 64 == rotary_dim % 64 == 0


def qkv_rope(
    partials: Float[Array, "k_splits rows width"],
    bias: Float[Array, " width"] | None,
    norms: Float[Array, "2 head"] | None,
    rotation: Rotation,
    *,
    kv_heads: int,
    eps: float,
    dtype: DTypeLike,
    pass_through_dims: int = 0,
    gated: bool = False,
) -> tuple[Float[Array, "kv_heads query_rows group head"], Float[Array, "2 kv_heads rows head"]]:
    """Sum a QKV projection's split-K partial sums, add the bias, and apply QK norm and RoPE.

    The `width` axis holds the query heads, if any, then the key heads, then the value heads.
    `norms` holds the RMSNorm weights of the queries and of the keys. RoPE leaves a head's last
    `pass_through_dims` elements alone. If `gated`, each query head is followed by its output gate, which is
    skipped.

    Returns the queries, grouped by the KV head that they read, and the keys stacked on the values.
    A kernel may append unused query rows.
    """
    x = sum_partials(partials)
    if bias is not None:
        x = x + bias.astype(jnp.float32)[None]
    rows, half = rotation.cos.shape
    head = 2 * half + pass_through_dims
    x = x.reshape(rows, -1, head)
    if gated:
        x = jnp.concatenate([x[:, : -2 * kv_heads : 2], x[:, -2 * kv_heads :]], axis=1)
    query_heads = x.shape[1] - 2 * kv_heads
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]

    def rotate(heads: Array, which: int) -> Array:
        if norms is not None:
            heads = rms_norm(heads, norms[which], eps, ordered=True)
        low, high, rest = jnp.split(heads, [half, 2 * half], axis=-1)
        first = no_fma(low * cos) - no_fma(high * sin)
        second = no_fma(high * cos) + no_fma(low * sin)
        return jnp.concatenate([first, second, rest], axis=-1)

    queries = rotate(x[:, :query_heads], 0).reshape(rows, kv_heads, query_heads // kv_heads, head)
    new_kv = jnp.stack([rotate(x[:, query_heads:-kv_heads], 1), x[:, -kv_heads:]])
    return round_to(queries.swapaxes(0, 1), dtype), round_to(new_kv.swapaxes(1, 2), dtype)
