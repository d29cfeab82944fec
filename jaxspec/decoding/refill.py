"""Continuous batching on the device: starting new prompts in the free slots of a running batch.

`admit_prompts` prefills prompts into slots that the host knows to be free. With `run_refilling`, the
host queues at most one prompt behind each slot, and the device starts it as soon as it can.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxspec.decoding.inputs import SamplingInputs
from jaxspec.decoding.loop import count_sequences, counted_rounds
from jaxspec.decoding.prefill import initial_state, run_prompts
from jaxspec.decoding.sharded import result_specs, sharded, state_specs
from jaxspec.decoding.state import State, without_caches
from jaxspec.parallel.mesh import BATCH_SHARDED, REPLICATED
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.specs import Arrays


class Queue(NamedTuple):
    """At most one prompt for each slot."""

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    span: Int[Array, "batch 2"]
    """The range of each prompt's chunks to prefill, which is empty where a slot has no prompt.

    A long prompt takes several calls, with no round between them. Its sequence begins in the call
    that prefills its last chunk.
    """
    budgets: Int[Array, " batch"]


class Refilled(NamedTuple):
    """The result of `run_refilling`."""

    state: State
    started: Bool[Array, " batch"]
    """Whether each slot has started its queued prompt."""
    ended: State
    """The finished sequences that those prompts replaced, as a state without caches."""


def refilled_specs(plan: Plan, gathered: bool = False) -> Refilled:
    """Return the partition specs of a `Refilled`. `gathered` replicates `started` and `ended`."""
    results: Any = (REPLICATED, REPLICATED) if gathered else (BATCH_SHARDED, result_specs(plan))
    return Refilled(state_specs(plan), *results)


@sharded()
def empty_state(plan: Plan, inputs: SamplingInputs) -> State:
    """Allocate a state of zeros, in which every slot is free."""
    history = {} if inputs.sampling is None else plan.allocate("sampler")
    cache, draft_state = plan.allocate("target"), plan.allocate("draft")
    return State(plan, cache, draft_state, inputs.sampling, history, **plan.allocate("loop"))


def _admit(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    queue: Queue,
    inputs: SamplingInputs,
    admitted: Array,
) -> State:
    """Prefill the queue's chunks in the `admitted` slots, and start the prompts that they end."""
    span, (first, stop) = queue.span * admitted[:, None], jnp.unstack(queue.span, axis=1)
    used = (state.target, _clear_slots(plan, state.draft, admitted & (first == 0)))
    run = functools.partial(run_prompts, plan, target, draft, used=used, span=span)
    prefilled = initial_state(plan, queue.tokens, queue.lengths, inputs, run)
    complete = admitted & (stop * plan.chunk >= queue.lengths)
    return _merge(plan, complete, prefilled.replace(budgets=queue.budgets), state)


@sharded()
def admit_prompts(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    queue: Queue,
    inputs: SamplingInputs,
) -> State:
    """Prefill the queue's prompts, whose slots must be free. `inputs` describes those prompts."""
    return _admit(plan, target, draft, state, queue, inputs, queue.span[:, 0] < queue.span[:, 1])


@sharded(refilled_specs)
def run_refilling(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    state: State,
    queue: Queue,
    inputs: SamplingInputs,
    allowed: Int[Array, " batch"],
    max_rounds: Int[Array, ""],
    min_running: Int[Array, ""],
) -> Refilled:
    """Run rounds as `run_rounds` does, and start each slot's queued prompt when the slot is free.

    While any prompt is still queued, the loop returns to the host when a slot finishes and has no
    queued prompt to start. Once all have started, it runs until fewer than `min_running` sequences
    are unfinished. It never runs more than `max_rounds` rounds.
    """
    queued = queue.span[:, 0] < queue.span[:, 1]

    def admissible(now: Refilled) -> Array:
        return queued & ~now.started & (now.state.remaining == 0)

    def admit(now: Refilled) -> Refilled:
        admitted = admissible(now)
        ended = _merge(plan, admitted, without_caches(now.state), now.ended)
        state = _admit(plan, target, draft, now.state, queue, inputs, admitted)
        return Refilled(state, now.started | admitted, ended)

    def admit_and_run(carry: tuple[Refilled, Array, Array]) -> tuple[Refilled, Array, Array]:
        """Admit prompts and run rounds. The carry ends in the number that can be admitted next."""
        now, rounds_left = admit(carry[0]), carry[1]
        any_queued = count_sequences(plan, queued & ~now.started) > 0
        all_slots = count_sequences(plan, jnp.ones_like(now.started))
        needed = jnp.where(any_queued, all_slots, min_running)
        state, rounds_left = counted_rounds(plan, target, draft, now.state, rounds_left, needed)
        now = now._replace(state=state)
        return now, rounds_left, count_sequences(plan, admissible(now))

    state = state.replace(budgets=allowed)
    initial = Refilled(state, jnp.zeros(plan.batch, bool), without_caches(state))
    carry = (initial, max_rounds, jnp.int32(1))
    # The condition must compute something, and not just read a flag: see `loop_options`.
    return lax.while_loop(lambda carry: carry[2] > 0, admit_and_run, carry)[0]


def _merge(plan: Plan, admitted: Array, new: State, old: State) -> State:
    """Take the per-sequence arrays from `new` in the `admitted` slots, and from `old` elsewhere.

    The KV cache, the draft's state and everything that the slots share come from `new`.
    """

    def select(new: Array, old: Array) -> Array:
        return jnp.where(admitted.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    names = [name for name, buffer in plan.group("loop").items() if buffer.batch_axis == 0]
    names.append("sampler")
    rows = {name: jax.tree.map(select, getattr(new, name), getattr(old, name)) for name in names}
    return new.replace(**rows)


def _clear_slots(plan: Plan, draft_state: Arrays, admitted: Array) -> Arrays:
    """Zero the draft's state in the `admitted` slots.

    The draft protocol promises zeros at the start of each prompt. The target's KV cache does not
    need clearing.
    """
    slots = jnp.argsort(~admitted)

    def clear(index: Array, arrays: Arrays) -> Arrays:
        cleared = dict(arrays)
        for name, x in arrays.items():
            if (axis := plan.buffers[f"draft.{name}"].batch_axis) is not None:
                zeros = jnp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
                cleared[name] = lax.dynamic_update_slice_in_dim(x, zeros, slots[index], axis)
        return cleared

    return lax.fori_loop(0, admitted.sum(), clear, draft_state)
