"""What `trace=True` records of a round: its tree, and what both models made of each node."""

import jax.numpy as jnp
from jax import Array

from jaxspec.decoding.loop import RoundOutput
from jaxspec.decoding.trees import pick
from jaxspec.plan import Plan
from jaxspec.protocols import Proposal
from jaxspec.sampling.filters import shifted
from jaxspec.sampling.sampler import log_probability
from jaxspec.specs import Arrays
from pallas_kernels.batch_invariant import ordered_sum


def trace_fields(plan: Plan, output: RoundOutput) -> Arrays:
    """Return the trace's fields of a record. The values at the anchor and at unused nodes mean nothing."""
    tokens, parents = (jnp.maximum(x, 0) for x in (output.info.tokens, output.info.parents))
    logits = shifted(output.logits)
    totals = jnp.log(ordered_sum(jnp.exp(logits)))
    own = logits[jnp.arange(plan.batch)[:, None], parents, tokens]
    return {
        "tree_tokens": output.info.tokens,
        "tree_parents": output.info.parents,
        "proposal_logprobs": jnp.pad(
            _draft_logprobs(plan, output.proposal, tokens[:, 1:]), ((0, 0), (1, 0))
        ),
        "target_logprobs": own - pick(totals, parents),
        "target_ranks": 1 + (pick(logits, parents) > own[..., None]).sum(-1),
    }


def _draft_logprobs(plan: Plan, proposal: Proposal, tokens: Array) -> Array:
    """A draft that gives neither log-probabilities nor a chain's logits gets NaN."""
    if (logprobs := getattr(proposal, "logprobs", None)) is not None:
        return logprobs
    if proposal.logits is None or proposal.parents is not None or plan.topk > 1:
        return jnp.full(tokens.shape, jnp.nan, jnp.float32)
    plan.check("round.proposal_logits", logits := proposal.logits.astype(jnp.float32))
    return log_probability(logits, tokens)
