"""The base of EAGLE-3 and MTP: drafts with one decoder layer, run once for each level of the tree.

Each row of the layer takes a token and the hidden state of the position before it. For committed
text that state comes from the target. Deeper in the tree it is the draft's own output at the node's
parent.

The row at position `p` takes token `p` and the state at `p - 1`. So position 0 has no valid row,
and the anchor's row is the root of the tree, as in the target. The papers number the rows one
lower, which changes nothing because RoPE depends only on relative positions.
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
    """The flattened rows just before attention: their residual stream, and their Q, K and V."""

    residual: Array
    qkv: Qkv


def stepwise_spec(stack: StackSpec, dtype: str, **fields: Any) -> DraftSpec:
    """Build the `DraftSpec` of a one-layer draft. `fields` are the remaining fields of the spec.

    The draft's state has three buffers. "kv" is the KV cache, "records" holds the keys and values
    of the tree's nodes, and "last" is the fused hidden state of the last committed position.
    """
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
    """A base class that manages the KV cache and grows the tree.

    A subclass implements `fuse`, `project` and `finish`, which are the steps around attention.
    """

    layer: DecoderLayer
    norm: nnx.Param
    norm_spec: NormSpec
    """The settings of the final norm, and of the norms that a subclass applies to its inputs."""

    def fuse(self, kernels: Kernels, target: Target, features: Array) -> Array:
        """Turn the target's features at a position into the float32 state for the next row."""
        raise NotImplementedError

    def project(
        self, kernels: Kernels, target: Target, tokens: Array, states: Array, positions: Array
    ) -> Projected:
        """Run the layer up to attention, on each token and the hidden state before it."""
        raise NotImplementedError

    def finish(
        self, kernels: Kernels, target: Target, rows: Projected, attended: Array
    ) -> Children:
        """Run the rest of the layer and the LM head, on flattened rows.

        The result's `memory` is each row's output hidden state, which the row's children take.
        """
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
        """Run the output projection and MLP. Returns the state before and after the final norm."""
        layer = self.layer
        partials = layer.mixer.output(kernels, attended, rows.qkv.gate)
        residual, x = layer.spec.mlp_norm.add_norm(kernels, layer.mlp_norm, rows.residual, partials)
        return self.norm_spec.add_norm(kernels, self.norm, residual, layer.mlp(kernels, x))

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """Append the rows to the KV cache, computed from the target's hidden states.

        With one layer, a row's keys and values depend only on its inputs, so no attention runs.
        """
        fused = self.fuse(plan.kernels, target, rows.features)
        states = jnp.concatenate([state["last"][rows.sequences, None], fused], axis=1)
        projected = self.project(plan.kernels, target, rows.tokens, states[:, :-1], rows.positions)
        entries = unflatten_rows(projected.qkv.new_kv[None], rows.tokens.shape)
        return state | {
            "kv": append(state, entries, rows.sequences, rows.start),
            "last": state["last"].at[rows.sequences].set(pick(states, rows.count)),
        }

    def expand(
        self,
        plan: Plan,
        target: Target,
        cache: Arrays,
        lengths: Array,
        frontier: Frontier,
        records: Array,
    ) -> tuple[Children, Array]:
        """Run the layer on one level of the tree, and add its keys and values to `records`."""
        kernels, shape = plan.kernels, frontier.tokens.shape
        depth = jnp.full(shape, frontier.level)
        nodes = Nodes(frontier.tokens, lengths, depth, frontier.ancestor_slots)
        earlier = ({"kv": records}, frontier.level * plan.size("draft_rows"))
        tree = TreeAttention(kernels, cache, nodes, earlier, oldest=1)  # position 0 has no row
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
            return self.expand(plan, target, state, context.lengths, frontier, records)

        grown = grow(plan, context, expand, state["last"], state["records"])
        return grown.proposal, state | {"records": grown.scratch}
