"""DFlash and DSpark: one pass over the anchor and mask tokens proposes a whole block.

DSpark is the DFlash backbone with a Markov head and a confidence head. The cache holds context
only, made from the target's features; the block's own keys and values are never kept.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxspec.devices import array_bytes
from jaxspec.drafts.heads import ConfidenceHead, MarkovHead, MarkovKind, Vocabulary
from jaxspec.layers.cache import append, first_visible, flat_rows
from jaxspec.layers.decoder import DecoderStack, Geometry, flat_and_padded
from jaxspec.layers.weights import Weights, linear, param
from jaxspec.plan import Plan, largest_depth
from jaxspec.protocols import Arrays, Committed, Context, DraftSpec, Proposal, Target
from pallas_kernels.attention import TreeView


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    geometry: Geometry
    causal: tuple[bool, ...]
    """For each layer, whether a row of the block is blind to the rows after it."""
    block_size: int
    layout: Literal["in-place", "next-token"]
    mask_token: int
    taps: tuple[int, ...]
    vocab_size: int
    markov: MarkovKind | None = None
    markov_rank: int = 0
    confidence: Literal["hidden", "hidden+markov"] | None = None
    confidence_threshold: float = 0.0
    """A chain is cut before its first token whose confidence is below this."""


class Walk(NamedTuple):
    """A chain, and what it was chosen from."""

    tokens: Int[Array, "batch depth"]
    logits: Float[Array, "batch depth size"]


class BlockDraft(nnx.Module):
    """A `jaxspec.protocols.Draft` for every DFlash and DSpark format."""

    def __init__(self, config: BlockConfig, weights: Weights, target: Target) -> None:
        self.config = c = config
        hidden = c.geometry.hidden
        self.fc = param(weights, "fc.weight", hidden, len(c.taps) * hidden)
        self.context_norm = param(weights, "hidden_norm.weight", hidden)
        self.stack = DecoderStack(c.geometry, weights, "")
        self.vocabulary = Vocabulary(weights, target, c.vocab_size)
        self.markov = (
            MarkovHead(weights, c.markov, c.markov_rank, target, c.vocab_size) if c.markov else None
        )
        width = hidden + (c.markov_rank if c.confidence == "hidden+markov" else 0)
        self.confidence = ConfidenceHead(weights, width) if c.confidence else None
        self.spec = DraftSpec(
            name="DSpark" if c.markov else "DFlash",
            default_depth=largest_depth(c.block_size, c.layout),
            block_size=c.block_size,
            layout=c.layout,
            taps=c.taps,
            state=(c.geometry.cache(weights.dtype),),
            target=target.spec,
            round_bytes=array_bytes((self.fc, self.stack, self.vocabulary.head(target))),
            level_bytes=array_bytes(self.markov and (self.markov.out, self.markov.mix)),
            kernel_obstacle=c.geometry.kernel_obstacle(weights.dtype),
        )

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        kernels, geometry = plan.kernels, self.config.geometry
        positions = rows.start[:, None] + jnp.arange(rows.tokens.shape[1])[None]
        rotation = geometry.rope.rotation(flat_and_padded(kernels, positions, 2))
        parts = kernels.matmul(flat_and_padded(kernels, rows.features, 2), self.fc[...])
        _, x = kernels.add_norm(
            jnp.zeros_like(parts[0]), parts, self.context_norm[...], geometry.eps
        )
        fresh = jnp.stack([layer.project(kernels, x, rotation)[1] for layer in self.stack.layers])
        entries = fresh[..., : positions.size, :].reshape(*fresh.shape[:3], *positions.shape, -1)
        return {"kv": append(state["kv"], entries, rows.sequences, rows.start)}

    def hidden(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> Float[Array, "batch draft_rows hidden"]:
        """Run the block. All its rows run at any depth, because rows attend to later ones."""
        config, size = self.config, plan.size("draft_rows")
        row = jnp.arange(size)[None]
        tokens = jnp.where(row == 0, context.anchors[:, None], config.mask_token)
        positions = context.lengths[:, None] + row
        path = flat_rows(jnp.broadcast_to(row, (plan.batch, size, size)), size)

        def attend(layer: int, queries: Array, fresh: Array) -> Array:
            first = first_visible(positions, config.geometry.windows[layer])
            last = positions if config.causal[layer] else positions - row + size - 1
            view = TreeView(context.lengths, first, last, path)
            return plan.kernels.tree_attention(
                queries, fresh, state["kv"], jnp.int32(layer), view, rows=fresh.shape[2]
            )

        embedded = self.vocabulary.embed(target, tokens)
        hidden = self.stack(plan.kernels, embedded, positions, attend).hidden
        plan.check("round.draft_hidden", hidden)
        return hidden

    def proposing_rows(self, plan: Plan, hidden: Array) -> Float[Array, "batch depth hidden"]:
        first = 1 if self.config.layout == "in-place" else 0
        return hidden[:, first : first + plan.depth]

    def walk(self, plan: Plan, target: Target, rows: Array, context: Context) -> Walk:
        """Choose the chain from left to right."""
        logits = linear(plan.kernels, rows, self.vocabulary.head(target))
        if self.markov is None:
            return Walk(self.vocabulary.target_ids(logits.argmax(-1)), logits)
        token, memory = context.anchors, jnp.zeros((plan.batch, self.markov.rank), jnp.float32)
        steps = []
        for level in range(plan.depth):
            bias, memory = self.markov(plan.kernels, rows[:, level], token, memory)
            biased = logits[:, level] + bias
            token = self.vocabulary.target_ids(biased.argmax(-1))
            steps.append((token, biased))
        return Walk(*(jnp.stack(column, axis=1) for column in zip(*steps, strict=True)))

    def confidence_logits(
        self, rows: Array, anchors: Array, tokens: Array
    ) -> Float[Array, "batch depth"]:
        """Each token's confidence depends on the tokens before it, never on itself."""
        assert self.confidence is not None
        if self.markov is not None and self.config.confidence == "hidden+markov":
            previous = jnp.concatenate([anchors[:, None], tokens[:, :-1]], axis=1)
            rows = jnp.concatenate([rows, self.markov.table[...][previous]], axis=-1)
        return self.confidence(rows)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        rows = self.proposing_rows(plan, self.hidden(plan, target, state, context))
        tokens = self.walk(plan, target, rows, context).tokens
        if threshold := self.config.confidence_threshold:
            cut = math.log(threshold / (1 - threshold))
            confident = self.confidence_logits(rows, context.anchors, tokens) >= cut
            tokens = jnp.where(confident, tokens, -1)
        return Proposal(tokens), state
