"""What a layer keeps between passes, and how the layers of a stack share buffers.

Layers whose caches have the same kind and shape form a group, and a group's arrays are stacked into one
buffer with a layer axis. A stack can therefore mix kinds of cache, and sizes of head.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.layers.kv_cache import KVCache
from jaxspec.layers.recurrent_state import RecurrentState
from jaxspec.specs import Arrays

LayerCache = KVCache | RecurrentState
"""A kind of cache and its shape. Each kind is hashable, and has the same seven methods.

`buffers`, `records` and `scratch` declare one group's arrays for `TargetSpec`. `training_pass`,
`prefill_pass` and `verify_pass` each return a callable, which a layer calls with its index in the group.
After the last layer, a prefill pass's `results()` is the new cache, and a verify pass's is the records.
`commit` moves the accepted path's records into the cache.
"""


class CacheGroup(NamedTuple):
    cache: LayerCache
    layers: tuple[int, ...]
    """The indices in the stack of the layers that share it."""
    prefix: str
    """What its buffers' names start with. It is empty for the first group of each kind."""

    def own(self, arrays: Arrays) -> Arrays:
        """The stack's arrays, with this group's under the names that its `LayerCache` gave them."""
        return {
            n.removeprefix(self.prefix): x for n, x in arrays.items() if n.startswith(self.prefix)
        }

    def prefixed(self, arrays: Arrays) -> Arrays:
        return {self.prefix + name: x for name, x in arrays.items()}


def group_caches(caches: Sequence[LayerCache]) -> tuple[CacheGroup, ...]:
    """From each layer's cache to the groups, in the order of their first layers."""
    groups: list[CacheGroup] = []
    for cache in dict.fromkeys(caches):
        rank = sum(type(group.cache) is type(cache) for group in groups)
        layers = tuple(i for i, other in enumerate(caches) if other == cache)
        groups.append(CacheGroup(cache, layers, f"group{rank}." if rank else ""))
    return tuple(groups)
