"""One round of draft, verify, accept and commit, and the loop over it."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxspec.decoding.inputs import budgets
from jaxspec.decoding.rejection import rejection_choices
from jaxspec.decoding.sharded import sharded, state_specs
from jaxspec.decoding.state import RoundInfo, State, check_call
from jaxspec.decoding.trees import TokenTree, accepted_path, build_tree, pick
from jaxspec.parallel.mesh import BATCH_SHARDED, DATA
from jaxspec.plan import MAX_CONTEXT, Plan
from jaxspec.protocols import Committed, Context, Draft, Nodes, Proposal, Target
from jaxspec.runtime import xla_options
from jaxspec.sampling.sampler import (
    DRAFT_STREAM,
    TARGET_STREAM,
    Guide,
    log_probability,
    make_guide,
    remember,
)


def step(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    max_new_tokens: ArrayLike | None = None,
) -> tuple[State, RoundInfo]:
    """Run one round. The arguments are those of `decode`; finished sequences stay as they are."""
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
        plan: Static under `jax.jit`, and equal to `state.plan`.
        target: The plan's target.
        draft: The plan's draft, or None.
        state: From `prefill`, `step` or `decode`. It is not donated, unless your own `jax.jit` does.
        max_new_tokens: One budget, or one for each sequence, counted from the end of the prompt.
            It is traced, and a later call with a larger one goes on. Left out, `max_context` is the
            only limit.
    """
    check_call(plan, target, draft, state)
    xla_options.warn_if_missing()
    return _all_rounds(plan, target, draft, state, budgets(plan, max_new_tokens))


def _with_budgets(state: State, allowed: Array) -> State:
    bad = allowed < 0  # only a traced budget gets here
    return state.replace(budgets=jnp.where(bad, state.budgets, allowed), failed=state.failed | bad)


@sharded()
def run_rounds(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    allowed: Array,
    most: Array | int = MAX_CONTEXT,
    running: Array | int = 1,
) -> State:
    """`decode` after its checks, for at most `most` rounds and while `running` sequences run."""
    return counted_rounds(plan, target, draft, _with_budgets(state, allowed), most, running)[0]


def count_sequences(plan: Plan, chosen: Array) -> Array:
    """Over all devices."""
    return lax.psum(chosen.sum(), DATA) if plan.is_local else chosen.sum()


def counted_rounds(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    most: Array | int,
    running: Array | int,
) -> tuple[State, Array]:
    """The loop of `run_rounds`, which also returns what is left of `most`."""
    return lax.while_loop(
        lambda carry: (count_sequences(plan, carry[0].remaining > 0) >= running) & (carry[1] > 0),
        lambda carry: (_round(plan, target, draft, carry[0])[0], carry[1] - 1),
        (state, jnp.asarray(most)),
    )


_all_rounds = xla_options.jit(run_rounds)


@xla_options.jit
@sharded(lambda plan: (state_specs(plan), BATCH_SHARDED))
def _one_round(
    plan: Plan, target: Target, draft: Draft | None, state: State, allowed: Array
) -> tuple[State, RoundInfo]:
    return _round(plan, target, draft, _with_budgets(state, allowed))


def run_round(
    plan: Plan, target: Target, draft: Draft | None, state: State, allowed: Array
) -> State:
    """`step` after its checks."""
    return _one_round(plan, target, draft, state, allowed)[0]


def context_of(state: State) -> Context:
    """What the draft is shown. Under the rejection rule its noise is not the target's."""
    stream = DRAFT_STREAM if _rejects(state) else TARGET_STREAM
    # A sequence that failed in prefill has no anchor. Its rows run anyway, and commit nothing.
    return Context(state.tokens, jnp.maximum(state.lengths, 1), _guide(state, stream))


def _rejects(state: State) -> bool:
    return state.sampling is not None and state.sampling.rule == "rejection"


def _guide(state: State, stream: int) -> Guide:
    upcoming = (state.picked, state.lengths + 1, state.plan.size("path"))
    return make_guide(state.sampling, state.sampler, state.stop_mask, *upcoming, stream)


