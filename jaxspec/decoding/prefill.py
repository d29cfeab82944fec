"""From prompts to the first state."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxspec.decoding.sampling import choose, log_probability
from jaxspec.decoding.state import State
from jaxspec.errors import PlanError, is_integer
from jaxspec.layers.weights import linear
from jaxspec.plan import Plan
from jaxspec.protocols import Arrays, Chunk, Committed, Draft, Target


def prefill(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    stop_ids: Iterable[int] | Array | None = None,
) -> State:
    """Run the prompts through the target and the draft, and pick each one's first new token.

    Args:
        plan: Static under `jax.jit`.
        target: The plan's target.
        draft: The plan's draft, or None.
        tokens: `[batch, time]` ids, padded on the right with anything.
        lengths: `[batch]`, each from 1 to `time`.
        stop_ids: The tokens that end a sequence. None means the checkpoint's, and `()` none.

    An empty prompt or an id outside the vocabulary raises `PlanError`. Traced values cannot raise,
    so under `jax.jit` such a sequence ends at once with `"error"` and the others are unharmed.
    """
    plan.check_models(target, draft)
    tokens, lengths = _integers("tokens", tokens), _integers("lengths", lengths)
    if tokens.ndim != 2 or len(tokens) != plan.batch or lengths.shape != (plan.batch,):
        raise PlanError(
            f"tokens has the shape {list(tokens.shape)} and lengths {list(lengths.shape)}, but the "
            f"plan needs [{plan.batch}, time] and [{plan.batch}]. Make the plan with their batch."
        )
    if tokens.shape[1] > plan.max_context:
        raise PlanError(
            f"tokens has {tokens.shape[1]} columns, but max_context={plan.max_context}. "
            "Make the plan with a larger max_context."
        )
    if isinstance(tokens, np.ndarray) and isinstance(lengths, np.ndarray):
        _check_prompts(plan, tokens, lengths)
    mask = stop_mask(target, stop_ids)
    # A traced length beyond the given columns must not pass for a valid one after padding.
    lengths = (lengths * (lengths <= tokens.shape[1])).astype(np.int32)
    return first_state(plan, target, draft, pad_prompts(plan, tokens), lengths, mask)


def _integers(name: str, values: Any) -> Any:
    """A NumPy array where the values are known, else a traced one."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    array = jnp.asarray(values) if traced else np.asarray(values)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise PlanError(f"{name} has the dtype {array.dtype}. Pass integers.")
    return array


def _check_prompts(plan: Plan, tokens: np.ndarray, lengths: np.ndarray) -> None:
    for index, (row, length) in enumerate(zip(tokens, lengths.tolist(), strict=True)):
        if length > len(row) or length < 0:
            raise PlanError(
                f"lengths[{index}]={length} is out of bounds. Pass lengths from 1 to {len(row)}, "
                "the number of columns of tokens."
            )
        check_prompt(index, row[:length].tolist(), plan.target.vocab_size)


def check_prompt(index: int, ids: list[int], vocab_size: int) -> None:
    if not ids:
        raise PlanError(f"Prompt {index} is empty. Give it at least one token.")
    _check_ids(f"Prompt {index}", ids, vocab_size)


def _check_ids(owner: str, ids: list[Any], vocab_size: int) -> None:
    for token in ids:
        if not is_integer(token) or not 0 <= token < vocab_size:
            raise PlanError(
                f"{owner} holds the id {token!r}, which is outside the target's vocabulary. "
                f"Pass whole numbers from 0 to {vocab_size - 1}."
            )


def stop_mask(target: Target, stop_ids: Any) -> Any:
    """The stop tokens as a mask, whose shape does not depend on how many there are."""
    vocab_size = target.spec.vocab_size
    stop_ids = target.stop_ids if stop_ids is None else stop_ids
    ids = _integers(
        "stop_ids", list(stop_ids) if isinstance(stop_ids, set | frozenset) else stop_ids
    )
    if not isinstance(ids, np.ndarray):
        return jnp.isin(jnp.arange(vocab_size), ids)
    _check_ids("stop_ids", ids.ravel().tolist(), vocab_size)
    return np.isin(np.arange(vocab_size), ids)


def pad_prompts(plan: Plan, tokens: Any) -> Any:
    """Widen the prompts to the token buffer, so that one program serves every prompt length."""
    pad = np.pad if isinstance(tokens, np.ndarray) else jnp.pad
    return pad(tokens.astype(np.int32), ((0, 0), (0, plan.size("capacity") - tokens.shape[1])))


def run_prompts(
    plan: Plan, target: Target, draft: Draft | None, tokens: Array, lengths: Array
) -> tuple[Float[Array, "batch vocab"], Arrays, Arrays]:
    """The logits after each prompt, the target's cache and the draft's state.

    Prompts run one at a time in chunks of a fixed size, so a prompt's bits depend on it alone, and
    the memory on neither its length nor the batch.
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
                sequence[None], start[None], count[None], ids, out.features[None], None
            )
            state = draft.commit(plan, target, state, rows)
            plan.check_group("draft", state)
        return hidden.at[sequence].set(out.hidden[count - 1]), cache, state

    hidden = jnp.zeros((plan.batch, plan.target.hidden_size), plan.target.dtype)
    start = (hidden, plan.allocate("target"), plan.allocate("draft"))
    hidden, cache, state = lax.fori_loop(0, ends[-1], run_chunk, start)
    return linear(plan.kernels, hidden, target.head), cache, state


@functools.partial(jax.jit, static_argnums=0)
def first_state(
    plan: Plan, target: Target, draft: Draft | None, tokens: Array, lengths: Array, stops: Array
) -> State:
    """`prefill` after its checks, on padded prompts."""
    plan.check("loop.tokens", tokens)
    inside = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    known = (tokens >= 0) & (tokens < plan.target.vocab_size)
    valid = (lengths >= 1) & (known | ~inside).all(-1)
    tokens = jnp.where(inside & valid[:, None], tokens, 0)
    lengths = jnp.where(valid, lengths, 1)

    logits, cache, draft_state = run_prompts(plan, target, draft, tokens, lengths)
    first = choose(logits)
    logprobs = log_probability(logits, first)
    failed = ~(valid & jnp.isfinite(logprobs))
    at = (jnp.arange(plan.batch), lengths)
    state = State(plan, cache, draft_state, **plan.allocate("loop"))
    return state.replace(
        tokens=tokens.at[at].set(first),
        logprobs=state.logprobs.at[at].set(logprobs),
        prompt_lengths=lengths,
        lengths=lengths - failed,
        budgets=state.budgets + plan.max_context,
        stopped=stops[first] & ~failed,
        failed=failed,
        stop_mask=stops,
    )
