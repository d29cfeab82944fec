"""What the decoding loop asks of a target and of a draft, and the values that it passes them.

To write a draft of your own, implement `Draft`. docs/own-draft.md has a worked example.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxspec.plan import Plan
from jaxspec.sampling.sampler import Guide
from jaxspec.specs import Arrays, DraftSpec, TargetSpec
from jaxspec.specs import BufferSpec as BufferSpec  # a user's draft imports it from here
from jaxspec.text.tokenizer import Tokenizer
from pallas_kernels import Kernels
from pallas_kernels.quantised import Matrix

Taps = tuple[int, ...]
"""Which of the target's hidden states a draft reads: 0 is the embedding, and `t` follows `t` layers."""

Earlier = tuple[Arrays, Array] | None
"""For a tree that grows over several passes: the records so far, and the row at which this pass's begin."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`count` tokens of one prompt from position `start`, padded to the plan's chunk."""

    sequence: Int[Array, ""]
    start: Int[Array, ""]
    count: Int[Array, ""]
    tokens: Int[Array, " chunk"]

    @property
    def positions(self) -> Int[Array, " chunk"]:
        """Padding rows repeat the last real position, so that they attend to no padding."""
        return self.start + jnp.minimum(
            jnp.arange(len(self.tokens)), jnp.maximum(self.count - 1, 0)
        )


class Nodes(NamedTuple):
    """The rows of one pass over a tree. A row sits at position `committed + depth`."""

    tokens: Int[Array, "batch nodes"]
    committed: Int[Array, " batch"]
    depth: Int[Array, "batch nodes"]
    path: Int[Array, "batch nodes path"]
    """The record of each ancestor, root first, then the row's own, repeated to the end."""

    @property
    def positions(self) -> Int[Array, "batch nodes"]:
        return self.committed[:, None] + self.depth


class Activations(NamedTuple):
    """What a pass of the target gives for each row."""

    hidden: Float[Array, "*rows hidden"]
    features: Float[Array, "*rows taps_hidden"]
    """The tapped residual streams, side by side."""


class Target(Protocol):
    """A language model as the loop sees it: a pytree of weights, with its cache passed in."""

    @property
    def spec(self) -> TargetSpec: ...

    @property
    def stop_ids(self) -> tuple[int, ...]: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def embedding(self) -> Float[Array, "vocab hidden"]: ...

    @property
    def head(self) -> Matrix:
        """`[vocab, hidden]`: an array, unless it is quantised."""
        ...

    def logits(
        self, kernels: Kernels, hidden: Float[Array, "*rows hidden"]
    ) -> Float[Array, "*rows vocab"]:
        """The float32 logits for the `hidden` of a pass."""
        ...

    def read(
        self, kernels: Kernels, tokens: Int[Array, "batch time"], taps: Taps = ()
    ) -> Activations:
        """Run whole texts at once with no cache, for training. A row's bits may depend on the batch."""
        ...

    def prefill(
        self, kernels: Kernels, cache: Arrays, chunk: Chunk, taps: Taps = ()
    ) -> tuple[Activations, Arrays]:
        """Run a chunk of a prompt, and return the cache with the chunk in it."""
        ...

    def verify(
        self,
        kernels: Kernels,
        cache: Arrays,
        nodes: Nodes,
        taps: Taps = (),
        earlier: Earlier = None,
    ) -> tuple[Activations, Arrays]:
        """Run a tree without touching the cache, and return the rows' records.

        A tree that grows over several passes gives `earlier`: the records so far, and the record
        at which this pass's rows begin.
        """
        ...

    def commit(
        self,
        kernels: Kernels,
        cache: Arrays,
        records: Arrays,
        committed: Int[Array, " batch"],
        path: Int[Array, "batch path"],
        count: Int[Array, " batch"],
    ) -> Arrays:
        """Append to each sequence's cache the first `count` records of its `path`."""
        ...


class Context(NamedTuple):
    """The text so far. `tokens[b, lengths[b]]` is the anchor, which the target has not yet run."""

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    guide: Guide
    """The target's penalties and noise. A draft that chooses under them is accepted more often."""

    @property
    def anchors(self) -> Int[Array, " batch"]:
        return self.last(0)

    def last(self, back: int) -> Int[Array, " batch"]:
        """The token `back` places before the anchor. A prompt always supplies one such place."""
        return self.tokens[jnp.arange(len(self.lengths)), self.lengths - back]


class Proposal(NamedTuple):
    """A draft's guesses. Column `j` is node `j + 1` of the tree; node 0 is the anchor.

    A negative token leaves its node unused, and the node's descendants with it. A parent comes
    before its children. Without `parents` the nodes form a chain.
    """

    tokens: Int[Array, "batch proposals"]
    parents: Int[Array, "batch proposals"] | None = None
    logits: Float[Array, "batch proposals vocab"] | None = None
    """For the rejection rule: what each token of a chain was drawn from, before `guide.perturb`."""


@dataclasses.dataclass(frozen=True)
class Committed:
    """Rows that the target has run and kept: a chunk of one prompt, or each sequence's path.

    Row `j` of entry `i` is position `start[i] + j` of sequence `sequences[i]`. Rows from `count[i]`
    on are padding, for which a buffer with the axis `"capacity"` has room.
    """

    sequences: Int[Array, " entries"]
    start: Int[Array, " entries"]
    count: Int[Array, " entries"]
    tokens: Int[Array, "entries rows"]
    features: Float[Array, "entries rows taps_hidden"]
    nodes: Int[Array, "entries rows"] | None
    """Each row's node in the verified tree, or None for a prompt."""
    ends_prompt: Bool[Array, ""] | bool = False
    """Whether this is a prompt's last chunk."""

    @property
    def positions(self) -> Int[Array, "entries rows"]:
        return self.start[:, None] + jnp.arange(self.tokens.shape[1])[None]


class Draft(Protocol):
    """A pytree that guesses what the target will say. It can change the speed, never the output."""

    @property
    def spec(self) -> DraftSpec: ...

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        """Guess `plan.proposals` nodes that follow each anchor."""
        ...

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """Take in rows that have become part of the text."""
        ...
