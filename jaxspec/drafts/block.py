"""Block drafts (DFlash, DFlash2 and DSpark), which propose every position in one forward pass.

The pass runs a *block*: the anchor, followed by mask tokens. The block attends to itself and to the
draft's KV cache. That cache holds only the context, whose keys and values are projected from the
target's hidden states. The block's own keys and values are never stored.

DSpark is the DFlash backbone with a Markov head and a confidence head (`heads.py`). DFlash2 adds
convolutions and a selector (`dflash2.py`).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxspec.drafts.dflash2 import Convolution, DFlash2Config, Selector
from jaxspec.drafts.heads import ConfidenceHead, MarkovHead, MarkovKind, Vocabulary
from jaxspec.drafts.search import Children, Expand, Frontier, grow
from jaxspec.layers.activations import soft_cap
from jaxspec.layers.kv_cache import append
from jaxspec.layers.linear import flatten_rows, linear, lookup, unflatten_rows
from jaxspec.layers.params import Weights, matrix, param, value
from jaxspec.layers.stack import DecoderStack, StackSpec
from jaxspec.layers.tree_attention import first_visible
from jaxspec.plan import Plan, largest_depth
from jaxspec.protocols import Committed, Context, Proposal, Target, TracedProposal
from jaxspec.runtime.devices import array_bytes
from jaxspec.specs import Arrays, DraftSpec
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import TreeView


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """A block draft's architecture."""

    stack: StackSpec
    causal: tuple[bool, ...]
    """For each layer, whether attention within the block is causal."""
    block_size: int
    layout: Literal["in-place", "next-token"]
    """Whether a row of the block predicts the token at its own position, or the one after it."""
    mask_token: int
    taps: tuple[int, ...]
    vocab_size: int
    meta: CheckpointMeta
    markov: MarkovKind | None = None
    markov_rank: int = 0
    confidence: Literal["hidden", "hidden+markov"] | None = None
    confidence_threshold: float = 0.0
    """A chain is cut before its first token whose confidence is below this."""
    dflash2: DFlash2Config | None = None
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    """A z-lab DFlash for Gemma borrows the target's scaled embedding and its soft cap on the logits."""