def _choose(
    state: State, context: Context, tree: TokenTree, logits: Array, proposal: Proposal
) -> Array:
    """The target's next token at each node, with the penalties of the node's own path."""
    guide = _guide(state, TARGET_STREAM) if _rejects(state) else context.guide
    steps = jnp.arange(1, tree.path.shape[-1])[None, None]
    drafted = jnp.where(steps <= tree.depth[..., None], pick(tree.tokens, tree.path[..., 1:]), -1)
    logits = guide.filter(guide.adjust(logits, tree.depth, path=drafted))
    if _rejects(state) and proposal.logits is not None and proposal.parents is None:
        state.plan.check("round.proposal_logits", proposal.logits.astype(jnp.float32))
        return rejection_choices(guide, logits, proposal.logits, tree, state.lengths + 1)
    # For a draft that gives no chain's distribution, this is the rejection rule with a one-hot q.
    return guide.choose(logits, tree.depth)


def _round(
    plan: Plan, target: Target, draft: Draft | None, state: State
) -> tuple[State, RoundInfo]:
    context = context_of(state)
    proposal, draft_state = Proposal(state.tokens[:, :0]), state.draft
    if draft is not None:
        proposal, draft_state = draft.propose(plan, target, draft_state, context)
        plan.check_group("draft", draft_state)
    tree = build_tree(plan, context.anchors, proposal)

    nodes = Nodes(tree.tokens, context.lengths, tree.depth, tree.path)
    verified, records = target.verify(plan.kernels, state.target, nodes, plan.taps)
    logits = target.logits(plan.kernels, verified.hidden)
    plan.check("round.logits", logits)
    plan.check("round.features", verified.features)
    plan.check_group("records", records)

    choices = _choose(state, context, tree, logits, proposal)
    path, depth = accepted_path(tree, choices)
    new = pick(choices, path)
    in_order = plan.topk == 1 and proposal.parents is None  # then node j is step j of the path
    logprobs = log_probability(logits if in_order else pick(logits, path), new)
    after, count = _emit(state, new, logprobs, depth + 1)

    cache = target.commit(plan.kernels, state.target, records, context.lengths, path, count)
    plan.check_group("target", cache)
    if draft is not None:
        emitted = (pick(tree.tokens, path), pick(verified.features, path))
        rows = Committed(jnp.arange(plan.batch), context.lengths, count, *emitted, path)
        draft_state = draft.commit(plan, target, draft_state, rows)
        plan.check_group("draft", draft_state)

    after = after.replace(target=cache, draft=draft_state)
    return _record(after, tree, state.remaining > 0, jnp.minimum(depth, count), count)


def _emit(state: State, new: Array, logprobs: Array, length: Array) -> tuple[State, Array]:
    """Append the first `length` new tokens, up to a stop token, a limit or a non-finite logit."""
    steps = jnp.arange(new.shape[1])[None]
    stops, broken = state.stop_mask[new], ~jnp.isfinite(logprobs)
    wanted = steps < jnp.minimum(length, state.remaining)[:, None]
    wanted &= jnp.cumsum(stops, axis=1) == stops  # no stop token before this one
    emitted = wanted & (jnp.cumsum(broken, axis=1) == 0)
    count = emitted.sum(-1)
    step = jnp.arange(state.tokens.shape[1])[None] - state.lengths[:, None] - 1
    inside = (step >= 0) & (step < count[:, None])

    def appended(buffer: Array, values: Array) -> Array:
        return jnp.where(inside, pick(values, jnp.where(inside, step, 0)), buffer)

    after = state.replace(
        tokens=appended(state.tokens, new),
        logprobs=appended(state.logprobs, logprobs),
        drafted=jnp.where(inside, step < length[:, None] - 1, state.drafted),
        sampler=remember(state.sampler, new, emitted),
        lengths=state.lengths + count,
        stopped=state.stopped | (emitted & stops).any(-1),
        failed=state.failed | (wanted & broken).any(-1),
    )
    return after, count


def _record(
    state: State, tree: TokenTree, active: Array, accepted: Array, count: Array
) -> tuple[State, RoundInfo]:
    shown = tree.live & active[:, None]
    parents = jnp.where(shown, tree.parents, -1).at[:, 0].set(-1)
    info = RoundInfo(jnp.where(shown, tree.tokens, -1), parents, accepted, count)
    if state.plan.trace:
        # Selects, because XLA's GPU scatter of such short rows reads one index past the last.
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
