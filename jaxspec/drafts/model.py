"""A smaller language model as a draft. It runs through the same `verify` and `commit` as a target.

After a round, the draft's cache lags one token behind the target's. The token before the anchor is
the only one that the draft may not have run yet, because it can be a leaf of the last round's tree.
So the first pass of each round runs that token beside the anchor, and no round needs an extra pass
to catch up. After a prefill there is no lag, so no round writes to a prompt's positions, whose pages
may be shared.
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
"""The scratch slot of each node of the last tree."""
_LAG = BufferSpec("lag", ("batch",), "int32")


def _split(state: Arrays) -> tuple[Arrays, Arrays]:
    """Select the model's cache and the last tree's records from the state."""
    records = {n.removeprefix(_RECORDS): x for n, x in state.items() if n.startswith(_RECORDS)}
    others = (_SLOTS.name, _LAG.name)
    cache = {n: x for n, x in state.items() if not n.startswith(_RECORDS) and n not in others}
    return cache, records


def _from_behind(path: Array, behind: int, lag: Array) -> Array:
    """Lengthen each path by one slot: `behind` at its start if the cache lags, else at its end."""
    lagging = jnp.concatenate([jnp.full_like(path[..., :1], behind), path], axis=-1)
    level = jnp.concatenate([path, path[..., -1:]], axis=-1)
    return jnp.where(lag.reshape(-1, *[1] * (path.ndim - 1)) > 0, lagging, level)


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
            state=(*spec.cache, *records, _SLOTS, _LAG),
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
        instead. If the cache lags, that token's record is the start of every node's path.
        """
        (cache, records), lag = _split(state), state[_LAG.name]
        rows, width = plan.size("draft_rows"), plan.size("frontier")
        behind = rows - 1  # the row and scratch slot of the token before the anchor

        def expand(frontier: Frontier, records: Arrays) -> tuple[Children, Arrays]:
            row = np.minimum(np.arange(rows), width - 1)  # a chain's second row repeats its first
            is_behind = (frontier.level == 0) & (jnp.arange(rows) == behind)[None]
            tokens = jnp.where(is_behind, context.last(1)[:, None], frontier.tokens[:, row])
            depth = jnp.where(is_behind, 0, frontier.level + lag[:, None])
            path = _from_behind(frontier.ancestor_slots[:, row], behind, lag)
            nodes = Nodes(self._known(tokens), context.lengths - lag, depth, path)
            earlier = (records, frontier.level * rows)
            out, records = self.model.verify(plan.kernels, cache, nodes, (), earlier)
            logits = self.model.logits(plan.kernels, out.hidden[:, :width])
            return Children(logits[..., : plan.target.vocab_size]), records

        grown = grow(plan, context, expand, scratch=records, filtered=True)
        records = {_RECORDS + name: x for name, x in grown.scratch.items()}
        return grown.proposal, state | records | {_SLOTS.name: grown.slots}

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        """Prefill a chunk of a prompt, or commit the accepted path's records but for its last."""
        (cache, records), lag = _split(state), state[_LAG.name]
        if rows.nodes is None:
            tokens = self._known(rows.tokens[0])
            chunk = Chunk(rows.sequences[0], rows.start[0], rows.count[0], tokens)
            return state | self.model.prefill(plan.kernels, cache, chunk)[1]
        slots = pick(state[_SLOTS.name], rows.nodes[:, :-1])
        path = _from_behind(slots, plan.size("draft_rows") - 1, lag)
        count = jnp.maximum(rows.count - 1 + lag, 0)
        cache = self.model.commit(plan.kernels, cache, records, rows.start - lag, path, count)
        return state | cache | {_LAG.name: lag | (rows.count > 0)}
