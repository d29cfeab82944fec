"""Attention for a verify pass, which reads the KV cache and does not write to it."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxspec.layers.linear import unflatten_rows
from jaxspec.protocols import Earlier, Nodes
from jaxspec.specs import Arrays
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import TreeView


def first_visible(positions: Array, window: int | None, oldest: int = 0) -> Array:
    """Return the first position that each query attends to, under a sliding window or none."""
    if window is None:
        return jnp.full_like(positions, oldest)
    return jnp.maximum(positions - window + 1, oldest)


def flat_rows(path: Int[Array, "batch nodes path"], rows: int) -> Int[Array, "batch nodes path"]:
    """Convert row indices within each sequence to indices into the flattened batch."""
    return path + rows * lax.broadcasted_iota(jnp.int32, path.shape, 0)


class TreeAttention:
    """The verify pass of attention layers. Each call runs one layer over the tree's nodes.

    A node attends to the KV cache, to its ancestors and to itself, but to no position before
    `oldest`. The nodes' own keys and values are set aside, and `results` returns them as records.

    A draft that grows its tree one level per pass gives `earlier`: the records of the earlier
    levels, and the row at which this level's records begin.
    """

    def __init__(
        self,
        kernels: Kernels,
        cache: Arrays,
        nodes: Nodes,
        earlier: Earlier = None,
        oldest: int = 0,
    ) -> None:
        self._kernels, self._kv, self._pages = kernels, cache["kv"], cache.get("kv_pages")
        self._earlier = earlier and (earlier[0]["kv"], earlier[1])
        self._shape, self._new_kv = nodes.tokens.shape, list[Array]()
        last = nodes.positions
        record_rows = self._shape[1] if earlier is None else earlier[0]["kv"].shape[4]
        path = flat_rows(nodes.path, record_rows)

        def view(window: int | None) -> TreeView:
            return TreeView(nodes.committed, first_visible(last, window, oldest), last, path)

        self._view = functools.cache(view)

    def __call__(
        self,
        layer: int,
        queries: Array,
        new_kv: Array,
        window: int | None,
        scale: float,
        **sinks: Array,
    ) -> Array:
        self._new_kv.append(new_kv)
        rows, index = new_kv.shape[2], jnp.int32(layer)
        if self._earlier is not None:
            grown = self._insert(self._earlier[0][layer], unflatten_rows(new_kv, self._shape))
            new_kv = grown.reshape(*new_kv.shape[:2], -1, new_kv.shape[-1])
        options = {"rows": rows, "scale": scale, "pages": self._pages, **sinks}
        view = self._view(window)
        return self._kernels.tree_attention(queries, new_kv, self._kv, index, view, **options)

    def _insert(self, records: Array, new: Array) -> Array:
        assert self._earlier is not None
        return lax.dynamic_update_slice_in_dim(records, new, self._earlier[1], records.ndim - 2)

    def results(self) -> Arrays:
        new = unflatten_rows(jnp.stack(self._new_kv), self._shape)
        return {"kv": new if self._earlier is None else self._insert(self._earlier[0], new)}