class BlockDraft(nnx.Module):
    """A `jaxspec.protocols.Draft` for every DFlash, DFlash2 and DSpark format."""

    def __init__(self, config: BlockConfig, weights: Weights, target: Target) -> None:
        self.config = c = config
        hidden = c.stack.hidden
        self.fc = matrix(weights, ("fc.weight", (hidden, len(c.taps) * hidden)))
        self.context_norm = param(weights, "hidden_norm.weight", hidden)
        self.stack = DecoderStack(c.stack, weights, "")
        self.vocabulary = Vocabulary(weights, target, c.vocab_size)
        self.markov = (
            MarkovHead(weights, c.markov, c.markov_rank, target, c.vocab_size) if c.markov else None
        )
        width = hidden + (c.markov_rank if c.confidence == "hidden+markov" else 0)
        self.confidence = ConfidenceHead(weights, width) if c.confidence else None
        name, max_topk = "DSpark" if c.markov else "DFlash", c.vocab_size
        vocab_size = target.spec.vocab_size
        self.selector = Selector(c.dflash2, weights, vocab_size, hidden) if c.dflash2 else None
        self.convolutions: nnx.List[Convolution] = nnx.List()
        if c.dflash2 is not None:
            name, max_topk = "DFlash2", c.dflash2.candidates
            for layer, kind in itertools.product(range(len(c.stack.layers)), ("attention", "mlp")):
                prefix = f"layers.{layer}.{kind}_conv."
                self.convolutions.append(Convolution(c.dflash2, weights, prefix, hidden))
        if c.confidence_threshold:
            name, max_topk = f"confidence-cut {name}", 1
        head = self.vocabulary.head(target)
        self.spec = DraftSpec(
            name=name,
            max_topk=max_topk,
            default_depth=largest_depth(c.block_size, c.layout),
            block_size=c.block_size,
            layout=c.layout,
            taps=c.taps,
            state=c.stack.arrays("buffers", weights.dtype),
            attention=c.stack.layers[0].attention.shape,
            target=target.spec,
            round_bytes=array_bytes((self.fc, self.stack, self.convolutions, head)),
            level_bytes=array_bytes(self.markov and (self.markov.out, self.markov.mix)),
            kernel_obstacle=c.stack.kernel_obstacle(weights.dtype),
        )

    def context_kv(
        self, kernels: Kernels, features: Array, positions: Int[Array, "entries rows"]
    ) -> Float[Array, "layers 2 kv_heads entries rows head"]:
        """Project the target's hidden states at `positions` to every layer's keys and values."""
        spec = self.config.stack
        rotation = spec.layers[0].attention.rope.rotation(flatten_rows(kernels, positions, 2))
        partials = kernels.matmul(flatten_rows(kernels, features, 2), self.fc.get_value())
        _, x = spec.final_norm.add_norm(kernels, self.context_norm, None, partials)
        new_kv = [layer.mixer.project_kv(kernels, x, rotation) for layer in self.stack.layers]
        return unflatten_rows(jnp.stack(new_kv), positions.shape)

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        entries = self.context_kv(plan.kernels, rows.features, rows.positions)
        for group in self.config.stack.cache_groups:
            own = jnp.stack([entries[layer] for layer in group.layers])
            kv = append(group.own(state), own, rows.sequences, rows.start)
            state = state | group.prefixed({"kv": kv})
        return state

    def run_blocks(
        self,
        kernels: Kernels,
        target: Target,
        anchors: Int[Array, " blocks"],
        positions: Int[Array, "blocks draft_rows"],
        attend: Callable[..., Array],
    ) -> Float[Array, "blocks draft_rows hidden"]:
        """Run one block for each anchor, and return the final hidden states.

        Decoding and training each supply their own `attend`. It computes attention over the context
        and the block, and must mask it as `visible` says.
        """
        config, row = self.config, jnp.arange(positions.shape[1])[None]
        tokens = jnp.where(row == 0, anchors[:, None], config.mask_token)

        def around(index: int, sublayer: Callable[[Array], Array], x: Array) -> Array:
            if self.selector is None:
                return sublayer(x)
            return self.convolutions[index].around(kernels, sublayer, x, tokens.shape)

        def in_group(layers: tuple[int, ...], rank: int, *arguments: Any) -> Array:
            return attend(layers[rank], *arguments)

        embedded = self.vocabulary.embed(target, tokens).astype(jnp.float32)
        embedded *= (config.dflash2 or config).embedding_scale
        passes = [functools.partial(in_group, group.layers) for group in config.stack.cache_groups]
        return self.stack(kernels, embedded, positions, passes, around=around).hidden

    def hidden(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> Float[Array, "batch draft_rows hidden"]:
        """Run each sequence's block against the KV cache, and return the final hidden states.

        The whole block runs even if the plan's depth is smaller, because rows attend to later rows.
        """
        size = plan.size("draft_rows")
        row = jnp.arange(size)[None]
        positions = context.lengths[:, None] + row
        # NumPy makes this a compile-time constant, which saves a kernel launch.
        path = jnp.asarray(np.arange(plan.batch * size).reshape(-1, 1, size).repeat(size, 1))

        def attend(
            layer: int, queries: Array, new_kv: Array, window: int | None, scale: float
        ) -> Array:
            view = TreeView(context.lengths, *self.visible(layer, window, positions), path)
            group = next(g for g in self.config.stack.cache_groups if layer in g.layers)
            cache, rank = group.own(state), jnp.int32(group.layers.index(layer))
            options = {"rows": new_kv.shape[2], "scale": scale, "pages": cache.get("kv_pages")}
            return plan.kernels.tree_attention(queries, new_kv, cache["kv"], rank, view, **options)

        hidden = self.run_blocks(plan.kernels, target, context.anchors, positions, attend)
        plan.check("round.draft_hidden", hidden)
        return hidden

    def proposing_rows(self, depth: int, hidden: Array) -> Float[Array, "batch depth hidden"]:
        """Select the rows of the block that predict the `depth` tokens after the anchor."""
        first = 1 if self.config.layout == "in-place" else 0
        return hidden[:, first : first + depth]

    def visible(self, layer: int, window: int | None, positions: Array) -> tuple[Array, Array]:
        """Return the first and last position that each row of the block attends to in `layer`."""
        first, end = first_visible(positions, window), positions[:, -1:]
        if self.config.causal[layer]:
            return first, positions
        if self.config.dflash2 and window:  # DFlash2's sliding window is symmetric
            return first, jnp.minimum(positions + window - 1, end)
        return jnp.minimum(first, positions[:, :1]), jnp.broadcast_to(end, positions.shape)

    def expander(self, plan: Plan, target: Target, rows: Array) -> tuple[Expand, Array | None]:
        """Return the `expand` function for the tree search, and the anchor's memory.

        The logits of every level come from `rows`, in one pass of the LM head. In DFlash, all nodes
        of a level share them. DFlash2's selector and DSpark's Markov head add a bias that depends
        on the node's own token, so that each node gets its own children.
        """
        kernels, ids = plan.kernels, value(self.vocabulary.token_map)
        logits = linear(kernels, rows, self.vocabulary.head(target))
        logits = soft_cap(logits, self.config.logit_cap) if self.config.logit_cap else logits
        markov, selector = self.markov, self.selector
        if selector is not None:
            logits, candidates = selector.shortlist(logits)
            candidates = candidates if ids is None else ids[candidates]
            projected = linear(kernels, rows, selector.projection.get_value())

        def expand(frontier: Frontier, scratch: None) -> tuple[Children, None]:
            level, base = frontier.level, logits[:, frontier.level, None]
            if selector is not None:
                bias = selector(projected[:, level], frontier.tokens, candidates[:, level])
                return Children(base + bias, candidates[:, level]), scratch
            if markov is None:
                return Children(base, ids), scratch
            shape = (*frontier.tokens.shape, rows.shape[-1])
            hidden = jnp.broadcast_to(rows[:, level, None], shape)
            code, memory = markov.code(kernels, hidden, frontier.tokens, frontier.memory)
            return Children(markov.bias(kernels, code), ids, memory, base[:, 0]), scratch

        return expand, None if markov is None else markov.first_memory(plan.batch)

    def confidence_logits(
        self, rows: Array, previous: Int[Array, "batch depth"]
    ) -> Float[Array, "batch depth"]:
        """Return the confidence head's logit for each proposed token.

        `previous` holds the token before each one. A token's confidence depends only on the tokens
        before it, never on the token itself.
        """
        assert self.confidence is not None
        if self.markov is not None and self.config.confidence == "hidden+markov":
            rows = jnp.concatenate([rows, lookup(self.markov.table[...], previous)], axis=-1)
        return self.confidence(rows)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        rows = self.proposing_rows(plan.depth, self.hidden(plan, target, state, context))
        proposal = grow(plan, context, *self.expander(plan, target, rows)).proposal
        if threshold := self.config.confidence_threshold:
            cut = math.log(threshold / (1 - threshold))
            previous = jnp.concatenate([context.anchors[:, None], proposal.tokens[:, :-1]], axis=1)
            confident = self.confidence_logits(rows, previous) >= cut
            kept = proposal._replace(tokens=jnp.where(confident, proposal.tokens, -1))
            proposal = TracedProposal.of(kept, getattr(proposal, "logprobs", None))
        return proposal, state
