"""EAGLE-3: one decoder layer that reads a token and the state before it, once for each level.

Its row at position `p` takes token `p` and the target's features at `p - 1`. So position 0 has no row,
and the anchor's row is the root of the tree, as in the target. The paper numbers rows one lower, which
changes nothing because RoPE is relative.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.decoding.trees import pick
from jaxspec.devices import array_bytes
from jaxspec.drafts.heads import Vocabulary
from jaxspec.drafts.search import Children, Frontier, grow
from jaxspec.layers.cache import append
from jaxspec.layers.decoder import DecoderLayer, Geometry, flat_and_padded, unflattened
from jaxspec.layers.tree import TreePass
from jaxspec.layers.weights import Weights, joined, linear, param, value
from jaxspec.origin import Origin
from jaxspec.plan import Plan, with_rows
from jaxspec.protocols import (
    Arrays,
    BufferSpec,
    Committed,
    Context,
    DraftSpec,
    Nodes,
    Proposal,
    Target,
)
from pallas_kernels import Kernels
from pallas_kernels.norm import rms_norm
from pallas_kernels.ordered import round_to


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    geometry: Geometry
    taps: tuple[int, ...]
    vocab_size: int
    default_depth: int
    origin: Origin
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_each_tap: bool = False
    norm_output: bool = False


class Eagle3Draft(nnx.Module):
    """A `jaxspec.protocols.Draft` for every EAGLE-3 format."""

    def __init__(self, config: Eagle3Config, weights: Weights, target: Target) -> None:
        self.config = c = config
        hidden, dtype = c.geometry.hidden, weights.dtype
        normed = weights.has("layers.0.self_attn.q_norm.weight", usual=c.geometry.head_norms)
        geometry = dataclasses.replace(c.geometry, head_norms=normed)
        width = len(c.taps) * hidden
        self.fc = param(weights, "fc.weight", hidden, width)
        self.fc_norm = param(weights, "input_norm.weight", width) if c.norm_before_fc else None
        tap_norms = [(f"fc_norm.{tap}.weight", (hidden,)) for tap in range(len(c.taps))]
        self.tap_norms = joined(weights, *tap_norms) if c.norm_each_tap else None
        self.state_norm = param(weights, "layers.0.hidden_norm.weight", hidden)
        self.layer = DecoderLayer(geometry, weights, "layers.0.", inputs=2)
        self.norm = param(weights, "norm.weight", hidden)
        self.vocabulary = Vocabulary(weights, target, c.vocab_size)
        self.spec = DraftSpec(
            name="EAGLE-3",
            default_depth=c.default_depth,
            max_topk=c.vocab_size,
            stepwise=True,
            taps=c.taps,
            state=(
                geometry.cache(dtype),
                with_rows(geometry.records(dtype), "tree_scratch")._replace(name="records"),
                BufferSpec("last", ("batch", hidden), "float32"),
            ),
            target=target.spec,
            round_bytes=array_bytes((self.fc, self.layer.qkv)),
            level_bytes=array_bytes((self.layer, self.vocabulary.head(target))),
            kernel_obstacle=geometry.kernel_obstacle(dtype),
        )

    def fuse(self, kernels: Kernels, features: Array) -> Array:
        """The state that a committed position hands to the row after it."""
        x, geometry = features.astype(jnp.float32), self.config.geometry
        if self.fc_norm is not None:
            x = rms_norm(x, self.fc_norm[...], geometry.eps)
        if self.tap_norms is not None:
            taps, scales = (
                jnp.split(a, len(self.config.taps), -1) for a in (x, self.tap_norms[...])
            )
            normed = [rms_norm(*pair, geometry.eps) for pair in zip(taps, scales, strict=True)]
            x = jnp.concatenate(normed, axis=-1)
        return linear(kernels, round_to(x, features.dtype), self.fc[...])

    def project(
        self, kernels: Kernels, target: Target, tokens: Array, states: Array, positions: Array
    ) -> tuple[Array, Array, Array]:
        """The rows' residual, queries, and keys and values."""
        geometry = self.config.geometry
        embedded = self.vocabulary.embed(target, tokens).astype(jnp.float32)
        embedded, states, positions = (
            flat_and_padded(kernels, x, 2) for x in (embedded, states, positions)
        )
        _, token = kernels.add_norm(embedded, None, self.layer.input_norm[...], geometry.eps)
        _, state = kernels.add_norm(states, None, self.state_norm[...], geometry.eps)
        x = jnp.concatenate([token, state], axis=-1)
        residual = state.astype(jnp.float32) if self.config.norm_before_residual else states
        return residual, *self.layer.project(kernels, x, geometry.rope.rotation(positions))

    def finish(
        self, kernels: Kernels, target: Target, residual: Array, attended: Array
    ) -> tuple[Array, Array]:
        """From attention's output to the rows' logits, and the states for their children."""
        eps, parts = self.config.geometry.eps, self.layer.attention_output(kernels, attended)
        residual, x = kernels.add_norm(residual, parts, self.layer.mlp_norm[...], eps)
        residual, x = kernels.add_norm(residual, self.layer.mlp(kernels, x), self.norm[...], eps)
        logits = linear(kernels, x, self.vocabulary.head(target))
        return logits, x.astype(jnp.float32) if self.config.norm_output else residual

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """A committed row's keys and values depend on its inputs alone, so no attention runs."""
        fused = self.fuse(plan.kernels, rows.features)
        states = jnp.concatenate([state["last"][rows.sequences, None], fused], axis=1)
        _, _, fresh = self.project(
            plan.kernels, target, rows.tokens, states[:, :-1], rows.positions
        )
        entries = unflattened(fresh[None], rows.tokens.shape)
        return state | {
            "kv": append(state["kv"], entries, rows.sequences, rows.start),
            "last": state["last"].at[rows.sequences].set(pick(states, rows.count)),
        }

    def expand(
        self,
        plan: Plan,
        target: Target,
        cache: Array,
        lengths: Array,
        frontier: Frontier,
        records: Array,
    ) -> tuple[Children, Array]:
        """Run one level. Its memory is each row's output state."""
        kernels, geometry, shape = plan.kernels, self.config.geometry, frontier.tokens.shape
        nodes = Nodes(frontier.tokens, lengths, jnp.full(shape, frontier.level), frontier.trail)
        earlier = (records, frontier.level * plan.size("draft_rows"))
        tree = TreePass(kernels, geometry, cache, nodes, earlier, oldest=1)
        residual, queries, fresh = self.project(
            kernels, target, nodes.tokens, frontier.memory, tree.positions
        )
        logits, memory = self.finish(kernels, target, residual, tree(0, queries, fresh))
        ids = value(self.vocabulary.token_map)
        return Children(unflattened(logits, shape), ids, unflattened(memory, shape)), tree.records()

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        def expand(frontier: Frontier, records: Array) -> tuple[Children, Array]:
            return self.expand(plan, target, state["kv"], context.lengths, frontier, records)

        grown = grow(plan, context, expand, state["last"], state["records"])
        return grown.proposal, state | {"records": grown.scratch}
