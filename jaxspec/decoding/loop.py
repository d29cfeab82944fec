"""The speculative decoding loop: one round of draft, verify, accept and commit, and its drivers.

Read `one_round` first. A round starts from each sequence's anchor, which is its newest token and has
not been through the target yet. The draft proposes a tree of tokens that may follow the anchor, and
the target verifies every node in one forward pass. The round outputs the accepted draft tokens and
one token of the target's own, the bonus token, which becomes the next anchor.

Verification sets the nodes' keys and values aside as "records", and only those of the accepted path
enter the KV cache, so nothing is ever rolled back. Plain decoding is the same round, on a tree that
holds only the anchor.

`step` runs one round, and `decode` runs rounds on the device until every sequence has finished. An
engine runs the same round, a stretch at a time (`stretch.py`).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.decoding.inputs import budgets
from jaxspec.decoding.rejection import rejection_choices
from jaxspec.decoding.sharded import sharded, state_specs
from jaxspec.decoding.state import RoundInfo, State, check_call
from jaxspec.decoding.trees import TokenTree, accepted_path, build_tree, pick
from jaxspec.decoding.weight_dtypes import explains_cast_weights
from jaxspec.parallel.mesh import BATCH_SHARDED, DATA
from jaxspec.plan import Plan
from jaxspec.protocols import Committed, Context, Draft, Nodes, Proposal, Target
from jaxspec.runtime import xla_options
from jaxspec.sampling import automata, sampler
from jaxspec.sampling.sampler import DRAFT_STREAM, TARGET_STREAM, Guide
from jaxspec.specs import Arrays

FORCED = "forced"
"""The acceptance rule of scoring: the next token is the one that the token buffer already holds."""


class RoundOutput(NamedTuple):
    """What a round produced. Only the first `info.committed` steps of a path are output."""

    info: RoundInfo
    path: Int[Array, "batch path"]
    tokens: Int[Array, "batch path"]
    logprobs: Float[Array, "batch path"]
    sampling_logprobs: Float[Array, "batch path"]
    logits: Float[Array, "batch nodes vocab"]
    proposal: Proposal


@explains_cast_weights
def one_round(
    plan: Plan, target: Target, draft: Draft | None, state: State
) -> tuple[State, RoundOutput]:
    """Run one round for the whole batch. The `plan.check` calls compare shapes while tracing."""
    # 1. Draft: propose a chain or a tree of tokens after each sequence's anchor.
    context = context_of(state)
    proposal, draft_state = Proposal(state.tokens[:, :0]), state.draft
    if draft is not None:
        lent = lent_cache(draft, state)
        proposal, draft_state = draft.propose(plan.drafting, target, draft_state, context, **lent)
        proposal = Proposal(state.tokens[:, :0]) if plan.paused else proposal
        plan.check_group("draft", draft_state)
    tree = build_tree(plan, context.anchors, proposal)

    # 2. Verify: run every node through the target in one pass, which only reads the KV cache.
    nodes = Nodes(tree.tokens, context.lengths, tree.depth, tree.path)
    verified, records = target.verify(plan.kernels, state.target, nodes, plan.taps)
    logits = target.logits(plan.kernels, verified.hidden)
    plan.check("round.logits", logits)
    plan.check("round.features", verified.features)
    plan.check_group("records", records)

    # 3. Accept: output the longest path that the target agrees with, and then the bonus token.
    choices, sampled = _target_choices(state, context, tree, logits, proposal)
    path, depth = accepted_path(tree, choices)
    new_tokens = pick(choices, path)
    is_chain = plan.topk == 1 and proposal.parents is None  # then node j is step j of the path
    logprobs = sampler.log_probability(logits if is_chain else pick(logits, path), new_tokens)
    after, count = _append_output(state, new_tokens, logprobs, depth + 1)

    # 4. Commit: write the accepted path to the target's KV cache, and pass it to the draft.
    cache = target.commit(plan.kernels, state.target, records, context.lengths, path, count)
    plan.check_group("target", cache)
    if draft is not None:
        kept = jnp.tile(path, (1, 2)) if plan.paused else path  # as if the proposal were rejected
        tokens, features = pick(tree.tokens, kept), pick(verified.features, kept)
        rows = Committed(jnp.arange(plan.batch), context.lengths, count, tokens, features, kept)
        draft_state = draft.commit(plan.drafting, target, draft_state, rows)
        plan.check_group("draft", draft_state)

    after = after.replace(target=cache, draft=draft_state)
    accepted = jnp.minimum(depth, count)
    after, info = _record_statistics(after, tree, state.remaining > 0, accepted, count)
    return after, RoundOutput(
        info, path, new_tokens, logprobs, pick(sampled, path), logits, proposal
    )


def lent_cache(draft: Draft, state: State) -> dict[str, Arrays]:
    """Return the keyword argument of `propose` that gives the target's KV cache to a draft that reads it."""
    return {"cache": state.target} if draft.spec.reads_target_cache else {}


