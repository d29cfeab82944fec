"""What a layer keeps between passes, and how the layers of a stack share buffers.

Layers whose caches have the same kind and shape form a group, and a group's arrays are stacked into one
buffer with a layer axis. A stack can therefore mix kinds of cache, and sizes of head.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxspec.protocols import Chunk, Nodes
from jaxspec.specs import Arrays, BufferSpec
from pallas_kernels import Kernels


class CachePass(Protocol):
    """One group's cache during one pass. A layer calls it with its index in the group first."""

    def __call__(self, *args: Any, **kwargs: Any) -> Array: ...

    def results(self) -> Arrays:
        """After the last layer: the new cache of a prefill pass, or the records of a verify pass."""
        ...


class LayerCache(Protocol):
    """A kind of cache and its shape, such as `KVCache` or `RecurrentState`. It is hashable.

    `buffers`, `records` and `scratch` give one group's share of those fields of `TargetSpec`. The
    other methods do one group's share of `Target.read`, `prefill`, `verify` and `commit`.
    """

    def buffers(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]: ...

    def records(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]: ...

    def scratch(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]: ...

    def training_pass(self, kernels: Kernels, shape: tuple[int, ...]) -> Callable[..., Array]: ...

    def prefill_pass(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> CachePass: ...

    def verify_pass(
        self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Any
    ) -> CachePass: ...

    def commit(
        self,
        kernels: Kernels,
        cache: Arrays,
        records: Arrays,
        committed: Array,
        path: Array,
        count: Array,
    ) -> Arrays: ...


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
