"""The target writes many texts side by side, and a slot takes a new one as soon as it is free.

Prompts go in a token at a time through the same pass as the answers. In a large batch that costs no
more than a prefill, and no slot waits for another.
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
from jaxspec.sampling.parameters import Sampling, with_fixed_dtypes
from jaxspec.sampling.sampler import TARGET_STREAM, gumbel
from jaxspec.specs import Arrays
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma, round_up

POLL_INTERVAL = 16
"""The steps between two visits to the host."""
CPU_SLOTS, MAX_SLOTS = 32, 1024


class Continuation(NamedTuple):
    """Continue `tokens` until a stop token, the token `until`, or `limit` tokens in all."""

    tokens: np.ndarray
    limit: int
    temperature: float
    seed: int
    filtered: bool = True
    until: int = -1


Script = Generator[Continuation, np.ndarray, Any]
"""Makes requests and is sent each whole text. A later request keeps all but the text's last token."""


class _Slots(NamedTuple):
    """One entry for each slot."""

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
    """As many slots as are useful, with buffers in half the memory that the weights leave."""
    copies = axis_size(target.spec.mesh, DATA)
    one = make_plan(target, batch=copies, max_context=length, backend=backend)
    room = (devices.memory_bytes() - one.weight_bytes) / 2 / one.buffer_bytes
    room = on_leader(one.mesh, lambda: room)
    most = CPU_SLOTS if devices.on_cpu() else min(MAX_SLOTS, MAX_BATCH // copies)
    slots = min(copies * 2 ** math.floor(math.log2(min(max(room, 1), most))), texts)
    return make_plan(
        target, batch=round_up(int(slots), copies), max_context=length, backend=backend
    )


def _step(
    plan: Plan, target: Target, filters: Sampling | None, cache: Arrays, slots: _Slots
) -> tuple[Arrays, _Slots]:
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


def _stretch(
    plan: Plan, filters: Sampling | None, target: Target, cache: Arrays, slots: _Slots
) -> tuple[Arrays, _Slots]:
    plan.check("loop.tokens", slots.tokens)
    step = functools.partial(_step, plan, with_local_shards(target), filters)
    return lax.fori_loop(0, POLL_INTERVAL, lambda _, carry: step(*carry), (cache, slots))


def _start(
    plan: Plan, filters: Sampling | None, target: Target, slots: _Slots
) -> tuple[Program, Arrays]:
    """The program for a stretch, and an empty cache."""
    stretch = functools.partial(_stretch, plan.local, filters)
    if plan.mesh is None:
        cache = plan.allocate("target")
        return Program(stretch, target, cache, slots, donate=(0,)), cache
    own = group_specs(plan, "target")
    cache = jax.jit(shard_map_on(plan.mesh, lambda: plan.local.allocate("target"), (), own))()
    carried = own, BATCH_SHARDED
    stretch = shard_map_on(plan.mesh, stretch, (partition_specs(target), *carried), carried)
    layout = Layout(plan.mesh, (own, REPLICATED), carried)
    return Program(stretch, target, cache, slots, donate=(0,), layout=layout), cache


def _empty_slots(plan: Plan) -> _Slots:
    dtypes: dict[str, Any] = {"temperature": np.float32, "seed": np.uint32}
    dtypes |= dict.fromkeys(("running", "failed", "filtered"), np.bool_)
    arrays = {name: np.zeros(plan.batch, dtypes.get(name, np.int32)) for name in _Slots._fields}
    return _Slots(**arrays | {"tokens": np.zeros(plan.buffers["loop.tokens"].shape, np.int32)})


def _assign(plan: Plan, slots: _Slots, slot: int, request: Continuation) -> None:
    given = len(request.tokens)
    assert slots.lengths[slot] < given < request.limit <= plan.max_context
    slots.tokens[slot, :given], slots.given[slot], slots.running[slot] = request.tokens, given, True
    for name in Continuation._fields[1:]:
        getattr(slots, name)[slot] = getattr(request, name)


def run_scripts(
    plan: Plan, target: Target, sampling: Sampling, scripts: Iterator[Script]
) -> Generator[tuple[list[Any], int], None, None]:
    """Run the scripts. After each stretch, yields the results next in order, and the tokens written.

    Where decoding gives equal bits in any batch, a result depends on its script alone.
    """
    filtering = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
    filters = with_fixed_dtypes(sampling) if filtering else None
    slots, weights = _empty_slots(plan), jax.tree.leaves(replicate(plan.mesh, target))
    stretch, cache = _start(plan, filters, target, slots)
    queue, busy, finished, due = enumerate(scripts), dict[int, tuple[int, Script]](), {}, 0
    written = 0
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
        while due in finished:
            results.append(finished.pop(due))
            due += 1
        yield results, written
        if not busy:
            return
        cache, on_device = stretch(weights, cache, slots)
        known = np.maximum(slots.lengths + 1, slots.given)
        slots = jax.tree.map(np.array, to_host(on_device))
        written += int(np.maximum(slots.lengths + 1 - known, 0).sum())
        if slots.failed.any():
            raise TrainingError(
                "The target's logits turned non-finite as it wrote. Mend its weights."
            )
