"""How a prompt enters an engine's paged KV cache, and how pages are swapped out and in.

A prefill needs no slot. Each chunk fills one page of each pool, and takes the rest of its state from
one snapshot to the next. `start_sequence` then copies the last snapshot into a slot. A prompt whose
prefix is cached simply begins from that prefix's snapshot.

These functions take a plan whose batch has one row for each data-parallel replica.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.cache_plan import NULL_PAGE
from jaxspec.decoding import messages
from jaxspec.decoding.prefill import first_history, first_tokens, run_chunk
from jaxspec.decoding.store import model_states, named, pools, read_rows, write_rows
from jaxspec.decoding.stretch import log_entry
from jaxspec.decoding.trees import pick
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Draft, Target
from jaxspec.sampling import automata
from jaxspec.sampling.parameters import from_words
from jaxspec.sampling.sampler import log_probability, update_history
from jaxspec.specs import Arrays

_POOL_AXIS = 2


def read_chunk_order(
    plan: Plan, store: Arrays, words: Array
) -> tuple[Arrays, Chunk, tuple[Arrays, Arrays]]:
    """Return a `chunk_order`'s fields, its chunk, and the states of the two models before that chunk."""
    # The barrier keeps the layers from reading the message itself, whose address changes.
    order = lax.optimization_barrier(messages.unpack(plan, "chunk_order", words))
    rows = read_rows(plan, store, "snapshots", order["source"])
    chunk = Chunk(jnp.int32(0), order["start"][0], order["count"][0], order["tokens"][0])
    return order, chunk, model_states(plan, store, rows, order["tables"])


def prefill_chunk(
    plan: Plan, target: Target, draft: Draft | None, store: Arrays, words: Array
) -> Arrays:
    """Run the chunk of a `chunk_order`, from the snapshot `source` to the snapshot `keep`.

    A prompt's first chunk has an idle source, and so starts from zeros. The order's `count` is returned
    too, for the host to wait on.
    """
    order, chunk, states = read_chunk_order(plan, store, words)
    hidden, cache, state = run_chunk(
        plan, target, draft, states, chunk, order["ends_prompt"][0] > 0
    )
    after = named(target=cache, draft=state) | {"hidden": hidden[None]}
    done = {"chunk_order.count": order["count"]}
    return write_rows(plan, store, "snapshots", order["keep"], after) | done


def start_sequence(
    plan: Plan, target: Target, store: Arrays, words: Array, stop_mask: Array, bias: Array
) -> Arrays:
    """Fill the slot of a `start_order` from a snapshot, and pick the sequence's first new token.

    A sequence that shares a prompt's last, partly filled page gets its own copy of that page.
    """
    store, copies = dict(store), messages.unpack(plan, "start_order", words)["copies"][0]
    for name, pool in pools(plan).items():
        source, copy = copies[pool]
        # Without the barrier, XLA would fuse the read into the write, and copy the whole pool.
        page = lax.optimization_barrier(_page(store[name], source))
        store[name] = lax.dynamic_update_slice_in_dim(store[name], page, copy, _POOL_AXIS)
    head = functools.partial(target.logits, plan.kernels)
    return fill_slot(plan, head, store, words, stop_mask, bias)


def fill_slot(
    plan: Plan, head: Callable[[Array], Array], store: Arrays, words: Array, stop_mask: Array,
    bias: Array,
) -> Arrays:  # fmt: skip
    """Do what `start_sequence` does, but copy no page. `head` turns the hidden state into logits."""
    order = messages.unpack(plan, "start_order", words)
    rows = read_rows(plan, store, "snapshots", order["snapshot"])
    tokens, lengths = order["tokens"], order["length"]
    logits = head(rows.pop("hidden"))
    sampling, history = None, {}
    if plan.group("sampler"):
        history = first_history(plan, tokens, lengths, order["seed"], bias)
        history |= {name: order[name] > 0 for name in ("sampled", "wants_top")}
        history["settings"], sampling = order["settings"], from_words(order["settings"], "shared")
    if plan.size("automata"):
        history = automata.with_tables(
            history | {name: order[name] for name in automata.FIELDS}, store
        )
    first, sampled = first_tokens(sampling, history, stop_mask, logits, lengths)
    first = jnp.where(order["forced"] > 0, pick(tokens, lengths), first)
    logprobs = log_probability(logits, first)
    failed, zeros = ~jnp.isfinite(logprobs), jnp.zeros_like(lengths)

    # A failed sequence keeps its length too, so that no later commit can reach a shared page.
    loop = {
        "tokens": jnp.where(
            jnp.arange(tokens.shape[1])[None] == lengths[:, None], first[:, None], tokens
        ),
        "prompt_lengths": lengths,
        "lengths": lengths,
        "budgets": order["budget"],
        "stopped": pick(stop_mask, first),
        "failed": failed,
        "stop_mask": stop_mask,
    }
    rows |= named(loop=loop, sampler=update_history(history, first[:, None], ~failed[:, None]))
    store = write_rows(plan, store, "slots", order["slot"], rows)

    record = {"active": zeros + 1, "count": ~failed, "failed": failed}
    record |= dict.fromkeys(("accepted", "malformed"), zeros)
    path = {"tokens": first, "logprobs": logprobs, "sampling_logprobs": sampled}
    record |= {name: x[:, None] for name, x in path.items()}
    entry = log_entry(first_token_plan(plan), record, history, logits[:, None], zeros[:, None])
    return store | named(log={name: x[:, None] for name, x in entry.items()})


def first_token_plan(plan: Plan) -> Plan:
    """Return the plan of the log that `start_sequence` writes, which is that of one plain round."""
    return dataclasses.replace(plan, draft=None, depth=0, topk=1, nodes=1)


def write_automaton(plan: Plan, store: Arrays, contents: Arrays) -> Arrays:
    """Copy one constraint's tables into the store."""
    index = contents["automaton.index"]
    return {
        f"automata.{name}": store[f"automata.{name}"].at[index].set(contents[f"automaton.{name}"])
        for name in plan.group("automata")
    }


def _page(pool: Array, page: Array) -> Array:
    return lax.dynamic_slice_in_dim(pool, page, 1, _POOL_AXIS)


def read_pages(plan: Plan, store: Arrays, words: Array) -> Arrays:
    """Return the store with a copy of the page of each pool that a `swap_order` names."""
    pages = messages.unpack(plan, "swap_order", words)["pages"][0]
    return store | named(
        swap={name: _page(store[name], pages[i]) for name, i in pools(plan).items()}
    )


def write_pages(plan: Plan, store: Arrays, words: Array, contents: Arrays) -> Arrays:
    """Write what `read_pages` copied to the pages that a `swap_order` names."""
    pages, store = messages.unpack(plan, "swap_order", words)["pages"][0], dict(store)
    for name, index in pools(plan).items():
        page = jnp.where(pages[index] == NULL_PAGE, 0, contents[f"swap.{name}"])
        store[name] = lax.dynamic_update_slice_in_dim(store[name], page, pages[index], _POOL_AXIS)
    return store
