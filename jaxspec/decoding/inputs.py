"""Validates the arguments of `prefill`, `step` and `decode`, and gives them the plan's shapes.

A bad concrete value raises `PlanError`. A traced value cannot raise, so it is marked as invalid
instead, and its sequence ends with the finish reason `"error"`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, UInt

from jaxspec.errors import PlanError, check_prompt, check_token_ids, whole_number
from jaxspec.plan import Plan
from jaxspec.protocols import Target
from jaxspec.sampling.logit_bias import bias_table
from jaxspec.sampling.parameters import Sampling, in_range, with_fixed_dtypes

MAX_SEED = 2**32 - 1


class SamplingInputs(NamedTuple):
    """The sampling settings, seeds and stop tokens of a batch, ready for the device."""

    sampling: Sampling | None
    seeds: UInt[Array, " batch"]
    stop_mask: Bool[Array, " vocab"]
    valid: Bool[Array, " batch"]
    """Whether each sequence's inputs are usable. False where a traced value is out of range."""
    bias: Float[Array, " vocab"] | None


def _integers(name: str, values: Any) -> Any:
    """Convert `values` to an integer array: a NumPy one if they are concrete, else a traced one."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    try:
        array = jnp.asarray(values) if traced else np.asarray(values)
    except (TypeError, ValueError):
        raise PlanError(f"{name} is not a rectangular array of integers. Pass one.") from None
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise PlanError(f"{name} has the dtype {array.dtype}. Pass integers.")
    return array


def _for_each_sequence(count: int, name: str, values: Any, most: int | None = None) -> Any:
    """Broadcast an integer argument to `count` sequences. Concrete values must be in [0, most]."""
    array = _integers(name, values)
    if array.shape not in ((), (count,)):
        raise PlanError(
            f"{name} has the shape {list(array.shape)}. Pass one whole number, or one for each of "
            f"the {count} prompts."
        )
    if not isinstance(array, np.ndarray):
        return jnp.broadcast_to(array, count)
    for extreme in (array.min(), array.max()):
        whole_number(name, extreme.item(), 0, most)
    return np.broadcast_to(array, count)


def budgets(plan: Plan, max_new_tokens: Any) -> Any:
    """Turn `max_new_tokens` into one budget for each sequence, capped at `max_context`."""
    given = plan.max_context if max_new_tokens is None else max_new_tokens
    array = _for_each_sequence(plan.batch, "max_new_tokens", given)
    return array.clip(max=plan.max_context).astype(np.int32)


def prompt_arrays(plan: Plan, tokens: Any, lengths: Any) -> tuple[Any, Any]:
    """Check the prompts and their lengths, and pad the prompts to the width of the token buffer.

    The fixed width lets one compiled program serve every prompt length.
    """
    tokens, lengths = _integers("tokens", tokens), _integers("lengths", lengths)
    if tokens.ndim != 2 or len(tokens) != plan.batch or lengths.shape != (plan.batch,):
        raise PlanError(
            f"tokens has the shape {list(tokens.shape)} and lengths {list(lengths.shape)}, but the "
            f"plan needs [{plan.batch}, time] and [{plan.batch}]. Make the plan with their batch."
        )
    if (time := tokens.shape[1]) > plan.max_context:
        raise PlanError(
            f"tokens has {time} columns, but max_context={plan.max_context}. "
            "Make the plan with a larger max_context."
        )
    if isinstance(tokens, np.ndarray) and isinstance(lengths, np.ndarray):
        for index, (row, length) in enumerate(zip(tokens, lengths.tolist(), strict=True)):
            whole_number(f"lengths[{index}]", length, 0, time)
            check_prompt(f"Prompt {index}", row[:length].tolist(), plan.target.vocab_size)
    pad = np.pad if isinstance(tokens, np.ndarray) else jnp.pad
    tokens = pad(tokens.astype(np.int32), ((0, 0), (0, plan.size("capacity") - time)))
    # A traced length beyond the given columns must not pass for a valid one after padding.
    return tokens, (lengths * (lengths <= time)).astype(np.int32)


def _stop_mask(target: Target, stop_ids: Any) -> tuple[Any, Any]:
    """Return the stop tokens as a mask over the vocabulary, and whether all their ids are valid.

    A mask has the same shape for any number of stop tokens, so changing them does not recompile.
    """
    vocab_size = target.spec.vocab_size
    stop_ids = target.stop_ids if stop_ids is None else stop_ids
    listed = isinstance(stop_ids, Iterable) and not hasattr(stop_ids, "shape")
    ids = _integers("stop_ids", list(stop_ids) if listed else stop_ids)
    if not isinstance(ids, np.ndarray):
        return jnp.isin(jnp.arange(vocab_size), ids), ((ids >= 0) & (ids < vocab_size)).all()
    check_token_ids("stop_ids", ids.ravel().tolist(), vocab_size)
    return np.isin(np.arange(vocab_size), ids), True


def _can_go_on(stop_mask: Any, bias: Any, min_new_tokens: Any) -> Any:
    """Return whether the bias, and the minimum length with its stop tokens, leave a token to draw."""
    banned = bias == -np.inf
    possible = ~(banned | (stop_mask & (min_new_tokens > 0))).all()
    if isinstance(possible, jax.core.Tracer) or possible:
        return possible
    if banned.all():
        raise PlanError("logit_bias bans every token, and leaves none to draw. Ban fewer.")
    raise PlanError(
        f"stop_ids holds every token that is not banned, so min_new_tokens={min_new_tokens} leaves "
        "none to draw. Pass fewer stop_ids, or min_new_tokens=0."
    )


def checked_seeds(count: int, seed: Any) -> Any:
    if isinstance(seed, Array) and (
        jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        or (seed.dtype, seed.shape) == (np.uint32, (2,))
    ):
        raise PlanError("seed looks like a PRNG key. Pass a whole number, or a list of them.")
    return _for_each_sequence(count, "seed", seed, MAX_SEED)


def check_sampling(plan: Plan, sampling: Sampling | None) -> None:
    """Raise `PlanError` unless `sampling` is None or a `Sampling` that suits the plan's tree."""
    if sampling is None:
        return
    if not isinstance(sampling, Sampling):
        raise PlanError(f"sampling={sampling!r} is not a Sampling. Pass Sampling(temperature=...).")
    if sampling.rule == "rejection" and plan.topk > 1:
        raise PlanError(
            f"rule='rejection' needs a chain, but the tree has topk={plan.topk}: a tree's "
            "candidates are not samples. Pass a tree with topk=1, or rule='shared'."
        )


def make_sampling_inputs(
    plan: Plan,
    target: Target,
    sampling: Sampling | None = None,
    seed: Any = 0,
    stop_ids: Any = None,
) -> SamplingInputs:
    """Check the sampling arguments, and gather them into `SamplingInputs`."""
    check_sampling(plan, sampling)
    seeds, (stop_mask, valid) = checked_seeds(plan.batch, seed), _stop_mask(target, stop_ids)
    bias = None
    if sampling is not None:
        bias, bias_is_valid = bias_table(sampling.logit_bias, plan.target.vocab_size)
        sampling = with_fixed_dtypes(sampling)
        if not isinstance(sampling.top_k, jax.core.Tracer):
            whole_number("top_k", int(sampling.top_k), 0, plan.target.vocab_size)
        valid = valid & bias_is_valid & _can_go_on(stop_mask, bias, sampling.min_new_tokens)
        valid = valid & in_range(sampling) & (sampling.top_k <= plan.target.vocab_size)
    return SamplingInputs(sampling, seeds.astype(np.uint32), stop_mask, (seeds >= 0) & valid, bias)