def context_of(state: State) -> Context:
    """Build the draft's view of the state: the tokens so far and a guide to sampling.

    Under the rejection rule the draft gets noise of its own, and otherwise it shares the target's.
    A sequence that failed in prefill has no anchor, so its length is raised to at least 1. Its rows
    still run, but commit nothing.
    """
    stream = DRAFT_STREAM if _rule(state) == "rejection" else TARGET_STREAM
    return Context(state.tokens, jnp.maximum(state.lengths, 1), _guide(state, stream))


def _rule(state: State) -> str | None:
    return None if state.sampling is None else state.sampling.rule


def _guide(state: State, stream: int) -> Guide:
    """Build the sampling guide for the positions that this round can reach."""
    upcoming = (state.picked, state.lengths + 1, state.plan.size("path"))
    return sampler.make_guide(state.sampling, state.sampler, state.stop_mask, *upcoming, stream)


def _target_choices(
    state: State, context: Context, tree: TokenTree, logits: Array, proposal: Proposal
) -> tuple[Array, Array]:
    """Choose the target's next token at every node, and give its log-probability as sampled.

    A node's penalties and its constraint follow the draft tokens on its own path. Rejection sampling
    needs a chain and the draft's logits. Without them the target just samples a token at each node,
    which is the rejection rule for a one-hot draft distribution.
    """
    certain, rejection = jnp.zeros(tree.depth.shape, jnp.float32), _rule(state) == "rejection"
    on_path = jnp.arange(1, tree.path.shape[-1])[None, None] <= tree.depth[..., None]
    drafted = jnp.where(on_path, pick(tree.tokens, tree.path[..., 1:]), -1)
    states = automata.states_after(state.sampler, drafted)

    def greedy() -> tuple[Array, Array]:
        return Guide().choose(automata.masked(state.sampler, logits, states), tree.depth), certain

    def sample() -> tuple[Array, Array]:
        assert state.sampling is not None
        guide = _guide(state, TARGET_STREAM) if rejection else context.guide
        adjusted = guide.adjust(logits, tree.depth, path=drafted)
        filtered = guide.filter(automata.masked(state.sampler, adjusted, states))
        if rejection and proposal.logits is not None and proposal.parents is None:
            state.plan.check("round.proposal_logits", proposal.logits.astype(jnp.float32))
            choices = rejection_choices(guide, filtered, proposal.logits, tree, state.lengths + 1)
        else:
            choices = guide.choose(filtered, tree.depth)
        return choices, sampler.sampling_log_probability(filtered, choices, state.sampling)

    if _rule(state) == FORCED:
        return pick(state.tokens, context.lengths[:, None] + 1 + tree.depth), certain
    return (
        greedy() if state.sampling is None else sampler.unless_greedy(state.sampler, sample, greedy)
    )


def _append_output(
    state: State, new_tokens: Array, logprobs: Array, length: Array
) -> tuple[State, Array]:
    """Append each sequence's first `length` new tokens, and return the state and the counts.

    A sequence takes fewer tokens if it reaches a stop token, which is kept, or its budget or the
    end of its context. A token whose log-probability is not finite is dropped, and the sequence
    fails.
    """
    steps = jnp.arange(new_tokens.shape[1])[None]
    mask, non_finite = state.stop_mask, ~jnp.isfinite(logprobs)
    stops = mask[new_tokens] if mask.ndim == 1 else pick(mask, new_tokens)
    wanted = steps < jnp.minimum(length, state.remaining)[:, None]
    wanted &= jnp.cumsum(stops, axis=1) == stops  # no stop token before this one
    emitted = wanted & (jnp.cumsum(non_finite, axis=1) == 0)
    count = emitted.sum(-1)
    offset = jnp.arange(state.tokens.shape[1])[None] - state.lengths[:, None] - 1
    is_new = (offset >= 0) & (offset < count[:, None])

    def appended(buffer: Array, values: Array) -> Array:
        return jnp.where(is_new, pick(values, jnp.where(is_new, offset, 0)), buffer)

    after = state.replace(
        tokens=appended(state.tokens, new_tokens),
        logprobs=appended(state.logprobs, logprobs),
        drafted=jnp.where(is_new, offset < length[:, None] - 1, state.drafted),
        sampler=sampler.update_history(state.sampler, new_tokens, emitted),
        lengths=state.lengths + count,
        stopped=state.stopped | (emitted & stops).any(-1),
        failed=state.failed | (wanted & non_finite).any(-1),
    )
    return after, count


