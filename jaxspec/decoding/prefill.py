"""From prompts to the first state."""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxspec.decoding.inputs import SamplingInputs, make_sampling_inputs, prompt_arrays
from jaxspec.decoding.sharded import sharded
from jaxspec.decoding.state import State
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Committed, Draft, Target
from jaxspec.runtime import xla_options
from jaxspec.sampling.parameters import Sampling
from jaxspec.sampling.sampler import log_probability, make_guide, remember
from jaxspec.specs import Arrays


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
    inputs = make_sampling_inputs(plan, target, sampling, seed, stop_ids)
    xla_options.warn_if_missing()
    return first_state(plan, target, draft, *prompt_arrays(plan, tokens, lengths), inputs)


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
            entry, is_last = (sequence[None], start[None], count[None]), index + 1 == ends[sequence]
            rows = Committed(*entry, ids, out.features[None], None, is_last)
            state = draft.commit(plan, target, state, rows)
            plan.check_group("draft", state)
        return hidden.at[sequence].set(out.hidden[count - 1]), cache, state

    hidden = jnp.zeros((plan.batch, plan.target.hidden_size), plan.target.dtype)
    start = (hidden, *(used or (plan.allocate("target"), plan.allocate("draft"))))
    hidden, cache, state = lax.fori_loop(0, ends[-1], run_chunk, start)
    return target.logits(plan.kernels, hidden), cache, state


@xla_options.jit
@sharded()
def first_state(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: Array,
    lengths: Array,
    inputs: SamplingInputs,
) -> State:
    """`prefill` after its checks, on padded prompts."""
    return begin(plan, tokens, lengths, inputs, functools.partial(run_prompts, plan, target, draft))


def begin(
    plan: Plan,
    tokens: Array,
    lengths: Array,
    inputs: SamplingInputs,
    run: Callable[[Array, Array], tuple[Array, Arrays, Arrays]],
) -> State:
    """The state after the first new token. `run` gives what `run_prompts` does."""
    plan.check("loop.tokens", tokens)
    inside = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    known = (tokens >= 0) & (tokens < plan.target.vocab_size)
    valid = inputs.valid & (lengths >= 1) & (known | ~inside).all(-1)
    tokens = jnp.where(inside & valid[:, None], tokens, 0)
    lengths = jnp.where(valid, lengths, 1)

    logits, cache, draft_state = run(tokens, lengths)
    rows, zeros, history = jnp.arange(plan.batch), jnp.zeros_like(lengths), {}
    if inputs.sampling is not None:
        history = plan.allocate("sampler")
        in_prompt = history["in_prompt"].at[rows[:, None], tokens].max(inside)
        history |= {"seeds": inputs.seeds, "in_prompt": in_prompt}
    guide = make_guide(inputs.sampling, history, inputs.stop_mask, zeros, lengths, 1)
    first = guide.choose(guide.filter(guide.adjust(logits[:, None], 0)), zeros[:, None])[:, 0]
    logprobs = log_probability(logits, first)
    failed = ~(valid & jnp.isfinite(logprobs))
    at = (rows, lengths)
    history = remember(history, first[:, None], ~failed[:, None])
    state = State(plan, cache, draft_state, inputs.sampling, history, **plan.allocate("loop"))
    return state.replace(
        tokens=tokens.at[at].set(first),
        logprobs=state.logprobs.at[at].set(logprobs),
        prompt_lengths=lengths,
        lengths=lengths - failed,
        budgets=state.budgets + plan.max_context,
        stopped=inputs.stop_mask[first] & ~failed,
        failed=failed,
        stop_mask=inputs.stop_mask,
    )
