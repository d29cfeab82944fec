"""Attention for a pass over a tree, and the commit of one of its paths."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.layers.cache import append, first_visible, flat_rows
from jaxspec.layers.decoder import unflattened
from jaxspec.layers.geometry import Geometry
from jaxspec.protocols import Nodes
from pallas_kernels import Kernels
from pallas_kernels.attention import Cache, TreeView

Records = Float[Array, "layers 2 kv_heads batch rows head"]


class TreePass:
    """An `Attend` that reads the cache and keeps each layer's new keys and values aside.

    `earlier` holds the records of a growing tree, and the row at which this pass's belong.
    No position before `oldest` is seen.
    """

    def __init__(
        self,
        kernels: Kernels,
        geometry: Geometry,
        cache: Cache,
        nodes: Nodes,
        earlier: tuple[Records, Array] | None = None,
        oldest: int = 0,
    ) -> None:
        self._kernels, self._cache, self._earlier = kernels, cache, earlier
        self._windows = geometry.windows
        self._shape = nodes.tokens.shape
        self._fresh: list[Array] = []
        self.positions = last = nodes.committed[:, None] + nodes.depth
        path = flat_rows(nodes.path, self._shape[1] if earlier is None else earlier[0].shape[4])
        self._views = {
            window: TreeView(nodes.committed, first_visible(last, window, oldest), last, path)
            for window in dict.fromkeys(geometry.windows)
        }

    def __call__(self, layer: int, queries: Array, fresh: Array) -> Array:
        self._fresh.append(fresh)
        rows = fresh.shape[2]
        if self._earlier is not None:
            grown = self._insert(self._earlier[0][layer], unflattened(fresh, self._shape))
            fresh = grown.reshape(*fresh.shape[:2], -1, fresh.shape[-1])
        view = self._views[self._windows[layer]]
        index = jnp.int32(layer)
        return self._kernels.tree_attention(queries, fresh, self._cache, index, view, rows=rows)

    def _insert(self, records: Array, new: Array) -> Array:
        assert self._earlier is not None
        return lax.dynamic_update_slice_in_dim(records, new, self._earlier[1], records.ndim - 2)

    def records(self) -> Records:
        new = unflattened(jnp.stack(self._fresh), self._shape)
        return new if self._earlier is None else self._insert(self._earlier[0], new)


def commit_path(
    cache: Cache, records: Records, committed: Int[Array, " batch"], path: Int[Array, "batch path"]
) -> Cache:
    sequences = jnp.arange(len(path))
    return append(cache, records[:, :, :, sequences[:, None], path], sequences, committed)
