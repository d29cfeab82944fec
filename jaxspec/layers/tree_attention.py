"""Attention for a verify pass, which reads the KV cache and sets the tree's own keys and values aside."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxspec.layers.linear import unflatten_rows
from jaxspec.protocols import Earlier, Nodes
from jaxspec.specs import Arrays
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import Cache, TreeView


def first_visible(positions: Array, window: int | None, oldest: int = 0) -> Array:
    """The first position that a query sees."""
    if window is None:
        return jnp.full_like(positions, oldest)
    return jnp.maximum(positions - window + 1, oldest)


def flat_rows(path: Int[Array, "batch nodes path"], rows: int) -> Int[Array, "batch nodes path"]:
    """From rows counted within each sequence to rows counted across the batch."""
    return path + rows * lax.broadcasted_iota(jnp.int32, path.shape, 0)


class TreeAttention:
    """The attention of each layer in one pass over a tree.

    A draft that grows its tree a level at a time gives `earlier`: the records so far, and the row at
    which this level's begin. No position before `oldest` is attended to.
    """

    def __init__(
        self,
        kernels: Kernels,
        cache: Cache,
        nodes: Nodes,
        earlier: Earlier = None,
        oldest: int = 0,
    ) -> None:
        self._kernels, self._cache = kernels, cache
        self._earlier = earlier and (earlier[0]["kv"], earlier[1])
        self._shape, self._new_kv = nodes.tokens.shape, list[Array]()
        last = nodes.positions
        path = flat_rows(
            nodes.path, self._shape[1] if earlier is None else earlier[0]["kv"].shape[4]
        )
        self._view = functools.cache(
            lambda window: TreeView(
                nodes.committed, first_visible(last, window, oldest), last, path
            )
        )

    def __call__(
        self, layer: int, queries: Array, new_kv: Array, window: int | None, scale: float
    ) -> Array:
        self._new_kv.append(new_kv)
        rows, index = new_kv.shape[2], jnp.int32(layer)
        if self._earlier is not None:
            grown = self._insert(self._earlier[0][layer], unflatten_rows(new_kv, self._shape))
            new_kv = grown.reshape(*new_kv.shape[:2], -1, new_kv.shape[-1])
        return self._kernels.tree_attention(
            queries, new_kv, self._cache, index, self._view(window), rows=rows, scale=scale
        )

    def _insert(self, records: Array, new: Array) -> Array:
        assert self._earlier is not None
        return lax.dynamic_update_slice_in_dim(records, new, self._earlier[1], records.ndim - 2)

    def results(self) -> Arrays:
        new = unflatten_rows(jnp.stack(self._new_kv), self._shape)
        return {"kv": new if self._earlier is None else self._insert(self._earlier[0], new)}
