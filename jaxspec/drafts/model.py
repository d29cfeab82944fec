"""A smaller plain model as a draft, through the same verify and commit as a target.

Its cache lags one token behind the target's: each round begins with the token before the anchor and
the anchor. That token is the only one that the draft may not have run, so no round needs an extra
pass to catch up.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxspec.layers.weights import linear
from jaxspec.plan import Plan, with_rows
from jaxspec.protocols import Arrays, Chunk, Committed, Context, DraftSpec, Nodes, Proposal, Target

_RECORDS = "records."


def _split(state: Arrays) -> tuple[Arrays, Arrays]:
    """The model's cache, and the records of the tree that it grew last."""
    cache = {name: x for name, x in state.items() if not name.startswith(_RECORDS)}
    return cache, {n.removeprefix(_RECORDS): x for n, x in state.items() if n not in cache}


def _join(cache: Arrays, records: Arrays) -> Arrays:
    return cache | {_RECORDS + name: x for name, x in records.items()}


class ModelDraft(nnx.Module):
    """A `jaxspec.protocols.Draft` around any target with the same tokens."""

    def __init__(self, model: Target) -> None:
        self.model = nnx.data(model)
        spec = model.spec
        records = [
            with_rows(r, "tree_scratch")._replace(name=_RECORDS + r.name) for r in spec.records
        ]
        self.spec = DraftSpec(
            name="plain model",
            default_depth=4,
            stepwise=True,
            state=(*spec.cache, *records),
            max_context=spec.max_context,
            level_bytes=spec.pass_bytes,
            kernel_obstacle=spec.kernel_obstacle,
        )

    def _known(self, tokens: Array) -> Array:
        """Where the target's vocabulary is padded further than ours, read its extra ids as id 0."""
        return jnp.where(tokens < self.model.spec.vocab_size, tokens, 0)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        cache, records = _split(state)
        width = plan.size("draft_rows")
        step = jnp.arange(plan.depth + 1)
        # The first pass's rows are records 0 and 1; after that, each pass's second row goes on.
        trunk = jnp.where(step == 0, 0, (step - 1) * width + 1)

        def extend(carry: tuple[Arrays, Array], level: Array) -> tuple[tuple[Arrays, Array], Array]:
            records, tokens = carry
            depth = jnp.stack([jnp.where(level == 0, 0, level + 1), level + 1])
            path = trunk[jnp.minimum(step[None], depth[:, None])]
            depth, path = (jnp.broadcast_to(x, (plan.batch, *x.shape)) for x in (depth, path))
            nodes = Nodes(self._known(tokens), context.lengths - 1, depth, path)
            out, records = self.model.verify(
                plan.kernels, cache, nodes, (), (records, level * width)
            )
            logits = linear(plan.kernels, out.hidden[:, 1], self.model.head)
            token = logits[:, : plan.target.vocab_size].argmax(-1)
            return (records, jnp.stack([token, token], axis=1)), token

        first = jnp.stack([context.last(1), context.anchors], axis=1)
        (records, _), tokens = lax.scan(extend, (records, first), jnp.arange(plan.depth))
        return Proposal(tokens.T), _join(cache, records)

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        cache, records = _split(state)
        if rows.nodes is None:
            chunk = Chunk(
                rows.sequences[0], rows.start[0], rows.count[0], self._known(rows.tokens[0])
            )
            return _join(self.model.prefill(plan.kernels, cache, chunk)[1], records)
        path = jnp.pad(rows.nodes[:, :-1] * plan.size("draft_rows") + 1, ((0, 0), (1, 0)))
        return _join(self.model.commit(cache, records, rows.start - 1, path, rows.count), records)
