"""What the decoding loop asks of a target and of a draft, and the values that it passes them.

To write a draft of your own, implement `Draft`. docs/own-draft.md has a worked example. For a target
of your own, `jaxspec.CustomTarget` implements `Target`.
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
"""The layers of the target whose hidden states a draft reads (vLLM's auxiliary hidden states).

Tap 0 is the embedding, and tap `t` is the residual stream after `t` layers.
"""

Earlier = tuple[Arrays, Array] | None
"""The part of a tree that earlier passes have run, for a tree that grows one level at a time.

The pair holds the records so far, and the index at which this pass's records are to be written.
"""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One chunk of a prefill: `count` tokens of the prompt in slot `sequence`, from `start` on.

    `tokens` is padded to the plan's chunk size.

    Only a target whose spec says `packs_chunks` also gets several chunks *packed* into one, which may
    have more rows. The rows are then divided into equal groups, called slabs, and the first three fields
    have an entry for each slab. Each of the chunks counts as a sequence, and they are numbered from 0.
    """

    sequence: Int[Array, "*slabs"]
    start: Int[Array, "*slabs"]
    count: Int[Array, "*slabs"]
    tokens: Int[Array, " chunk"]

    @property
    def positions(self) -> Int[Array, " chunk"]:
        """Each row's position. Padding repeats the last real one, so no row attends to padding."""
        start, count = (jnp.reshape(x, (-1, 1)) for x in (self.start, self.count))
        rows = jnp.arange(len(self.tokens) // len(start))[None]
        return (start + jnp.minimum(rows, jnp.maximum(count - 1, 0))).reshape(-1)


class Nodes(NamedTuple):
    """The tree nodes that one forward pass runs, with one row for each node.

    `committed` is the number of tokens in each sequence's KV cache, so a node is at position
    `committed + depth`.
    """

    tokens: Int[Array, "batch nodes"]
    committed: Int[Array, " batch"]
    depth: Int[Array, "batch nodes"]
    path: Int[Array, "batch nodes path"]
    """The indices of the records from the root down to each node, padded with the node's own."""

    @property
    def positions(self) -> Int[Array, "batch nodes"]:
        return self.committed[:, None] + self.depth


class Activations(NamedTuple):
    """The outputs of a forward pass of the target, for each row."""

    hidden: Float[Array, "*rows hidden"]
    """The hidden state after the final norm, which is the input of the LM head."""
    features: Float[Array, "*rows taps_hidden"]
    """The hidden states at the taps, concatenated along the last axis."""


class Target(Protocol):
    """A language model as the loop sees it: a pytree of weights, with the KV cache passed in."""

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
        """The `[vocab, hidden]` weight of the LM head, which is an array unless it is quantised."""

    def logits(
        self, kernels: Kernels, hidden: Float[Array, "*rows hidden"]
    ) -> Float[Array, "*rows vocab"]:
        """Apply the LM head to `Activations.hidden`, and return float32 logits."""

    def read(
        self, kernels: Kernels, tokens: Int[Array, "batch time"], taps: Taps = ()
    ) -> Activations:
        """Run whole sequences without a KV cache, for training. This is not batch-invariant."""

    def prefill(
        self, kernels: Kernels, cache: Arrays, chunk: Chunk, taps: Taps = ()
    ) -> tuple[Activations, Arrays]:
        """Run one chunk of a prompt, and return its activations and the updated KV cache."""

    def verify(
        self,
        kernels: Kernels,
        cache: Arrays,
        nodes: Nodes,
        taps: Taps = (),
        earlier: Earlier = None,
    ) -> tuple[Activations, Arrays]:
        """Run a tree's nodes in one pass, and return their activations and their records.

        The KV cache is only read. The records hold what `commit` needs to add a node to it, such as
        the node's keys and values. If the tree grows over several passes, `earlier` gives the
        records of the previous ones.
        """

    def commit(
        self,
        kernels: Kernels,
        cache: Arrays,
        records: Arrays,
        committed: Int[Array, " batch"],
        path: Int[Array, "batch path"],
        count: Int[Array, " batch"],
    ) -> Arrays:
        """Append the records of the first `count` nodes of each `path` to the KV cache.

        `committed` is the number of tokens that each sequence already has in the cache.
        """


class Context(NamedTuple):
    """What a draft sees when it proposes: the tokens so far, and how the target will sample.

    `tokens[b, lengths[b]]` is the anchor: the newest token, which the target has not run yet.
    """

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    guide: Guide
    """The target's penalties and noise. A draft that applies them is accepted more often."""

    @property
    def anchors(self) -> Int[Array, " batch"]:
        return self.last(0)

    def last(self, back: int) -> Int[Array, " batch"]:
        """Return the token `back` positions before the anchor.

        `back=1` is always in bounds, because a prompt has at least one token.
        """
        return self.tokens[jnp.arange(len(self.lengths)), self.lengths - back]


class Proposal(NamedTuple):
    """The tokens that a draft proposes. Column `j` is node `j + 1`, and node 0 is the anchor.

    A negative token marks its node as unused, and the node's descendants with it. A parent must
    come before its children. Without `parents`, the nodes form a chain.
    """

    tokens: Int[Array, "batch proposals"]
    parents: Int[Array, "batch proposals"] | None = None
    logits: Float[Array, "batch proposals vocab"] | None = None
    """The logits from which each token of a chain was sampled, before `guide.perturb`.

    Only the rejection rule and `trace=True` read them.
    """


class TracedProposal(Proposal):
    """A proposal from the tree search under `trace=True`. It still unpacks as three fields."""

    logprobs: Float[Array, "batch proposals"] | None = None
    """The draft's own log-probability of each token after its parent."""

    @classmethod
    def of(cls, proposal: Proposal, logprobs: Array | None) -> Proposal:
        if logprobs is None:
            return proposal
        traced = cls(*proposal)
        traced.logprobs = logprobs
        return traced


@dataclasses.dataclass(frozen=True)
class Committed:
    """Tokens that have entered the target's KV cache, with their features, for `Draft.commit`.

    After a prefill chunk there is one entry, the chunk. After a round there is one entry for each
    sequence, which holds its anchor and its accepted draft tokens.

    Row `j` of entry `i` is position `start[i] + j` of sequence `sequences[i]`. The rows from
    `count[i]` on are padding. A buffer with the axis `"capacity"` has room for those too.
    """

    sequences: Int[Array, " entries"]
    start: Int[Array, " entries"]
    count: Int[Array, " entries"]
    tokens: Int[Array, "entries rows"]
    features: Float[Array, "entries rows taps_hidden"]
    nodes: Int[Array, "entries rows"] | None
    """Each row's node in the verified tree, or None for a prefill chunk."""
    ends_prompt: Bool[Array, ""] | bool = False
    """Whether this is a prompt's last chunk."""

    @property
    def positions(self) -> Int[Array, "entries rows"]:
        return self.start[:, None] + jnp.arange(self.tokens.shape[1])[None]


class Draft(Protocol):
    """A pytree that predicts the target's next tokens. It changes the speed, never the output."""

    @property
    def spec(self) -> DraftSpec: ...

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        """Propose `plan.proposals` nodes after each anchor, and also return the new state."""

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """Update the draft's state after a prefill chunk or a round, and return the new state."""
