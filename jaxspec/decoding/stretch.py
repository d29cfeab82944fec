"""A stretch: the rounds that an engine runs in one call to the device, and their log."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.decoding import messages
from jaxspec.decoding.loop import RoundOutput, any_running, one_round
from jaxspec.decoding.state import State
from jaxspec.decoding.store import IDLE, model_states, named, read_rows, write_rows
from jaxspec.decoding.trace import trace_fields
from jaxspec.decoding.trees import pick
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.sampling import automata
from jaxspec.sampling.parameters import from_words, to_words
from jaxspec.sampling.sampler import likeliest
from jaxspec.specs import Arrays


def run_stretch(
    plan: Plan, target: Target, draft: Draft | None, store: Arrays, words: Array, rule: str | None
) -> Arrays:
    """Run rounds for the slots that a `stretch_order` names, and return the store with their log.

    The loop ends after the order's number of rounds, or when its sequences have all finished. The
    host has given each sequence pages for that many rounds. `rule` is the acceptance rule, or None if
    the sequences are all greedy and want no `top_logprobs`.
    """
    order = messages.unpack(plan, "stretch_order", words)
    state = _gather(plan, store, order, rule)
    log = {name: store[f"log.{name}"] for name in plan.group("log")}
    log["records"] = jnp.zeros_like(log["records"])
    rounds = jnp.minimum(order["rounds"][0], plan.size("stretch"))

    def keep_going(carry: tuple[State, Arrays, Array]) -> Array:
        return any_running(plan, carry[0]) & (carry[2] < rounds)

    def next_round(carry: tuple[State, Arrays, Array]) -> tuple[State, Arrays, Array]:
        before, log, index = carry
        after, output = one_round(plan, target, draft, before)
        entry = _log_entry(plan, before, after, output)
        for name, x in entry.items():
            log = log | {name: lax.dynamic_update_index_in_dim(log[name], x, index, 1)}
        return after, log, index + 1

    state, log, _ = lax.while_loop(keep_going, next_round, (state, log, jnp.int32(0)))
    loop = {name: getattr(state, name) for name in ("tokens", "lengths", "stopped", "failed")}
    history = {
        name: x for name, x in state.sampler.items() if name in ("counts", "automaton_state")
    }
    changed = named(loop=loop, sampler=history, target=state.target, draft=state.draft)
    return write_rows(plan, store, "slots", order["slot"], changed) | named(log=log)


def _gather(plan: Plan, store: Arrays, order: Arrays, rule: str | None) -> State:
    """Build the state of the order's slots. An idle row has no pages, and counts as finished."""
    rows, idle = read_rows(plan, store, "slots", order["slot"]), order["slot"] == IDLE
    cache, draft_state = model_states(plan, store, rows, order["tables"])
    loop = {name: rows.get(f"loop.{name}", zeros) for name, zeros in plan.allocate("loop").items()}
    plan.check_group("loop", loop)
    sampling, history = None, {}
    if rule is not None:
        history = {name: rows[f"sampler.{name}"] for name in plan.group("sampler")}
        settings = jnp.where(idle[:, None], to_words(None)[None], history["settings"])
        sampling = from_words(settings, rule)
        history = automata.with_tables(history, store) if plan.constrained else history
    return State(plan, cache, draft_state, sampling, history, **loop)


def _log_entry(plan: Plan, before: State, after: State, output: RoundOutput) -> Arrays:
    record = {
        "active": before.remaining > 0,
        "count": output.info.committed,
        "accepted": output.info.accepted,
        "failed": after.failed,
        "malformed": after.malformed - before.malformed,
        "tokens": output.tokens,
        "logprobs": output.logprobs,
        "sampling_logprobs": output.sampling_logprobs,
    }
    record |= trace_fields(plan, output) if plan.trace else {}
    return log_entry(plan, record, before.sampler, output.logits, output.path)


def log_entry(plan: Plan, record: Arrays, history: Arrays, logits: Array, path: Array) -> Arrays:
    """Pack a round's record, and add the likeliest tokens along `path` if any sequence wants them."""
    entry = {"records": messages.pack(plan, "record", record)}
    if not history:
        return entry

    def top() -> Array:
        tokens, logprobs = likeliest(pick(logits, path), plan.size("top"))
        return jnp.stack([tokens, logprobs.view(jnp.int32)], axis=2)

    unwanted = jnp.zeros((*path.shape, 2, plan.size("top")), jnp.int32)
    return entry | {"top": lax.cond(history["wants_top"].any(), top, lambda: unwanted)}
