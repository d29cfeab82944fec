"""Drafts of one decoder layer that reads a token and the state before it, once for each level.

The row at position `p` takes token `p` and the target's features at `p - 1`. So position 0 has no row,
and the anchor's row is the root of the tree, as in the target. The papers number rows one lower, which
changes nothing because RoPE is relative.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.decoding.trees import pick
from jaxspec.drafts.search import Children, Frontier, grow
from jaxspec.layers.attention import Qkv
from jaxspec.layers.block import DecoderLayer
from jaxspec.layers.kv_cache import append
from jaxspec.layers.linear import flatten_rows, unflatten_rows
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.layers.tree_attention import TreeAttention
from jaxspec.plan import Plan
from jaxspec.protocols import Committed, Context, Nodes, Proposal, Target
from jaxspec.specs import Arrays, BufferSpec, DraftSpec
from pallas_kernels import Kernels


class Projected(NamedTuple):
    """Flat rows on their way into attention."""

    residual: Array
    qkv: Qkv


def stepwise_spec(stack: StackSpec, dtype: str, **fields: Any) -> DraftSpec:
    """The spec of a draft with this one-layer stack. `fields` are those that differ between kinds."""
    (records,) = stack.arrays("records", dtype)
    records = records.with_rows("tree_scratch")._replace(name="records")
    last = BufferSpec("last", ("batch", stack.hidden), "float32")
    return DraftSpec(
        stepwise=True,
        state=(*stack.arrays("buffers", dtype), records, last),
        attention=stack.layers[0].attention.shape,
        kernel_obstacle=stack.kernel_obstacle(dtype),
        **fields,
    )


class StepwiseDraft(nnx.Module):
    """The cache and the tree. A kind of draft says how a row enters the layer and how it leaves."""

    layer: DecoderLayer
    norm: nnx.Param
    norm_spec: NormSpec
    """For the final norm, and for the norms that this kind of draft puts on its inputs."""

    def fuse(self, kernels: Kernels, target: Target, features: Array) -> Array:
        """The float32 state that a committed position hands to the row after it."""
        raise NotImplementedError

    def project(
        self, kernels: Kernels, target: Target, tokens: Array, states: Array, positions: Array
    ) -> Projected:
        raise NotImplementedError

    def finish(
        self, kernels: Kernels, target: Target, rows: Projected, attended: Array
    ) -> Children:
        """The flat rows' logits, with the states for their children as the memory."""
        raise NotImplementedError

    def _project_qkv(self, kernels: Kernels, x: Array, positions: Array) -> Qkv:
        rotation = self.layer.spec.attention.rope.rotation(flatten_rows(kernels, positions, 2))
        return self.layer.mixer.project(kernels, x, rotation)

    def _normed(self, kernels: Kernels, weight: nnx.Param, x: Array) -> Array:
        x = flatten_rows(kernels, x.astype(jnp.float32), 2)
        return self.norm_spec.add_norm(kernels, weight, x, None)[1]

    def _rest_of_layer(
        self, kernels: Kernels, rows: Projected, attended: Array
    ) -> tuple[Array, Array]:
        """The layer's output, before the final norm and after it."""
        layer = self.layer
        partials = layer.mixer.output(kernels, attended, rows.qkv.gate)
        residual, x = layer.spec.mlp_norm.add_norm(kernels, layer.mlp_norm, rows.residual, partials)
        return self.norm_spec.add_norm(kernels, self.norm, residual, layer.mlp(kernels, x))

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """A committed row's keys and values depend on its inputs alone, so no attention runs."""
        fused = self.fuse(plan.kernels, target, rows.features)
        states = jnp.concatenate([state["last"][rows.sequences, None], fused], axis=1)
        projected = self.project(plan.kernels, target, rows.tokens, states[:, :-1], rows.positions)
        entries = unflatten_rows(projected.qkv.new_kv[None], rows.tokens.shape)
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
        kernels, shape = plan.kernels, frontier.tokens.shape
        nodes = Nodes(
            frontier.tokens, lengths, jnp.full(shape, frontier.level), frontier.ancestor_slots
        )
        earlier = ({"kv": records}, frontier.level * plan.size("draft_rows"))
        tree = TreeAttention(kernels, cache, nodes, earlier, oldest=1)
        rows = self.project(kernels, target, nodes.tokens, frontier.memory, nodes.positions)
        spec = self.layer.spec.attention
        attended = tree(0, rows.qkv.queries, rows.qkv.new_kv, spec.window, spec.scale)
        logits, ids, memory, _ = self.finish(kernels, target, rows, attended)
        children = Children(unflatten_rows(logits, shape), ids, unflatten_rows(memory, shape))
        return children, tree.results()["kv"]

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        def expand(frontier: Frontier, records: Array) -> tuple[Children, Array]:
            return self.expand(plan, target, state["kv"], context.lengths, frontier, records)

        grown = grow(plan, context, expand, state["last"], state["records"])
        return grown.proposal, state | {"records": grown.scratch}
