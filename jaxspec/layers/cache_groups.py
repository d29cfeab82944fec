"""The interface of a layer's cache, and the grouping of layers that share cache buffers.

Layers whose caches have the same kind and shape form a group, and a group's arrays are stacked into
one buffer with a layer axis. A model can therefore mix KV caches with recurrent states, and layers
with different head sizes or sliding windows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.layers.kv_cache import KVCache
from jaxspec.layers.recurrent_state import RecurrentState
from jaxspec.specs import Arrays

LayerCache = KVCache | RecurrentState
"""The kind and shape of a layer's cache. It is hashable and holds no arrays.

Every kind has the same seven methods:

- `buffers`, `records` and `scratch` declare one group's arrays for `TargetSpec`.
- `training_pass`, `prefill_pass` and `verify_pass` each return a callable for one forward pass.
  Each layer calls it with the layer's index in the group. After the last layer, `results()` returns
  the updated cache for a prefill pass, and the records for a verify pass.
- `commit` writes the accepted path's records into the cache.
"""


class CacheGroup(NamedTuple):
    """The layers whose caches have the same kind and shape, and so share their buffers."""

    cache: LayerCache
    layers: tuple[int, ...]
    """The indices of the group's layers in the stack."""
    prefix: str
    """The prefix of the group's buffer names. It is empty for the first group of each kind."""

    def own(self, arrays: Arrays) -> Arrays:
        """Select the stack's arrays whose names have this group's prefix, and remove the prefix."""
        names = [name for name in arrays if name.startswith(self.prefix)]
        return {name.removeprefix(self.prefix): arrays[name] for name in names}

    def prefixed(self, arrays: Arrays) -> Arrays:
        return {self.prefix + name: x for name, x in arrays.items()}


def group_caches(caches: Sequence[LayerCache]) -> tuple[CacheGroup, ...]:
    """Group the layers whose caches are equal. The groups are ordered by their first layers."""
    groups: list[CacheGroup] = []
    for cache in dict.fromkeys(caches):
        rank = sum(type(group.cache) is type(cache) for group in groups)
        layers = tuple(i for i, other in enumerate(caches) if other == cache)
        groups.append(CacheGroup(cache, layers, f"group{rank}." if rank else ""))
    return tuple(groups)
