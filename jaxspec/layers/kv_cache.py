"""The KV cache: its buffers, the passes that use it, and writes to it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.cache_plan import NULL_PAGE
from jaxspec.layers.linear import unflatten_rows
from jaxspec.layers.training_attention import causal_attention
from jaxspec.layers.tree_attention import TreeAttention, first_visible
from jaxspec.protocols import Chunk, Earlier, Nodes
from jaxspec.runtime.devices import cache_dtype, on_cpu
from jaxspec.specs import Arrays, BufferSpec
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import Cache, PromptView, locate


@dataclasses.dataclass(frozen=True)
class KVCache:
    """The `LayerCache` of attention layers. It describes the buffers and holds no arrays.

    In the functional core the cache is dense: position `p` of a sequence is at index `p` of the
    "capacity" axis. In an engine it is paged, and "kv_pages" holds the page table.
    """

    kv_heads: int
    head_dim: int
    window: int | None

    def buffers(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        axes = (layers, 2, "batch", self.kv_heads, "capacity", self.head_dim)
        return (BufferSpec("kv", axes, cache_dtype(dtype), 3, paged=True, window=self.window),)

    def records(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        axes = (layers, 2, self.kv_heads, "batch", "rows", self.head_dim)
        return (BufferSpec("kv", axes, dtype, head_axis=2),)

    def scratch(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        return ()

    def training_pass(self, kernels: Kernels, shape: tuple[int, ...]) -> Callable[..., Array]:
        return lambda _, queries, new_kv, window, scale, **sinks: causal_attention(
            queries, unflatten_rows(new_kv, shape), window, scale, **sinks
        )

    def prefill_pass(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> "PrefillAttention":
        return PrefillAttention(kernels, cache, chunk)

    def verify_pass(
        self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Earlier
    ) -> TreeAttention:
        return TreeAttention(kernels, cache, nodes, earlier)

    def commit(self, kernels: Kernels, cache: Arrays, records: Arrays, *accepted: Array) -> Arrays:
        """Copy the keys and values of each accepted path into the cache, after the committed ones.

        The whole path is written. Rows past `count` lie beyond the sequence's new length, so
        attention ignores them.
        """
        committed, path, count = accepted
        if on_cpu():
            # Adding this zero orders the write after the last layer's read. In plain decoding
            # nothing else does, and XLA's CPU compiler would copy the whole cache twice per step.
            committed = committed + jnp.minimum(count, 0)
        sequences = jnp.arange(len(path))
        new = records["kv"][:, :, :, sequences[:, None], path]
        return {"kv": append(cache, new, sequences, committed)}


class PrefillAttention:
    """The prefill pass of attention layers, for one chunk of a prompt or for several packed ones.

    Each call writes one layer's new keys and values to the KV cache, and then attends to the cache.
    """

    def __init__(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> None:
        self._kernels, self._cache, self._chunk, self._last = kernels, cache, chunk, chunk.positions

    def __call__(
        self,
        layer: int,
        queries: Array,
        new_kv: Array,
        window: int | None,
        scale: float,
        **sinks: Array,
    ) -> Array:
        sequence, start = self._chunk.sequence, self._chunk.start
        entries = unflatten_rows(new_kv, (start.size, new_kv.shape[2] // start.size))[None]
        kv = append(self._cache, entries, sequence.reshape(-1), start.reshape(-1), layer)
        self._cache, pages = self._cache | {"kv": kv}, self._cache.get("kv_pages")
        view = PromptView(sequence, first_visible(self._last, window), self._last)
        options = {"scale": scale, "pages": pages, **sinks}
        return self._kernels.prompt_attention(queries, kv, jnp.int32(layer), view, **options)

    def results(self) -> Arrays:
        return {"kv": self._cache["kv"]}


def append(
    cache: Arrays,
    entries: Float[Array, "written_layers 2 kv_heads entries rows head"],
    sequences: Int[Array, " entries"],
    start: Int[Array, " entries"],
    first_layer: int = 0,
) -> Cache:
    """Write keys and values to `cache["kv"]`. Entry `i` goes to `sequences[i]`, from `start[i]` on.

    Padding rows are written too. The plan's headroom leaves space for them, and they are
    overwritten before the sequence grows to include their positions. In a paged cache, a round's
    rows are dropped where the sequence has no page.
    """
    kv, pages = cache["kv"], cache.get("kv_pages")
    _, _, pool, heads, page_size, width = kv.shape
    entries = entries.swapaxes(2, 3).astype(kv.dtype)
    # Only a prefill chunk has as many rows as a page, and it begins where a page does.
    if len(sequences) == 1 and (pages is None or entries.shape[4] == page_size):
        page, slot = locate(kv, pages, sequences[0], start[0])
        return lax.dynamic_update_slice(kv, entries, (first_layer, 0, page, 0, slot, 0))
    # XLA scatters whole rows of a flattened cache in place, without a transpose.
    layer, k_or_v, entry, head, row = (
        lax.broadcasted_iota(jnp.int32, entries.shape[:-1], axis) for axis in range(5)
    )
    page, slot = locate(kv, pages, sequences[entry], start[entry] + row)
    if pages is not None:  # each dropped row gets an index of its own, beyond the page
        slot = jnp.where(page == NULL_PAGE, page_size + entry * entries.shape[4] + row, slot)
    lane = (((first_layer + layer) * 2 + k_or_v) * pool + page) * heads + head
    flat = kv.reshape(-1, page_size, width).at[lane.ravel(), slot.ravel()]
    return flat.set(entries.reshape(-1, width), unique_indices=True, mode="drop").reshape(kv.shape)
