"""Data generation: the target decodes many texts with continuous batching.

There is no separate prefill. A prompt is fed one token per step, through the same forward pass that
decodes the other slots. In a large batch that costs no more than a prefill, and no slot waits for
another.
"""

import functools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxspec.decoding.sharded import group_specs
from jaxspec.decoding.trees import pick
from jaxspec.errors import TrainingError
from jaxspec.parallel.collectives import with_local_shards
from jaxspec.parallel.mesh import (
    BATCH_SHARDED,
    DATA,
    REPLICATED,
    axis_size,
    replicate,
    shard_map_on,
    to_host,
)
from jaxspec.parallel.multihost import on_leader
from jaxspec.parallel.weights import partition_specs
from jaxspec.plan import MAX_BATCH, Plan, make_plan
from jaxspec.protocols import Nodes, Target
from jaxspec.runtime import devices
from jaxspec.runtime.program import Layout, Program
from jaxspec.sampling.filters import apply_filters
from jaxspec.sampling.parameters import FILTERS, Sampling, with_fixed_dtypes
from jaxspec.sampling.sampler import TARGET_STREAM, gumbel
from jaxspec.specs import Arrays
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma, round_up

POLL_INTERVAL = 16
"""The number of decoding steps that run on the device before the host refills free slots."""
CPU_SLOTS, MAX_SLOTS = 32, 1024


class Continuation(NamedTuple):
    """A request to continue `tokens` until a stop token, the token `until`, or `limit` in all.

    `filtered` says whether the run's top-k, top-p and min-p filters apply.
    """

    tokens: np.ndarray
    limit: int
    temperature: float
    seed: int
    filtered: bool = True
    until: int = -1


Script = Generator[Continuation, np.ndarray, Any]
"""A coroutine that builds one result, such as a conversation, in one slot.

A script yields a `Continuation` and is sent the whole text, prompt included. The slot keeps its KV
cache, so a later request must extend that text, and may replace only its last token.
"""


class _Slots(NamedTuple):
    """The decoding state. Every field has one entry for each slot.

    `lengths` counts the tokens in the KV cache, and `given` counts the request's own tokens, which
    are fed in and not sampled. The fields from `limit` on are those of the slot's `Continuation`.
    """

    tokens: Any
    lengths: Any
    given: Any
    running: Any
    failed: Any
    limit: Any
    temperature: Any
    seed: Any
    filtered: Any
    until: Any


