"""From prompts to the first state."""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxspec import xla_options
from jaxspec.decoding.inputs import Rules, make_rules, prompt_arrays
from jaxspec.decoding.sampler import log_probability, make_guide, remember
from jaxspec.decoding.spread import spread
from jaxspec.decoding.state import State
from jaxspec.layers.weights import linear
from jaxspec.plan import Plan
from jaxspec.protocols import Arrays, Chunk, Committed, Draft, Target
from jaxspec.sampling import Sampling


def prefill(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    sampling: Sampling | None = None,
    seed: ArrayLike = 0,
    stop_ids: Iterable[int] | Array | None = None,
) -> State:
    """Run the prompts through the target and the draft, and pick each one's first new token.

    Args:
        plan: Static under `jax.jit`.
        target: The plan's target.
        draft: The plan's draft, or None.
        tokens: `[batch, time]` ids, padded on the right with anything.
        lengths: `[batch]`, each from 1 to `time`.
        sampling: Traced. Left out, decoding is greedy.
        seed: One for all prompts, or one for each, from 0 to 2**32 - 1.
        stop_ids: The tokens that end a sequence. None means the checkpoint's, and `()` none.

    An empty prompt or an id outside the vocabulary raises `PlanError`. Traced values cannot raise,
    so under `jax.jit` such a sequence ends at once with `"error"` and the others are unharmed.
    """
    plan.check_models(target, draft)
    rules = make_rules(plan, target, sampling, seed, stop_ids)
    xla_options.warn_if_missing()
    return first_state(plan, target, draft, *prompt_arrays(plan, tokens, lengths), rules)


def run_prompts(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: Array,
    lengths: Array,
    used: tuple[Arrays, Arrays] | None = None,
) -> tuple[Float[Array, "batch vocab"], Arrays, Arrays]:
    """The logits after each prompt, the target's cache and the draft's state.

    Prompts run one at a time in chunks of a fixed size, so a prompt's bits depend on it alone, and
    the memory on neither its length nor the batch. Given a `used` cache and state, they go into those,
    and a prompt of length 0 leaves its slot alone.
    """
    counts = -(-lengths // plan.chunk)
    ends = jnp.cumsum(counts)

    def run_chunk(
        index: Array, carry: tuple[Array, Arrays, Arrays]
    ) -> tuple[Array, Arrays, Arrays]:
        hidden, cache, state = carry
        sequence = (index >= ends).sum()
        start = (index - ends[sequence] + counts[sequence]) * plan.chunk
        count = jnp.minimum(lengths[sequence] - start, plan.chunk)
        ids = lax.dynamic_slice(tokens, (sequence, start), (1, plan.chunk))
        chunk = Chunk(sequence, start, count, ids[0])
        out, cache = target.prefill(plan.kernels, cache, chunk, plan.taps)
        plan.check("prefill.features", out.features)
        plan.check_group("target", cache)
        if draft is not None:
            rows = Committed(
                sequence[None],
                start[None],
                count[None],
                ids,
                out.features[None],
                None,
                index + 1 == ends[sequence],
            )
            state = draft.commit(plan, target, state, rows)
            plan.check_group("draft", state)
        return hidden.at[sequence].set(out.hidden[count - 1]), cache, state

    hidden = jnp.zeros((plan.batch, plan.target.hidden_size), plan.target.dtype)
    start = (hidden, *(used or (plan.allocate("target"), plan.allocate("draft"))))
    hidden, cache, state = lax.fori_loop(0, ends[-1], run_chunk, start)
    return linear(plan.kernels, hidden, target.head), cache, state


@xla_options.jit
@spread()
def first_state(
    plan: Plan, target: Target, draft: Draft | None, tokens: Array, lengths: Array, rules: Rules
) -> State:
    """`prefill` after its checks, on padded prompts."""
    return begin(plan, tokens, lengths, rules, functools.partial(run_prompts, plan, target, draft))


def begin(
    plan: Plan,
    tokens: Array,
    lengths: Array,
    rules: Rules,
    run: Callable[[Array, Array], tuple[Array, Arrays, Arrays]],
) -> State:
    """The state after the first new token. `run` gives what `run_prompts` does."""
    plan.check("loop.tokens", tokens)
    inside = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    known = (tokens >= 0) & (tokens < plan.target.vocab_size)
    valid = rules.valid & (lengths >= 1) & (known | ~inside).all(-1)
    tokens = jnp.where(inside & valid[:, None], tokens, 0)
    lengths = jnp.where(valid, lengths, 1)

    logits, cache, draft_state = run(tokens, lengths)
    rows, zeros, history = jnp.arange(plan.batch), jnp.zeros_like(lengths), {}
    if rules.sampling is not None:
        history = plan.allocate("sampler")
        in_prompt = history["in_prompt"].at[rows[:, None], tokens].max(inside)
        history |= {"seeds": rules.seeds, "in_prompt": in_prompt}
    guide = make_guide(rules.sampling, history, rules.stop_mask, zeros, lengths, 1)
    first = guide.choose(guide.filter(guide.adjust(logits[:, None], 0)), zeros[:, None])[:, 0]
    logprobs = log_probability(logits, first)
    failed = ~(valid & jnp.isfinite(logprobs))
    at = (rows, lengths)
    history = remember(history, first[:, None], ~failed[:, None])
    state = State(plan, cache, draft_state, rules.sampling, history, **plan.allocate("loop"))
    return state.replace(
        tokens=tokens.at[at].set(first),
        logprobs=state.logprobs.at[at].set(logprobs),
        prompt_lengths=lengths,
        lengths=lengths - failed,
        budgets=state.budgets + plan.max_context,
        stopped=rules.stop_mask[first] & ~failed,
        failed=failed,
        stop_mask=rules.stop_mask,
    )
