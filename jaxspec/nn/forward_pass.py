"""`ForwardPass`: the positions, the backend and the KV cache of one call of a custom model."""

from collections.abc import Callable

import jax.extend.core
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxspec.errors import PlanError, whole_number
from jaxspec.layers.kv_cache import KVCache
from jaxspec.nn.arithmetic import invariant
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma
from pallas_kernels.qkv_rope.reference import Rotation

Attend = Callable[[KVCache, Array, Array, float], Array]
"""Runs the pass's next attention layer, given its cache, queries, new keys and values, and scale."""


class ForwardPass:
    """What a model needs besides its tokens. jaxspec creates one for each call of the model.

    A call runs a flat list of rows, which may be a prompt's tokens, the nodes of several trees, or
    padding. Only `attention` knows which rows belong together.

    Attributes:
        positions: Each row's position in its sequence, as `int32[rows]`. It is always below the
            target's `max_context`.
    """

    def __init__(
        self, kernels: Kernels, positions: Array, max_context: int, dtype: str, attend: Attend
    ) -> None:
        # A tree may reach past the end of the context. No output comes from those rows.
        self.positions = jnp.minimum(positions, max_context - 1)
        self._kernels, self._max_context = kernels, max_context
        self._dtype, self._attend = jnp.dtype(dtype), attend
        self._trace = jax.extend.core.get_opaque_trace_state()

    def rope(self, x: Array, frequencies: ArrayLike) -> Array:
        """Apply rotary position embeddings to queries or keys of shape `[rows, heads, head_dim]`.

        With `n` frequencies, elements `j` and `j + n` of each head turn by `frequencies[j]` for each
        position, as in Llama. The elements from `2 * n` on are left as they are.

        Example:
            >>> run.rope(queries, 10_000 ** -(np.arange(0, head_dim, 2) / head_dim))
        """
        self._check_heads("The input of rope", x)
        rates = jnp.asarray(frequencies, jnp.float32)
        if rates.ndim != 1 or not 0 < 2 * len(rates) <= x.shape[-1]:
            raise PlanError(
                f"rope got frequencies of shape {list(rates.shape)}. Pass a list of 1 to "
                f"{x.shape[-1] // 2}, with one for each pair of a head's elements."
            )
        angles = self.positions.astype(jnp.float32)[:, None, None] * rates[None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high, rest = jnp.split(x.astype(jnp.float32), [len(rates), 2 * len(rates)], axis=-1)
        first = no_fma(low * cos) - no_fma(high * sin)
        return jnp.concatenate([first, no_fma(high * cos) + no_fma(low * sin), rest], axis=-1)

    @invariant
    def attention(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> Array:
        """Compute one layer's causal attention, as float32 of shape `[rows, heads * head_dim]`.

        Each call has its own KV cache, so every pass must make the same calls in the same order.

        Args:
            queries: An array of shape `[rows, heads, head_dim]`.
            keys: An array of shape `[rows, kv_heads, head_dim]`. Each KV head serves
                `heads / kv_heads` consecutive query heads.
            values: An array of the same shape as `keys`.
            scale: The factor on the scores. The default is `head_dim ** -0.5`.
            window: A sliding window: the number of positions that a row attends to, with its own.
        """
        self._check_attention(queries, keys, values)
        rows, kv_heads, head = keys.shape
        window = None if window is None else whole_number("window", window, 1)
        if isinstance(scale := head**-0.5 if scale is None else scale, jax.core.Tracer):
            raise PlanError(
                "attention got an array as its scale. Pass a Python number, and multiply the "
                "queries by any learned factor."
            )
        # A RoPE that turns by no angle rounds the heads, and lays them out as the backend needs.
        fused = jnp.concatenate([x.astype(jnp.float32) for x in (queries, keys, values)], axis=1)
        still = Rotation(jnp.ones((rows, head // 2)), jnp.zeros((rows, head // 2)))
        options = {"kv_heads": kv_heads, "eps": 0.0, "dtype": self._dtype}
        heads = self._kernels.qkv_rope(fused.reshape(1, rows, -1), None, None, still, **options)
        out = self._attend(KVCache(kv_heads, head, window), heads[0], heads[1], float(scale))
        return out.astype(jnp.float32)

    def _check_heads(self, name: str, x: Array) -> None:
        if x.ndim != 3 or len(x) != len(self.positions):
            raise PlanError(
                f"{name} has the shape {list(x.shape)} in a pass of {len(self.positions)} rows. "
                "Reshape it to [rows, heads, head_dim], with no batch or time axis."
            )

    def _check_attention(self, queries: Array, keys: Array, values: Array) -> None:
        if jax.extend.core.get_opaque_trace_state() != self._trace:
            raise PlanError(
                "attention was called inside a JAX transformation, such as scan, vmap, remat or "
                "jit, which is not supported. Run the layers in a Python loop."
            )
        for name, x in (("queries", queries), ("keys", keys), ("values", values)):
            self._check_heads(f"attention's argument {name}", x)
        (_, heads, head), kv_heads = queries.shape, keys.shape[1]
        if keys.shape != values.shape or keys.shape[2] != head or head % 2 or heads % kv_heads:
            raise PlanError(
                f"attention got queries {list(queries.shape)}, keys {list(keys.shape)} and values "
                f"{list(values.shape)}. Give all three the same even head_dim, and give the keys "
                "and the values one number of heads that divides the queries'."
            )
