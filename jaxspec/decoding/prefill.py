"""Chunked prefill: runs the prompts through the models, and builds the loop's first state."""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.decoding.inputs import SamplingInputs, make_sampling_inputs, prompt_arrays
from jaxspec.decoding.sharded import sharded
from jaxspec.decoding.state import State
from jaxspec.decoding.weight_dtypes import explains_cast_weights
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Committed, Draft, Target
from jaxspec.runtime import xla_options
from jaxspec.sampling.parameters import Sampling
from jaxspec.sampling.sampler import log_probability, make_guide, update_history
from jaxspec.sampling.seeds import batch_seeds
from jaxspec.specs import Arrays

_Carry = tuple[Array, Arrays, Arrays]
"""Each prompt's last hidden state, the target's KV cache and the draft's state."""


def prefill(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    sampling: Sampling | None = None,
    seed: ArrayLike | None = None,
    stop_ids: Iterable[int] | Array | None = None,
) -> State:
    """Run the prompts through the target and the draft, and pick each one's first new token.

    Args:
        plan: The plan from `make_plan`. It is static under `jax.jit`.
        target: The plan's target.
        draft: The plan's draft, or None.
        tokens: The prompts as `[batch, time]` token ids, padded on the right with any value.
        lengths: The `[batch]` lengths of the prompts, each from 1 to `time`.
        sampling: The sampling settings, which are traced. By default, decoding is greedy.
        seed: One seed for all prompts, or one for each, from 0 to 2**32 - 1. By default, each
            sequence gets its own, which is the one that `generate` gives it.
        stop_ids: The tokens that end a sequence. None means the checkpoint's, and `()` means none.

    An empty prompt or an id outside the vocabulary raises `PlanError`. Traced values cannot raise,
    so under `jax.jit` such a sequence ends at once with `"error"`, and the others are unaffected.
    """
    plan.check_models(target, draft)
    prompts = prompt_arrays(plan, tokens, lengths)
    if seed is None:
        seed = 0 if sampling is None else batch_seeds(*prompts)
    inputs = make_sampling_inputs(plan, target, sampling, seed, stop_ids)
    xla_options.warn_if_missing()
    return first_state(plan, target, draft, *prompts, inputs)


@explains_cast_weights
def run_prompts(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: Array,
    lengths: Array,
    used: tuple[Arrays, Arrays] | None = None,
    span: Int[Array, "batch 2"] | None = None,
) -> tuple[Float[Array, "batch vocab"], Arrays, Arrays]:
    """Prefill the prompts, and return their last logits, the KV cache and the draft's state.

    Prompts run one at a time, in chunks of a fixed size. This makes prefill batch-invariant, and
    keeps its working memory independent of the prompt length and the batch size.

    `used` is an existing KV cache and draft state to write into, in place of new ones. `span` limits each
    prompt to a range of its chunks, and an empty range leaves its slot untouched. The logits are
    those after the last chunk that ran.
    """
    first, stop = (0, -(-lengths // plan.chunk)) if span is None else jnp.unstack(span, axis=1)
    ends = jnp.cumsum(stop - first)

    def run_chunk(index: Array, carry: _Carry) -> _Carry:
        hidden, cache, draft_state = carry
        sequence = (index >= ends).sum()
        start = (index - ends[sequence] + stop[sequence]) * plan.chunk
        count = jnp.minimum(lengths[sequence] - start, plan.chunk)
        ids = lax.dynamic_slice(tokens, (sequence, start), (1, plan.chunk))
        chunk = Chunk(sequence, start, count, ids[0])
        out, cache = target.prefill(plan.kernels, cache, chunk, plan.taps)
        plan.check("prefill.features", out.features)
        plan.check_group("target", cache)
        if draft is not None:
            entry = sequence[None], start[None], count[None]
            is_last = start + count == lengths[sequence]
            rows = Committed(*entry, ids, out.features[None], None, is_last)
            draft_state = draft.commit(plan, target, draft_state, rows)
            plan.check_group("draft", draft_state)
        return hidden.at[sequence].set(out.hidden[count - 1]), cache, draft_state

    hidden = jnp.zeros((plan.batch, plan.target.hidden_size), plan.target.dtype)
    initial = (hidden, *(used or (plan.allocate("target"), plan.allocate("draft"))))
    hidden, cache, draft_state = lax.fori_loop(0, ends[-1], run_chunk, initial)
    return target.logits(plan.kernels, hidden), cache, draft_state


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
    """Run `prefill` on arguments that are already checked and padded."""
    return initial_state(
        plan, tokens, lengths, inputs, functools.partial(run_prompts, plan, target, draft)
    )


def initial_state(
    plan: Plan,
    tokens: Array,
    lengths: Array,
    inputs: SamplingInputs,
    run: Callable[[Array, Array], tuple[Array, Arrays, Arrays]],
) -> State:
    """Prefill with `run`, sample each sequence's first new token, and build the state.

    `run(tokens, lengths)` returns what `run_prompts` does. An invalid prompt is replaced by the
    single token 0, so that it is safe to run, and its sequence is marked as failed.
    """
    plan.check("loop.tokens", tokens)
    inside = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    in_vocabulary = (tokens >= 0) & (tokens < plan.target.vocab_size)
    valid = inputs.valid & (lengths >= 1) & (in_vocabulary | ~inside).all(-1)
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
    first_position = (rows, lengths)
    history = update_history(history, first[:, None], ~failed[:, None])
    state = State(plan, cache, draft_state, inputs.sampling, history, **plan.allocate("loop"))
    return state.replace(
        tokens=tokens.at[first_position].set(first),
        logprobs=state.logprobs.at[first_position].set(logprobs),
        prompt_lengths=lengths,
        lengths=lengths - failed,
        budgets=state.budgets + plan.max_context,
        stopped=inputs.stop_mask[first] & ~failed,
        failed=failed,
        stop_mask=inputs.stop_mask,
    )
