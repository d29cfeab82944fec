"""What a target and a draft declare to the plan: their limits and the buffers that they need.

A spec is static and hashable. Where a buffer depends on the batch, the context or the tree, the
spec names one of the plan's sizes as the axis. Only `jaxspec.plan` turns those names into numbers.
"""

import dataclasses
from typing import Literal, NamedTuple, Protocol, TypeVar

from jax import Array
from jax.sharding import Mesh

Arrays = dict[str, Array]


class BufferSpec(NamedTuple):
    """An array that a model needs. Each axis is a number or the name of one of `Plan.sizes`."""

    name: str
    axes: tuple[int | str, ...]
    dtype: str
    head_axis: int | None = None
    """The axis that tensor parallelism shards. With None, every rank has the whole array."""
    paged: bool = False
    """Whether this is a KV cache that an engine keeps as a pool of pages.

    The axes "batch" and "capacity" then count the pages and the positions in one page, and the model
    also gets the page table, named like the buffer with the suffix `_pages`.
    """
    window: int | None = None
    """For a paged buffer, the sliding window of its layers. Older pages are given back."""

    @property
    def table(self) -> str:
        return f"{self.name}_pages"

    def with_rows(self, size: str) -> "BufferSpec":
        """Return this buffer with the plan's `size` in place of the placeholder axis `"rows"`."""
        return self._replace(axes=tuple(size if axis == "rows" else axis for axis in self.axes))


class AttentionShape(NamedTuple):
    """The heads of a model's widest attention layer, which set the size of attention's scratch."""

    kv_heads: int
    group: int
    """The number of query heads for each KV head."""
    head_dim: int


@dataclasses.dataclass(frozen=True)
class TargetSpec:
    """A target's dimensions and limits, and the buffers that it needs."""

    vocab_size: int
    hidden_size: int
    layers: int
    max_context: int
    dtype: str
    cache: tuple[BufferSpec, ...]
    """The KV cache, with the recurrent state if the model is a hybrid."""
    records: tuple[BufferSpec, ...]
    """What `verify` sets aside for `commit`, such as each row's keys and values.

    The caller sizes the axis `"rows"` with `BufferSpec.with_rows`.
    """
    pass_bytes: int
    """The bytes of weights that a forward pass reads for one token. More tokens read more experts."""
    kernel_obstacle: str | None
    """The reason why the Pallas kernels cannot run this model, or None if they can."""
    scratch: tuple[BufferSpec, ...] = ()
    """The large temporaries of a round with a draft. The plan counts them but allocates none."""
    mesh: Mesh | None = None
    attention: AttentionShape | None = None
    context_advice: str = ""
    """How to get a longer context than `max_context`, if there is a way."""
    embedding_scale: float = 1.0
    """The factor by which the model multiplies the rows of its embedding."""
    without_kernel: tuple[str, ...] = ()
    """The operations for which the Pallas backend takes the batch-invariant reference, in XLA."""
    packs_chunks: bool = False
    """Whether `prefill` also takes a packed `Chunk`. Every buffer of `cache` must then be paged."""

    def advice_beyond(self, limit: int) -> str:
        """Return what to append to an error about a context of more than `limit` tokens."""
        return (
            f" {self.context_advice}" if self.context_advice and limit == self.max_context else ""
        )


@dataclasses.dataclass(frozen=True)
class DraftSpec:
    """A draft's limits, and the buffers that it needs. Only the first two fields are required."""

    name: str
    default_depth: int
    """The depth to use when the `Tree` gives none."""
    max_topk: int = 1
    """The most children that the draft can give one node. With 1, it proposes only chains."""
    block_size: int | None = None
    """The number of rows in a block draft's single pass. With `layout`, it limits the depth."""
    layout: Literal["in-place", "next-token"] | None = None
    """Whether a row of the block predicts the token at its own position, or the next token."""
    stepwise: bool = False
    """Whether the draft runs one pass for each level of the tree, and so needs `tree_scratch`."""
    taps: tuple[int, ...] = ()
    """The target's hidden states that the draft reads. See `jaxspec.protocols.Taps`."""
    state: tuple[BufferSpec, ...] = ()
    """The arrays that the draft keeps between rounds.

    They start as zeros. Those with a `"batch"` axis are zeroed again when a slot is reused.
    """
    max_context: int | None = None
    """The draft's own context limit, if it has one."""
    target: TargetSpec | None = None
    """The target that the draft was loaded for, or None if the draft works with any."""
    round_bytes: int = 0
    """The bytes of weights that the draft reads once in each round."""
    level_bytes: int = 0
    """The bytes of weights that the draft reads for each level of the tree."""
    kernel_obstacle: str | None = None
    """The reason why the Pallas kernels cannot run this draft, or None if they can."""
    scratch: tuple[BufferSpec, ...] = ()
    """The draft's large temporaries. The plan counts them but allocates none."""
    attention: AttentionShape | None = None
    reads_target_cache: bool = False
    """Whether `propose` also gets the target's KV cache, as the keyword `cache`, to read from."""


Spec = TypeVar("Spec", covariant=True)


class HasSpec(Protocol[Spec]):
    """A target or a draft, as far as the plan is concerned."""

    @property
    def spec(self) -> Spec: ...
