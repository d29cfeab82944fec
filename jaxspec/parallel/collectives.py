"""One device's view of divided weights, inside `shard_map`. All traffic between devices starts here.

Partial sums are gathered and then added in the devices' order. An all-reduce would choose its order by
the size of the message, and so by the number of rows.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.parallel.mesh import MODEL
from jaxspec.parallel.weights import Parallelism, is_variable, sharding_of
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import sum_partials
from pallas_kernels.quantised import Matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalShard:
    """A device's part of a matrix, whose products and rows need the other devices' parts."""

    local: Matrix
    parallel: Parallelism = dataclasses.field(metadata={"static": True})

    def __getitem__(self, ids: Array) -> Array:
        return self.rows(ids, operator.getitem)

    def rows(self, ids: Array, lookup: Callable[[Array, Array], Array]) -> Array:
        """Rows of an embedding, whichever device holds them."""
        assert isinstance(self.local, Array)
        ids = ids - lax.axis_index(MODEL) * len(self.local)
        here = (ids >= 0) & (ids < len(self.local))
        rows = lookup(self.local, jnp.where(here, ids, 0))
        # All terms but one are zero, so this sum has no order.
        return lax.psum(jnp.where(here[..., None], rows, 0), MODEL)


def with_local_shards(models: Any) -> Any:
    """The models as a device runs them. A part that gives some of the outputs serves as it is."""

    def marked(node: Any) -> Any:
        if (sharding := sharding_of(node)) is None or sharding.parallel == "column":
            return node
        return node.replace(LocalShard(node.get_value(), sharding.parallel))

    return jax.tree.map(marked, models, is_leaf=is_variable)


@functools.cache
def tensor_parallel(kernels: Kernels) -> Kernels:
    """The same operations, with a matmul that also takes a `LocalShard`."""

    def matmul(
        x: Array, weight: Matrix | LocalShard, *, split_k: bool = True, skip: int = 0
    ) -> Array:
        if not isinstance(weight, LocalShard):
            return kernels.matmul(x, weight, split_k=split_k, skip=skip)
        assert not skip
        own = sum_partials(kernels.matmul(x, weight.local, split_k=split_k))
        if weight.parallel == "vocab":
            return lax.all_gather(own, MODEL, axis=1, tiled=True)[None]
        return lax.all_gather(own, MODEL)

    return dataclasses.replace(kernels, matmul=matmul)
