"""The tensor-parallel matmul and embedding lookup, as one device runs them inside `shard_map`.

A row-parallel matmul all-gathers its partial sums, and the next operation adds them in device
order. An all-reduce would break batch invariance, because it chooses its order by the size of the
message, and so by the number of rows.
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
    """One device's shard of a weight whose use needs a collective."""

    local: Matrix
    parallel: Parallelism = dataclasses.field(metadata={"static": True})

    def __getitem__(self, ids: Array) -> Array:
        return self.rows(ids, operator.getitem)

    def rows(self, ids: Array, lookup: Callable[[Array, Array], Array]) -> Array:
        """Look up rows of a vocabulary-parallel embedding, whichever device holds them."""
        assert isinstance(self.local, Array)
        ids = ids - lax.axis_index(MODEL) * len(self.local)
        here = (ids >= 0) & (ids < len(self.local))
        rows = lookup(self.local, jnp.where(here, ids, 0))
        # All terms but one are zero, so the order of this all-reduce cannot matter.
        return lax.psum(jnp.where(here[..., None], rows, 0), MODEL)


def with_local_shards(models: Any) -> Any:
    """Wrap each row-, vocabulary- or expert-parallel weight of the models in a `LocalShard`.

    A column-parallel shard needs no collective, so it stays an ordinary matrix.
    """

    def wrap(node: Any) -> Any:
        if (sharding := sharding_of(node)) is None or sharding.parallel == "column":
            return node
        return node.replace(LocalShard(node.get_value(), sharding.parallel))

    return jax.tree.map(wrap, models, is_leaf=is_variable)


@functools.cache
def tensor_parallel(kernels: Kernels) -> Kernels:
    """Return the backend with a matmul that also takes a `LocalShard`, and all-gathers its output.

    A vocabulary-parallel weight gives the logits of the whole vocabulary. A row-parallel weight
    gives one partial sum for each device, which the consumer adds like those of split-K.
    """

    def matmul(
        x: Array, weight: Matrix | LocalShard, *, split_k: bool = True, skip: int = 0
    ) -> Array:
        if not isinstance(weight, LocalShard):
            return kernels.matmul(x, weight, split_k=split_k, skip=skip)
        assert not skip
        local = sum_partials(kernels.matmul(x, weight.local, split_k=split_k))
        if weight.parallel == "vocab":
            return lax.all_gather(local, MODEL, axis=1, tiled=True)[None]
        return lax.all_gather(local, MODEL)

    return dataclasses.replace(kernels, matmul=matmul)
