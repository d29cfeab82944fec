"""What a target and a draft tell the plan about themselves: their limits and the buffers they need.

A spec is static and hashable. Where a buffer depends on the batch, the context or the tree, the spec
names one of the plan's sizes as the axis. Only `jaxspec.plan` turns those names into numbers.
"""

import dataclasses
from typing import Literal, NamedTuple, Protocol, TypeVar

from jax import Array
from jax.sharding import Mesh

Arrays = dict[str, Array]


class BufferSpec(NamedTuple):
    """An array that a model needs. An axis is a number or the name of one of `Plan.sizes`."""

    name: str
    axes: tuple[int | str, ...]
    dtype: str
    head_axis: int | None = None
    """The axis that a mesh's "model" axis divides. Without one, each of its devices has a copy."""

    def with_rows(self, size: str) -> "BufferSpec":
        """The same buffer, with the plan's `size` in place of the axis `"rows"`."""
        return self._replace(axes=tuple(size if axis == "rows" else axis for axis in self.axes))


class AttentionShape(NamedTuple):
    """The heads of a model's widest attention layer, from which the plan sizes attention's scratch."""

    kv_heads: int
    group: int
    """The query heads for each KV head."""
    head_dim: int


@dataclasses.dataclass(frozen=True)
class TargetSpec:
    """A target's geometry."""

    vocab_size: int
    hidden_size: int
    layers: int
    max_context: int
    dtype: str
    cache: tuple[BufferSpec, ...]
    records: tuple[BufferSpec, ...]
    """What `verify` keeps of each row until `commit`. The axis `"rows"` is the caller's choice."""
    pass_bytes: int
    """The weight bytes that one pass reads."""
    kernel_obstacle: str | None
    """Why the Pallas kernels cannot run this model, if they cannot."""
    scratch: tuple[BufferSpec, ...] = ()
    """Large temporaries of a round with a draft, which the plan counts and does not allocate."""
    mesh: Mesh | None = None
    attention: AttentionShape | None = None


@dataclasses.dataclass(frozen=True)
class DraftSpec:
    """A draft's limits and needs. Only the first two fields are required."""

    name: str
    default_depth: int
    """The depth of `Tree()`."""
    max_topk: int = 1
    """The most children that it can give one node. With 1 it proposes chains."""
    block_size: int | None = None
    """For a block draft, the rows of its one pass. With `layout` it limits the depth."""
    layout: Literal["in-place", "next-token"] | None = None
    stepwise: bool = False
    """Whether it runs a pass for each level of the tree, and so needs tree scratch."""
    taps: tuple[int, ...] = ()
    """The target's residual streams that it reads: 0 is the embedding, `t` follows layer `t`."""
    state: tuple[BufferSpec, ...] = ()
    """Its arrays, which start as zeros."""
    max_context: int | None = None
    target: TargetSpec | None = None
    """The target that it was loaded for, if it fits no other."""
    round_bytes: int = 0
    """The weight bytes that it reads once in a round."""
    level_bytes: int = 0
    """The weight bytes that it reads for each level of the tree."""
    kernel_obstacle: str | None = None
    """Why the Pallas kernels cannot run this draft, if they cannot."""
    scratch: tuple[BufferSpec, ...] = ()
    """Its large temporaries, which the plan counts and does not allocate."""
    attention: AttentionShape | None = None


Spec = TypeVar("Spec", covariant=True)


class HasSpec(Protocol[Spec]):
    """A target or a draft, as far as the plan is concerned."""

    @property
    def spec(self) -> Spec: ...
