"""Continuous batching on the device: a finished slot starts its next prompt without the host.

The host queues at most one prompt behind each slot, and `run_refilling` prefills that prompt as
soon as the slot is free.
"""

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
    """Allocate a state of zeros, in which every slot is free for `run_refilling` to fill."""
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
    max_rounds: Int[Array, ""] | None,
    min_running: Int[Array, ""],
) -> Refilled:
    """Run rounds as `run_rounds` does, and start each slot's queued prompt when the slot is free.

    `tokens`, `lengths` and `inputs` describe the queued prompts, and a length of 0 means that a
    slot has none. `allowed` holds the budgets of the current sequences, and `budget` is that of
    every queued prompt.

    While any prompt is still queued, the loop returns to the host when a slot finishes and has no
    queued prompt to start. Once all have started, it runs until fewer than `min_running` sequences
    are unfinished. It never runs more than `max_rounds` rounds.

    With `max_rounds=None`, the free slots start their prompts, and no round is compiled or run.
    """

    def admissible(now: Refilled) -> Array:
        return (lengths > 0) & ~now.started & (now.state.remaining == 0)

    def admit(now: Refilled) -> Refilled:
        admitted = admissible(now)
        used = (now.state.target, _clear_slots(plan, now.state.draft, admitted))

        def prefill_admitted(tokens: Array, lengths: Array) -> tuple[Array, Arrays, Arrays]:
            return run_prompts(plan, target, draft, tokens, lengths * admitted, used)

        prefilled = initial_state(plan, tokens, lengths, inputs, prefill_admitted)
        prefilled = prefilled.replace(budgets=jnp.full_like(allowed, budget))
        ended = _merge(plan, admitted, without_caches(now.state), now.ended)
        return Refilled(_merge(plan, admitted, prefilled, now.state), now.started | admitted, ended)

    def admit_and_run(carry: tuple[Refilled, Array, Array]) -> tuple[Refilled, Array, Array]:
        """Admit prompts and run rounds. The carry's flag says whether more can be admitted."""
        now, rounds_left = admit(carry[0]), carry[1]
        any_queued = count_sequences(plan, (lengths > 0) & ~now.started) > 0
        all_slots = count_sequences(plan, jnp.ones_like(now.started))
        needed = jnp.where(any_queued, all_slots, min_running)
        state, rounds_left = counted_rounds(plan, target, draft, now.state, rounds_left, needed)
        now = now._replace(state=state)
        return now, rounds_left, count_sequences(plan, admissible(now)) > 0

    state = state.replace(budgets=allowed)
    initial = Refilled(state, jnp.zeros(plan.batch, bool), without_caches(state))
    if max_rounds is None:
        return admit(initial)
    carry = (initial, max_rounds, jnp.bool(True))
    return lax.while_loop(lambda carry: carry[2], admit_and_run, carry)[0]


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
