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

from jaxspec.layers.splits import Side, is_variable, split_of
from jaxspec.mesh import MODEL
from pallas_kernels import Kernels
from pallas_kernels.ordered import sum_parts
from pallas_kernels.packed import Matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Share:
    """A device's part of a matrix, whose products and rows need the other devices' parts."""

    part: Matrix
    side: Side = dataclasses.field(metadata={"static": True})

    def __getitem__(self, ids: Array) -> Array:
        return self.rows(ids, operator.getitem)

    def rows(self, ids: Array, lookup: Callable[[Array, Array], Array]) -> Array:
        """Rows of an embedding, whichever device holds them."""
        assert isinstance(self.part, Array)
        ids = ids - lax.axis_index(MODEL) * len(self.part)
        here = (ids >= 0) & (ids < len(self.part))
        rows = lookup(self.part, jnp.where(here, ids, 0))
        # All terms but one are zero, so this sum has no order.
        return lax.psum(jnp.where(here[..., None], rows, 0), MODEL)


def with_shares(models: Any) -> Any:
    """The models as a device runs them. A part that gives some of the outputs serves as it is."""

    def marked(node: Any) -> Any:
        if (split := split_of(node)) is None or split.side == "outputs":
            return node
        return node.replace(Share(node.get_value(), split.side))

    return jax.tree.map(marked, models, is_leaf=is_variable)


@functools.cache
def sharing(kernels: Kernels) -> Kernels:
    """The same operations, with a matmul that also takes a `Share`."""

    def matmul(x: Array, weight: Matrix | Share, *, split: bool = True, skip: int = 0) -> Array:
        if not isinstance(weight, Share):
            return kernels.matmul(x, weight, split=split, skip=skip)
        assert not skip
        own = sum_parts(kernels.matmul(x, weight.part, split=split))
        if weight.side == "vocabulary":
            return lax.all_gather(own, MODEL, axis=1, tiled=True)[None]
        return lax.all_gather(own, MODEL)

    return dataclasses.replace(kernels, matmul=matmul)
