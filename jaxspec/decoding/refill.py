"""A loop in which a slot whose sequence has ended starts another prompt, without the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxspec.decoding.inputs import SamplingInputs
from jaxspec.decoding.loop import count_sequences, counted_rounds
from jaxspec.decoding.prefill import begin, run_prompts
from jaxspec.decoding.sharded import result_specs, sharded, state_specs
from jaxspec.decoding.state import State, without_caches
from jaxspec.parallel.mesh import BATCH_SHARDED, REPLICATED
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.specs import Arrays


class Refilled(NamedTuple):
    state: State
    started: Bool[Array, " batch"]
    """The slots that started their next prompt."""
    ended: State
    """Without caches, what each of those slots held before."""


def refilled_specs(plan: Plan, gathered: bool = False) -> Refilled:
    results: Any = (REPLICATED, REPLICATED) if gathered else (BATCH_SHARDED, result_specs(plan))
    return Refilled(state_specs(plan), *results)


@sharded()
def empty_state(plan: Plan, inputs: SamplingInputs) -> State:
    """Zeros, for `run_refilling` to fill."""
    history = {} if inputs.sampling is None else plan.allocate("sampler")
    cache, draft_state = plan.allocate("target"), plan.allocate("draft")
    return State(plan, cache, draft_state, inputs.sampling, history, **plan.allocate("loop"))


@sharded(refilled_specs)
def run_refilling(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    allowed: Int[Array, " batch"],
    tokens: Int[Array, "batch capacity"],
    lengths: Int[Array, " batch"],
    inputs: SamplingInputs,
    budget: Int[Array, ""],
    most: Int[Array, ""] | None,
    running: Int[Array, ""],
) -> Refilled:
    """`run_rounds`, where a slot whose `lengths` is not 0 has a next prompt, with this `budget`.

    While any slot has one, the rounds end when a slot without one is free. With `most=None`, the slots that
    are free start their prompts, and no round is compiled.
    """

    def due(now: Refilled) -> Array:
        return (lengths > 0) & ~now.started & (now.state.remaining == 0)

    def start(now: Refilled) -> Refilled:
        admitted = due(now)
        used = (now.state.target, _cleared(plan, now.state.draft, admitted))

        def prefill_admitted(tokens: Array, lengths: Array) -> tuple[Array, Arrays, Arrays]:
            return run_prompts(plan, target, draft, tokens, lengths * admitted, used)

        begun = begin(plan, tokens, lengths, inputs, prefill_admitted)
        begun = begun.replace(budgets=jnp.full_like(allowed, budget))
        ended = _merged(plan, admitted, without_caches(now.state), now.ended)
        return Refilled(_merged(plan, admitted, begun, now.state), now.started | admitted, ended)

    def start_and_run(carry: tuple[Refilled, Array, Array]) -> tuple[Refilled, Array, Array]:
        now, left = start(carry[0]), carry[1]
        least = jnp.where(
            count_sequences(plan, (lengths > 0) & ~now.started) > 0,
            count_sequences(plan, jnp.ones_like(now.started)),
            running,
        )
        state, left = counted_rounds(plan, target, draft, now.state, left, least)
        now = now._replace(state=state)
        return now, left, count_sequences(plan, due(now)) > 0

    state = state.replace(budgets=allowed)
    first = Refilled(state, jnp.zeros(plan.batch, bool), without_caches(state))
    if most is None:
        return start(first)
    return lax.while_loop(lambda carry: carry[2], start_and_run, (first, most, jnp.bool(True)))[0]


def _merged(plan: Plan, admitted: Array, new: State, old: State) -> State:
    """`new`, but with the results of `old` outside the `admitted` slots."""

    def merged(new: Array, old: Array) -> Array:
        return jnp.where(admitted.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    names = [name for name, buffer in plan.group("loop").items() if buffer.batch_axis == 0]
    rows = {
        name: jax.tree.map(merged, getattr(new, name), getattr(old, name))
        for name in (*names, "sampler")
    }
    return new.replace(**rows)


def _cleared(plan: Plan, draft_state: Arrays, admitted: Array) -> Arrays:
    """A draft's arrays start as zeros for each prompt. The target's cache need not."""
    slots = jnp.argsort(~admitted)

    def clear(index: Array, arrays: Arrays) -> Arrays:
        cleared = dict(arrays)
        for name, x in arrays.items():
            if (axis := plan.buffers[f"draft.{name}"].batch_axis) is not None:
                zeros = jnp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
                cleared[name] = lax.dynamic_update_slice_in_dim(x, zeros, slots[index], axis)
        return cleared

    return lax.fori_loop(0, admitted.sum(), clear, draft_state)
