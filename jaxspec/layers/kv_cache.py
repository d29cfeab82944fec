"""The KV cache: its buffers, the passes that use it, and writes to it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.layers.linear import unflatten_rows
from jaxspec.layers.training_attention import causal_attention
from jaxspec.layers.tree_attention import TreeAttention, first_visible
from jaxspec.protocols import Chunk, Earlier, Nodes
from jaxspec.runtime.devices import cache_dtype, on_cpu
from jaxspec.specs import Arrays, BufferSpec
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import Cache, PromptView


@dataclasses.dataclass(frozen=True)
class KVCache:
    """The `LayerCache` of attention layers. Position `p` of a sequence is stored in slot `p`."""

    kv_heads: int
    head_dim: int

    def buffers(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        axes = (layers, 2, "batch", self.kv_heads, "capacity", self.head_dim)
        return (BufferSpec("kv", axes, cache_dtype(dtype), head_axis=3),)

    def records(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        axes = (layers, 2, self.kv_heads, "batch", "rows", self.head_dim)
        return (BufferSpec("kv", axes, dtype, head_axis=2),)

    def scratch(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        return ()

    def training_pass(self, kernels: Kernels, shape: tuple[int, ...]) -> Callable[..., Array]:
        return lambda _, queries, new_kv, window, scale: causal_attention(
            queries, unflatten_rows(new_kv, shape), window, scale
        )

    def prefill_pass(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> "PrefillAttention":
        return PrefillAttention(kernels, cache["kv"], chunk)

    def verify_pass(
        self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Earlier
    ) -> TreeAttention:
        return TreeAttention(kernels, cache["kv"], nodes, earlier)

    def commit(self, kernels: Kernels, cache: Arrays, records: Arrays, *accepted: Array) -> Arrays:
        committed, path, count = accepted
        # The whole path is written, and the slots past `count` stay dead.
        if on_cpu():
            # This adds zero. In plain decoding nothing else orders the write after the last layer's
            # read, and XLA's CPU compiler would then copy the whole cache twice in each step.
            committed = committed + jnp.minimum(count, 0)
        sequences = jnp.arange(len(path))
        new = records["kv"][:, :, :, sequences[:, None], path]
        return {"kv": append(cache["kv"], new, sequences, committed)}


class PrefillAttention:
    """The attention of each layer for one chunk of a prompt, which goes into the cache first."""

    def __init__(self, kernels: Kernels, cache: Cache, chunk: Chunk) -> None:
        self._kernels, self._cache, self._chunk, self._last = kernels, cache, chunk, chunk.positions

    def __call__(
        self, layer: int, queries: Array, new_kv: Array, window: int | None, scale: float
    ) -> Array:
        sequence, start = self._chunk.sequence, self._chunk.start
        self._cache = append(
            self._cache, new_kv[None, :, :, None], sequence[None], start[None], layer
        )
        view = PromptView(sequence, first_visible(self._last, window), self._last)
        return self._kernels.prompt_attention(
            queries, self._cache, jnp.int32(layer), view, scale=scale
        )

    def results(self) -> Arrays:
        return {"kv": self._cache}


def append(
    cache: Cache,
    entries: Float[Array, "written_layers 2 kv_heads entries rows head"],
    sequences: Int[Array, " entries"],
    start: Int[Array, " entries"],
    first_layer: int = 0,
) -> Cache:
    """Write each entry's rows to its sequence from `start` on.

    All rows are written, padding included: the plan's headroom holds them, and they are overwritten
    before their slots come alive.
    """
    entries = entries.swapaxes(2, 3).astype(cache.dtype)
    if len(sequences) == 1:
        return lax.dynamic_update_slice(
            cache, entries, (first_layer, 0, sequences[0], 0, start[0], 0)
        )
    # Whole rows of a flat cache are the form that XLA scatters in place, without a transpose.
    layer, which, entry, head, row = (
        lax.broadcasted_iota(jnp.int32, entries.shape[:-1], axis) for axis in range(5)
    )
    _, _, batch, heads, capacity, width = cache.shape
    lane = (((first_layer + layer) * 2 + which) * batch + sequences[entry]) * heads + head
    flat = cache.reshape(-1, capacity, width)
    flat = flat.at[lane.ravel(), (start[entry] + row).ravel()].set(
        entries.reshape(-1, width), unique_indices=True
    )
    return flat.reshape(cache.shape)
