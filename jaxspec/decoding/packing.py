"""Packed prefill: the last, partly filled chunks of several prompts share one pass of the target.

Such a chunk is a prompt's *tail*, and for a short prompt it is the whole. `prefill_tails` runs the
target and its LM head, and leaves the results in the store. `start_tail` then does for one tail what is
left of `prefill_chunk` and `start_sequence`, so a draft sees the same call as for a lone chunk. A row's bits
do not depend on the rows beside it, so each tail also gets the bits of a lone chunk.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.cache_plan import SLAB
from jaxspec.decoding import messages
from jaxspec.decoding.admission import fill_slot, read_chunk_order
from jaxspec.decoding.prefill import commit_chunk
from jaxspec.decoding.store import named, pools, write_rows
from jaxspec.decoding.weight_dtypes import explains_cast_weights
from jaxspec.plan import Plan
from jaxspec.protocols import Chunk, Draft, Target
from jaxspec.specs import Arrays


@explains_cast_weights
def prefill_tails(plan: Plan, target: Target, store: Arrays, words: Array) -> Arrays:
    """Run the target on the tails of a `tails_order`, and write their keys and values to their pages."""
    order = lax.optimization_barrier(messages.unpack(plan, "tails_order", words))
    order = {name: x[0] for name, x in order.items()}
    cache: Arrays = {}
    for spec in plan.target.cache:
        name = f"target.{spec.name}"
        cache |= {spec.name: store[name], spec.table: order["tables"][:, pools(plan)[name]]}
    tails = Chunk(order["sequence"], order["start"], order["count"], order["tokens"])
    out, cache = target.prefill(plan.kernels, cache, tails, plan.taps)
    ends = out.hidden[jnp.arange(0, plan.chunk, SLAB) + jnp.maximum(tails.count - 1, 0)]
    kept = {"features": out.features, "hidden": ends, "logits": target.logits(plan.kernels, ends)}
    results = named(target=cache, tails=kept)
    for name in store.keys() & results.keys():
        plan.check(name, results[name])
    return {name: results.get(name, array) for name, array in store.items()}


@explains_cast_weights
def start_tail(
    plan: Plan, target: Target, draft: Draft | None, store: Arrays, words: Array, *start: Array
) -> Arrays:
    """Pass the tail of a `chunk_order` to the draft and its snapshot, and start its sequence.

    The tail began at row `packed_at` of the pass. `start` holds the last arguments of `start_sequence`.
    """
    order, chunk, (_, state) = read_chunk_order(plan, store, words)
    rows = order["packed_at"][0] + chunk.positions - chunk.start  # padding repeats the last row
    empty, slab = jnp.zeros((plan.chunk, 0), plan.target.dtype), rows[-1:] // SLAB
    features = store["tails.features"][rows] if plan.taps else empty
    state = commit_chunk(plan, target, draft, state, chunk, features, jnp.bool_(True))
    after = named(draft=state) | {"hidden": store["tails.hidden"][slab]}
    store = write_rows(plan, store, "snapshots", order["keep"], after)
    return fill_slot(plan, lambda _: store["tails.logits"][slab], store, *start)
