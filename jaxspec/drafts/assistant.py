"""Gemma 4's assistant: a small stack of layers that attend to the target's own KV cache.

A node's input is its token and its parent's hidden state, which for the anchor is the target's. Every
node has the anchor's position and sees only the committed tokens, so the draft needs no KV cache.
"""

import dataclasses
import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.decoding.trees import pick
from jaxspec.drafts.search import Children, Frontier, grow
from jaxspec.layers.cache_groups import CacheGroup
from jaxspec.layers.linear import linear
from jaxspec.layers.params import Weights, matrix
from jaxspec.layers.stack import DecoderStack, StackSpec
from jaxspec.layers.tree_attention import first_visible
from jaxspec.plan import Plan
from jaxspec.protocols import Committed, Context, Proposal, Target
from jaxspec.runtime.devices import array_bytes
from jaxspec.specs import Arrays, BufferSpec, DraftSpec
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from jaxspec.targets.transformer import Transformer
from pallas_kernels import Kernels
from pallas_kernels.attention.reference import TreeView
from pallas_kernels.batch_invariant import round_to

DEFAULT_DEPTH = 4


@dataclasses.dataclass(frozen=True)
class AssistantConfig:
    stack: StackSpec
    head: str
    """The name of the tensor that serves as the LM head."""
    meta: CheckpointMeta


class AssistantDraft(nnx.Module):
    """Each layer reads the cache of the target's last layer that has the same heads and window."""

    def __init__(self, config: AssistantConfig, weights: Weights, target: Transformer) -> None:
        self.meta, hidden, wide = config.meta, config.stack.hidden, target.spec.hidden_size
        self.pre_projection = matrix(weights, ("pre_projection.weight", (hidden, 2 * wide)))
        self.stack = DecoderStack(config.stack, weights, "model.")
        self.post_projection = matrix(weights, ("post_projection.weight", (wide, hidden)))
        self.head = matrix(
            weights, (config.head, (target.spec.vocab_size, hidden)), parallel="vocab"
        )
        self.spec = DraftSpec(
            name="Gemma 4 assistant",
            default_depth=DEFAULT_DEPTH,
            max_topk=target.spec.vocab_size,
            stepwise=True,
            taps=(target.spec.layers,),
            state=(BufferSpec("last", ("batch", wide), target.spec.dtype),),
            target=target.spec,
            level_bytes=array_bytes(
                (self.pre_projection, self.stack, self.post_projection, self.head)
            ),
            kernel_obstacle=config.stack.kernel_obstacle(weights.dtype),
            attention=config.stack.widest_attention.attention.shape,
            reads_target_cache=True,
        )

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """Keep the target's residual stream at each sequence's last committed position."""
        states = jnp.concatenate([state["last"][rows.sequences, None], rows.features], axis=1)
        return {"last": state["last"].at[rows.sequences].set(pick(states, rows.count))}

    def expand(
        self,
        kernels: Kernels,
        target: Transformer,
        cache: Arrays,
        lengths: Array,
        frontier: Frontier,
    ) -> Children:
        """Run the stack on one level of the tree."""
        positions = jnp.broadcast_to(lengths[:, None], frontier.tokens.shape)
        no_path = jnp.zeros((*positions.shape, 1), jnp.int32)

        def attend(
            group: CacheGroup,
            _: int,
            queries: Array,
            new_kv: Array,
            window: int | None,
            scale: float,
        ) -> Array:
            view = TreeView(lengths, first_visible(positions, window), positions - 1, no_path)
            own, layer = group.own(cache), jnp.int32(len(group.layers) - 1)
            options = {"rows": new_kv.shape[2], "scale": scale, "pages": own.get("kv_pages")}
            return kernels.tree_attention(queries, new_kv, own["kv"], layer, view, **options)

        theirs = {group.cache: group for group in target.stack.spec.cache_groups}
        passes = [functools.partial(attend, theirs[g.cache]) for g in self.stack.spec.cache_groups]
        inputs = [
            round_to(x, target.spec.dtype) for x in (target.embed(frontier.tokens), frontier.memory)
        ]
        x = linear(kernels, jnp.concatenate(inputs, axis=-1), self.pre_projection.get_value())
        hidden = self.stack(kernels, x, positions, passes).hidden
        memory = linear(kernels, hidden, self.post_projection.get_value())
        return Children(linear(kernels, hidden, self.head.get_value()), None, memory)

    def propose(
        self,
        plan: Plan,
        target: Target,
        state: Arrays,
        context: Context,
        cache: Arrays | None = None,
    ) -> tuple[Proposal, Arrays]:
        assert isinstance(target, Transformer)
        assert cache is not None

        def expand(frontier: Frontier, scratch: None) -> tuple[Children, None]:
            return self.expand(plan.kernels, target, cache, context.lengths, frontier), scratch

        stack, residual = target.stack, state["last"].astype(jnp.float32)
        _, hidden = stack.spec.final_norm.add_norm(plan.kernels, stack.norm, residual, None)
        return grow(plan, context, expand, hidden.astype(jnp.float32)).proposal, state
