"""Packed prefill: several chunks, of one prompt or of many, share one pass of the target.

`prefill_packed` runs the target and its LM head, and leaves the results in the store. `finish_chunks` then
does for each chunk what is left of `prefill_chunk` and `start_sequence`, so a draft sees the same calls as
for lone chunks. Each layer writes the keys of all the rows before any row attends to them. A row's bits do
not depend on the rows beside it, so each chunk gets the bits of a lone one.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.decoding import messages
from jaxspec.decoding.admission import fill_slot, first_token_plan, read_chunk_order
from jaxspec.decoding.prefill import commit_chunk
from jaxspec.decoding.store import named, pools, write_rows
from jaxspec.decoding.weight_dtypes import explains_cast_weights
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Draft, Target
from jaxspec.specs import Arrays


@explains_cast_weights
def prefill_packed(plan: Plan, target: Target, store: Arrays, words: Array, rows: int) -> Arrays:
    """Run the target on the first `rows` rows of a `packed_order`, and fill its chunks' pages."""
    order = lax.optimization_barrier(messages.unpack(plan, "packed_order", words))
    tokens, slabs = order.pop("tokens")[0, :rows], rows // plan.size("slab")
    order = {name: x[0, :slabs] for name, x in order.items()}
    cache: Arrays = {}
    for spec in plan.target.cache:
        name = f"target.{spec.name}"
        cache |= {spec.name: store[name], spec.table: order["tables"][:, pools(plan)[name]]}
    chunks = Chunk(order["sequence"], order["start"], order["count"], tokens)
    out, cache = target.prefill(plan.kernels, cache, chunks, plan.taps)
    logits = target.logits(plan.kernels, out.hidden[order["ends"]])
    results = named(target=cache)
    for name, new in named(packed=out._asdict() | {"logits": logits}).items():
        if name in store:
            results[name] = lax.dynamic_update_slice_in_dim(store[name], new, 0, axis=0)
    for name in store.keys() & results.keys():
        plan.check(name, results[name])
    return {name: results.get(name, array) for name, array in store.items()}


@explains_cast_weights
def finish_chunks(
    plan: Plan, target: Target, draft: Draft | None, store: Arrays, words: Array, *tables: Array
) -> Arrays:
    """Finish some of the latest pass's chunks in turn, and return the store with a log row for each.

    Each row of `words` is a `chunk_order` followed by a `start_order`, which is idle unless the chunk ends
    its prompt. The rows after the last chunk are zeros. `tables` are the last arguments of `start_sequence`.
    """
    chunks, starts = jnp.split(words, [messages.width(plan, "chunk_order")], axis=1)
    count = (messages.unpack(plan, "chunk_order", chunks)["count"] > 0).sum()
    one_row = named(log=first_token_plan(plan).allocate("log"))
    log = {name: x[:, :1].repeat(len(words), axis=0) for name, x in one_row.items()}

    def finish(index: Array, arrays: Arrays) -> Arrays:
        orders = chunks[index][None], starts[index][None], *tables
        after = _finish_chunk(plan, target, draft, {name: arrays[name] for name in store}, *orders)
        return after | {name: arrays[name].at[index].set(after[name][0]) for name in log}

    return lax.fori_loop(0, count, finish, store | log)


def _finish_chunk(
    plan: Plan, target: Target, draft: Draft | None, store: Arrays, words: Array, *start: Array
) -> Arrays:
    """Pass a chunk, which began at row `packed_at`, to the draft and its snapshot, and start its sequence."""
    order, chunk, (_, state) = read_chunk_order(plan, store, words)
    rows = order["packed_at"][0] + chunk.positions - chunk.start  # padding repeats the last row
    empty = jnp.zeros((plan.chunk, 0), plan.target.dtype)
    features = store["packed.features"][rows] if plan.taps else empty
    state = commit_chunk(plan, target, draft, state, chunk, features, order["ends_prompt"][0] > 0)
    after = named(draft=state) | {"hidden": store["packed.hidden"][rows[-1:]]}
    store = write_rows(plan, store, "snapshots", order["keep"], after)
    return fill_slot(plan, lambda _: store["packed.logits"][order["logits_at"]], store, *start)
