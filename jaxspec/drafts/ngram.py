"""Prompt lookup: find the last few tokens earlier in the text, and propose what followed them."""

import jax.numpy as jnp
from flax import nnx

from jaxspec.decoding.trees import pick
from jaxspec.plan import Plan
from jaxspec.protocols import Committed, Context, Proposal, Target
from jaxspec.specs import Arrays, DraftSpec

LONGEST_MATCH = 4


class NgramDraft(nnx.Module):
    """An n-gram draft, which has no weights and no state.

    It matches a suffix of up to `LONGEST_MATCH` tokens. The longest match wins, and the most recent
    one breaks a tie. If nothing matches, it proposes nothing.
    """

    def __init__(self) -> None:
        self.spec = DraftSpec("n-gram", default_depth=7)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context
    ) -> tuple[Proposal, Arrays]:
        tokens, anchor = context.tokens, context.lengths[:, None]
        capacity = tokens.shape[1]
        end = jnp.arange(capacity)[None]
        matching, matched = end < anchor, jnp.zeros_like(tokens)
        for back in range(LONGEST_MATCH):
            suffix = pick(tokens, jnp.maximum(anchor - back, 0))
            matching &= (end >= back) & (jnp.roll(tokens, back, axis=1) == suffix)
            matched += matching
        best = (matched * capacity + end).max(-1, keepdims=True)  # by length, then by position
        found = best >= capacity
        # A continuation that reaches the anchor wraps around and repeats.
        period = jnp.where(found, anchor - best % capacity, 1)
        source = anchor - period + 1 + jnp.arange(plan.proposals)[None] % period
        return Proposal(jnp.where(found, pick(tokens, source), -1)), state

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        return state
