"""The draft of scoring, which proposes the tokens that are to be scored."""

import jax.numpy as jnp
from flax import nnx

from jaxspec.decoding.trees import pick
from jaxspec.plan import MAX_DEPTH, Plan
from jaxspec.protocols import Committed, Context, Proposal, Target
from jaxspec.specs import Arrays, DraftSpec


class ForcedDraft(nnx.Module):
    """Proposes what follows the anchor in the token buffer, where scoring has put the continuation."""

    spec = DraftSpec("forced", default_depth=MAX_DEPTH)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        following = context.lengths[:, None] + 1 + jnp.arange(plan.proposals)[None]
        return Proposal(pick(context.tokens, following)), state

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        return state