def plan_slots(target: Target, length: int, texts: float, backend: str | Kernels) -> Plan:
    """Make the plan for generating `texts` texts, which may be infinite, of up to `length` tokens.

    Each data-parallel replica gets a power of two of slots, whose buffers fit in half the memory
    that the weights leave free. Fewer are used if there are too few texts to fill them.
    """
    replicas = axis_size(target.spec.mesh, DATA)
    smallest = make_plan(target, batch=replicas, max_context=length, backend=backend)
    room = (devices.memory_bytes() - smallest.weight_bytes) / 2 / smallest.buffer_bytes
    room = on_leader(smallest.mesh, lambda: room)
    most = CPU_SLOTS if devices.on_cpu() else min(MAX_SLOTS, MAX_BATCH // replicas)
    slots = min(replicas * 2 ** math.floor(math.log2(min(max(room, 1), most))), texts)
    batch = round_up(int(slots), replicas)
    return make_plan(target, batch=batch, max_context=length, backend=backend)


def _step(
    plan: Plan, target: Target, filters: Sampling | None, cache: Arrays, slots: _Slots
) -> tuple[Arrays, _Slots]:
    """Run one token in every slot. A slot that is still in its prompt discards its sample."""
    here, root = slots.lengths[:, None], jnp.zeros((plan.batch, 1), jnp.int32)
    nodes = Nodes(pick(slots.tokens, here), slots.lengths, root, root[..., None])
    verified, records = target.verify(plan.kernels, cache, nodes)
    plan.check_group("records", records)
    logits = target.logits(plan.kernels, verified.hidden[:, 0])
    finite = jnp.isfinite(logits).all(-1)
    if filters is not None:
        logits = jnp.where(slots.filtered[:, None], apply_filters(logits, filters), logits)
    noise = gumbel(slots.seed, slots.lengths + 1, (1, logits.shape[-1]), TARGET_STREAM)[:, 0]
    chosen = (logits + no_fma(noise * slots.temperature[:, None])).argmax(-1).astype(jnp.int32)

    count = (slots.running & finite).astype(jnp.int32)
    lengths = slots.lengths + count
    writes = (count > 0) & (lengths >= slots.given)
    stops = jnp.isin(chosen, jnp.array(target.stop_ids, jnp.int32)) | (chosen == slots.until)
    next_place = jnp.arange(slots.tokens.shape[1])[None] == here + 1
    cache = target.commit(plan.kernels, cache, records, slots.lengths, root, count)
    plan.check_group("target", cache)
    return cache, slots._replace(
        tokens=jnp.where(next_place & writes[:, None], chosen[:, None], slots.tokens),
        lengths=lengths,
        running=(count > 0) & ~(writes & (stops | (lengths + 1 >= slots.limit))),
        failed=slots.running & ~finite | slots.failed,
    )


def _run_steps(
    plan: Plan, filters: Sampling | None, target: Target, cache: Arrays, slots: _Slots
) -> tuple[Arrays, _Slots]:
    plan.check("loop.tokens", slots.tokens)
    step = functools.partial(_step, plan, with_local_shards(target), filters)
    return lax.fori_loop(0, POLL_INTERVAL, lambda _, carry: step(*carry), (cache, slots))


def _compile(
    plan: Plan, filters: Sampling | None, target: Target, slots: _Slots
) -> tuple[Program, Arrays]:
    """Start compiling `_run_steps`, and return that program with an empty KV cache."""
    run_steps = functools.partial(_run_steps, plan.local, filters)
    if plan.mesh is None:
        cache = plan.allocate("target")
        return Program(run_steps, target, cache, slots, donate=(0,)), cache
    cache_specs = group_specs(plan, "target")
    allocate = shard_map_on(plan.mesh, lambda: plan.local.allocate("target"), (), cache_specs)
    cache = jax.jit(allocate)()
    carried = cache_specs, BATCH_SHARDED
    run_steps = shard_map_on(plan.mesh, run_steps, (partition_specs(target), *carried), carried)
    layout = Layout(plan.mesh, (cache_specs, REPLICATED), carried)
    return Program(run_steps, target, cache, slots, donate=(0,), layout=layout), cache


def _empty_slots(plan: Plan) -> _Slots:
    dtypes: dict[str, Any] = {"temperature": np.float32, "seed": np.uint32}
    dtypes |= dict.fromkeys(("running", "failed", "filtered"), np.bool_)
    arrays = {name: np.zeros(plan.batch, dtypes.get(name, np.int32)) for name in _Slots._fields}
    return _Slots(**arrays | {"tokens": np.zeros(plan.buffers["loop.tokens"].shape, np.int32)})


def _assign(plan: Plan, slots: _Slots, slot: int, request: Continuation) -> None:
    """Start `request` in `slot`, by changing the host's copy of `slots` in place."""
    given = len(request.tokens)
    assert slots.lengths[slot] < given < request.limit <= plan.max_context
    slots.tokens[slot, :given], slots.given[slot], slots.running[slot] = request.tokens, given, True
    for name in Continuation._fields[1:]:
        getattr(slots, name)[slot] = getattr(request, name)


def run_scripts(
    plan: Plan, target: Target, sampling: Sampling, scripts: Iterator[Script]
) -> Generator[tuple[list[Any], int], None, None]:
    """Run the scripts to their ends, each in a free slot.

    Yields once before the first step, and then after every `POLL_INTERVAL` steps. Each item holds
    the new results, in the order of the scripts, and the number of tokens generated so far. Where
    decoding is batch-invariant, a result depends on its script alone.
    """
    filtering = any(getattr(sampling, name) != getattr(Sampling, name) for name in FILTERS)
    filters = with_fixed_dtypes(sampling) if filtering else None
    slots, weights = _empty_slots(plan), jax.tree.leaves(replicate(plan.mesh, target))
    run_steps, cache = _compile(plan, filters, target, slots)
    queue, busy, finished, next_index = enumerate(scripts), dict[int, tuple[int, Script]](), {}, 0
    generated = 0
    while True:
        for slot in np.flatnonzero(~slots.running).tolist():
            if slot in busy:
                index, script = busy[slot]
                try:
                    text = slots.tokens[slot, : slots.lengths[slot] + 1].copy()
                    _assign(plan, slots, slot, script.send(text))
                    continue
                except StopIteration as end:
                    finished[index] = end.value
                    del busy[slot]
            slots.lengths[slot] = 0
            if entry := next(queue, None):
                busy[slot] = entry
                _assign(plan, slots, slot, next(entry[1]))
        results = []
        while next_index in finished:
            results.append(finished.pop(next_index))
            next_index += 1
        yield results, generated
        if not busy:
            return
        cache, on_device = run_steps(weights, cache, slots)
        known = np.maximum(slots.lengths + 1, slots.given)
        slots = jax.tree.map(np.array, to_host(on_device))
        generated += int(np.maximum(slots.lengths + 1 - known, 0).sum())
        if slots.failed.any():
            raise TrainingError("The target's logits turned non-finite. Check its weights.")