def _record_statistics(
    state: State, tree: TokenTree, active: Array, accepted: Array, count: Array
) -> tuple[State, RoundInfo]:
    """Add the round to the counters of the `active` sequences, and to the trace if there is one."""
    live = tree.live & active[:, None]
    parents = jnp.where(live, tree.parents, -1).at[:, 0].set(-1)
    info = RoundInfo(jnp.where(live, tree.tokens, -1), parents, accepted, count)
    if state.plan.trace:
        # We use `where`, since XLA's GPU scatter of such short rows reads one index past the last.
        now = jnp.arange(state.plan.size("traced_rounds"))[None] == state.rounds[:, None]
        now &= active[:, None]
        state = state.replace(
            traced_tokens=jnp.where(now[..., None], info.tokens[:, None], state.traced_tokens),
            traced_parents=jnp.where(now[..., None], info.parents[:, None], state.traced_parents),
            traced_accepted=jnp.where(now, accepted[:, None], state.traced_accepted),
        )
    state = state.replace(
        rounds=state.rounds + active,
        malformed=state.malformed + jnp.where(active, tree.malformed, 0),
        accepted_at=state.accepted_at + (jnp.arange(state.plan.depth)[None] < accepted[:, None]),
    )
    return state, info


def step(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    max_new_tokens: ArrayLike | None = None,
) -> tuple[State, RoundInfo]:
    """Run one round, and return the new state and a `RoundInfo` that describes the round.

    The arguments are those of `decode`. Finished sequences stay as they are.
    """
    check_call(plan, target, draft, state)
    xla_options.warn_if_missing()
    return _one_round(plan, target, draft, state, budgets(plan, max_new_tokens))


def decode(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    max_new_tokens: ArrayLike | None = None,
) -> State:
    """Run rounds in one `lax.while_loop` until every sequence has finished.

    Args:
        plan: The plan from `make_plan`. It is static under `jax.jit`, and must equal `state.plan`.
        target: The plan's target.
        draft: The plan's draft, or None.
        state: The result of `prefill`, `step` or `decode`. It is not donated, unless your own
            `jax.jit` donates it.
        max_new_tokens: One budget for all sequences, or one for each, counted from the end of the
            prompt. It is traced, and a later call with a larger budget resumes decoding. By
            default, `max_context` is the only limit.
    """
    check_call(plan, target, draft, state)
    xla_options.warn_if_missing()
    return _all_rounds(plan, target, draft, state, budgets(plan, max_new_tokens))


def _with_budgets(state: State, allowed: Array) -> State:
    """Store the budgets in the state. A negative budget marks its sequence as failed."""
    bad = allowed < 0  # only a traced budget can be negative here
    return state.replace(budgets=jnp.where(bad, state.budgets, allowed), failed=state.failed | bad)


def any_running(plan: Plan, state: State) -> Array:
    """Return whether any sequence is unfinished, on any data-parallel replica."""
    running = (state.remaining > 0).sum()
    return (lax.psum(running, DATA) if plan.is_local else running) > 0


@sharded()
def run_rounds(
    plan: Plan, target: Target, draft: Draft | None, state: State, allowed: Array
) -> State:
    """Run the loop of `decode` with the budgets `allowed`, without checking the arguments."""
    return lax.while_loop(
        lambda state: any_running(plan, state),
        lambda state: one_round(plan, target, draft, state)[0],
        _with_budgets(state, allowed),
    )


_all_rounds = xla_options.jit(run_rounds)


@xla_options.jit
@sharded(lambda plan: (state_specs(plan), BATCH_SHARDED))
def _one_round(
    plan: Plan, target: Target, draft: Draft | None, state: State, allowed: Array
) -> tuple[State, RoundInfo]:
    state, output = one_round(plan, target, draft, _with_budgets(state, allowed))
    return state, output.info
