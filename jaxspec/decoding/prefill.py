"""Chunked prefill: runs the prompts through the models, and builds the loop's first state."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxspec.decoding.inputs import SamplingInputs, make_sampling_inputs, prompt_arrays
from jaxspec.decoding.sharded import sharded
from jaxspec.decoding.state import State
from jaxspec.decoding.weight_dtypes import explains_cast_weights
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Committed, Draft, Target
from jaxspec.runtime import xla_options
from jaxspec.sampling import automata, sampler
from jaxspec.sampling.parameters import Sampling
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
def run_chunk(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    states: tuple[Arrays, Arrays],
    chunk: Chunk,
    ends_prompt: Array,
) -> _Carry:
    """Run one chunk through both models. `states` holds the KV cache and the draft's state."""
    out, cache = target.prefill(plan.kernels, states[0], chunk, plan.taps)
    plan.check_group("target", cache)
    draft_state = commit_chunk(plan, target, draft, states[1], chunk, out.features, ends_prompt)
    return out.hidden[chunk.count - 1], cache, draft_state


def commit_chunk(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: Arrays,
    chunk: Chunk,
    features: Array,
    ends_prompt: Array,
) -> Arrays:
    """Pass a chunk and the target's features for it to the draft, and return the draft's new state."""
    plan.check("prefill.features", features)
    if draft is not None:
        entry = (x[None] for x in (chunk.sequence, chunk.start, chunk.count, chunk.tokens))
        sequences, start, count, tokens = entry
        rows = Committed(sequences, start, count, tokens, features[None], None, ends_prompt)
        state = draft.commit(plan, target, state, rows)
        plan.check_group("draft", state)
    return state


def run_prompts(
    plan: Plan, target: Target, draft: Draft | None, tokens: Array, lengths: Array
) -> tuple[Float[Array, "batch vocab"], Arrays, Arrays]:
    """Prefill the prompts, and return their last logits, the KV cache and the draft's state.

    Prompts run one at a time, in chunks of a fixed size. This makes prefill batch-invariant, and
    keeps its working memory independent of the prompt length and the batch size.
    """
    chunks = -(-lengths // plan.chunk)
    ends = jnp.cumsum(chunks)

    def next_chunk(index: Array, carry: _Carry) -> _Carry:
        sequence = (index >= ends).sum()
        start = (index - ends[sequence] + chunks[sequence]) * plan.chunk
        count = jnp.minimum(lengths[sequence] - start, plan.chunk)
        ids = lax.dynamic_slice(tokens, (sequence, start), (1, plan.chunk))[0]
        chunk, is_last = Chunk(sequence, start, count, ids), start + count == lengths[sequence]
        last, cache, draft_state = run_chunk(plan, target, draft, carry[1:], chunk, is_last)
        return carry[0].at[sequence].set(last), cache, draft_state

    hidden = jnp.zeros((plan.batch, plan.target.hidden_size), plan.target.dtype)
    initial = (hidden, plan.allocate("target"), plan.allocate("draft"))
    hidden, cache, draft_state = lax.fori_loop(0, ends[-1], next_chunk, initial)
    return target.logits(plan.kernels, hidden), cache, draft_state


def first_history(plan: Plan, tokens: Array, lengths: Array, seeds: Array, bias: Array) -> Arrays:
    """Build the sampler's arrays for sequences that have no output yet."""
    history = plan.allocate("sampler")
    inside = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    # Padding repeats the first token, so that every index is in bounds.
    at = jnp.arange(plan.batch)[:, None], jnp.where(inside, tokens, tokens[:, :1])
    seen = history["counts"].at[at].set(1) > 0
    return history | {"seeds": seeds, "in_prompt": seen, "bias": jnp.broadcast_to(bias, seen.shape)}


def first_tokens(
    sampling: Sampling | None, history: Arrays, stop_mask: Array, logits: Array, lengths: Array
) -> tuple[Array, Array]:
    """Pick each sequence's first new token, and give its log-probability as sampled."""
    zeros, states = jnp.zeros_like(lengths), automata.anchor_states(history)

    def greedy() -> tuple[Array, Array]:
        allowed = automata.masked(history, logits[:, None], states)[:, 0]
        return allowed.argmax(-1).astype(jnp.int32), zeros.astype(jnp.float32)

    def sample() -> tuple[Array, Array]:
        assert sampling is not None
        guide = sampler.make_guide(sampling, history, stop_mask, zeros, lengths, 1)
        adjusted = guide.adjust(logits[:, None], 0)
        filtered = guide.filter(automata.masked(history, adjusted, states))
        chosen = guide.choose(filtered, zeros[:, None])
        return chosen[:, 0], sampler.sampling_log_probability(filtered, chosen, sampling)[:, 0]

    return greedy() if sampling is None else sampler.unless_greedy(history, sample, greedy)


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
    """Run `prefill` on arguments that are already checked and padded.

    An invalid prompt is replaced by the single token 0, so that it is safe to run, and its sequence
    is marked as failed.
    """
    plan.check("loop.tokens", tokens)
    inside = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    in_vocabulary = (tokens >= 0) & (tokens < plan.target.vocab_size)
    valid = inputs.valid & (lengths >= 1) & (in_vocabulary | ~inside).all(-1)
    tokens = jnp.where(inside & valid[:, None], tokens, 0)
    lengths = jnp.where(valid, lengths, 1)

    logits, cache, draft_state = run_prompts(plan, target, draft, tokens, lengths)
    history = {}
    if inputs.bias is not None:
        history = first_history(plan, tokens, lengths, inputs.seeds, inputs.bias)
    first, _ = first_tokens(inputs.sampling, history, inputs.stop_mask, logits, lengths)
    logprobs = sampler.log_probability(logits, first)
    failed = ~(valid & jnp.isfinite(logprobs))
    first_position = (jnp.arange(plan.batch), lengths)
    history = sampler.update_history(history, first[:, None], ~failed[:, None])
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
