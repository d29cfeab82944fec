"""A smaller language model as a draft. It runs through the same `verify` and `commit` as a target.

The draft's cache lags one token behind the target's, so the first pass of each round runs two
tokens: the one before the anchor, and the anchor. The token before the anchor is the only one that
the draft may not have run yet, because it can be a leaf of the last round's tree. Running it every
time means that no round needs an extra pass to catch up.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxspec.decoding.trees import pick
from jaxspec.drafts.search import Children, Frontier, grow
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Committed, Context, Nodes, Proposal, Target
from jaxspec.specs import Arrays, BufferSpec, DraftSpec

_RECORDS = "records."
_SLOTS = BufferSpec("slots", ("batch", "nodes"), "int32")


def _split(state: Arrays) -> tuple[Arrays, Arrays, Array]:
    """Split the state into the model's cache, the last tree's records and its scratch slots."""
    records = {n.removeprefix(_RECORDS): x for n, x in state.items() if n.startswith(_RECORDS)}
    cache = {n: x for n, x in state.items() if not n.startswith(_RECORDS) and n != _SLOTS.name}
    return cache, records, state[_SLOTS.name]


def _join(cache: Arrays, records: Arrays, slots: Array) -> Arrays:
    return cache | {_RECORDS + name: x for name, x in records.items()} | {_SLOTS.name: slots}


class ModelDraft(nnx.Module):
    """A `jaxspec.protocols.Draft` that wraps any `Target` with the same tokenizer as the target."""

    def __init__(self, model: Target, target: Target) -> None:
        self.model = nnx.data(model)
        spec = model.spec
        records = [
            r.with_rows("tree_scratch")._replace(name=_RECORDS + r.name) for r in spec.records
        ]
        self.spec = DraftSpec(
            name="plain model",
            default_depth=4,
            max_topk=min(spec.vocab_size, target.spec.vocab_size),
            stepwise=True,
            state=(*spec.cache, *records, _SLOTS),
            max_context=spec.max_context,
            target=target.spec,
            level_bytes=spec.pass_bytes,
            kernel_obstacle=spec.kernel_obstacle,
            scratch=spec.scratch,
            attention=spec.attention,
        )

    def _known(self, tokens: Array) -> Array:
        """Replace ids beyond the draft's vocabulary with 0. The target's may have more padding."""
        return jnp.where(tokens < self.model.spec.vocab_size, tokens, 0)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        """Grow the tree with one `verify` pass of the draft model for each level.

        At level 0 every row would hold the anchor, so the last row runs the token before the anchor
        instead. That token's record is then the start of every node's path.
        """
        cache, records, _ = _split(state)
        rows, width = plan.size("draft_rows"), plan.size("frontier")
        behind = rows - 1  # the row and scratch slot of the token before the anchor

        def expand(frontier: Frontier, records: Arrays) -> tuple[Children, Arrays]:
            row = np.minimum(np.arange(rows), width - 1)  # a chain's second row repeats its first
            is_behind = (frontier.level == 0) & (jnp.arange(rows) == behind)[None]
            tokens = jnp.where(is_behind, context.last(1)[:, None], frontier.tokens[:, row])
            depth = jnp.broadcast_to(jnp.where(is_behind, 0, frontier.level + 1), tokens.shape)
            path = frontier.ancestor_slots[:, row]
            path = jnp.pad(path, ((0, 0), (0, 0), (1, 0)), constant_values=behind)
            nodes = Nodes(self._known(tokens), context.lengths - 1, depth, path)
            earlier = (records, frontier.level * rows)
            out, records = self.model.verify(plan.kernels, cache, nodes, (), earlier)
            logits = self.model.logits(plan.kernels, out.hidden[:, :width])
            return Children(logits[..., : plan.target.vocab_size]), records

        grown = grow(plan, context, expand, scratch=records, filtered=True)
        return grown.proposal, _join(cache, grown.scratch, grown.slots)

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """Prefill a chunk of a prompt, or commit the accepted path's records, one token behind.

        The prompt's last prefilled token is left out, because the first round runs it, and a
        recurrent state must not take in a token twice.
        """
        cache, records, slots = _split(state)
        if rows.nodes is None:
            count = rows.count[0] - rows.ends_prompt
            chunk = Chunk(rows.sequences[0], rows.start[0], count, self._known(rows.tokens[0]))
            return _join(self.model.prefill(plan.kernels, cache, chunk)[1], records, slots)
        behind = plan.size("draft_rows") - 1
        path = jnp.pad(pick(slots, rows.nodes[:, :-1]), ((0, 0), (1, 0)), constant_values=behind)
        cache = self.model.commit(plan.kernels, cache, records, rows.start - 1, path, rows.count)
        return _join(cache, records, slots)
