"""Data generation: scripts that have the target write many texts, as clients of the scheduler."""

import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxspec.engine.calls import start_scheduler
from jaxspec.engine.models import Models
from jaxspec.engine.request import call_plan
from jaxspec.engine.sequence import Sequence, Settings
from jaxspec.errors import TrainingError
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import MAX_BATCH, Plan, make_plan
from jaxspec.protocols import Target
from jaxspec.runtime import devices
from jaxspec.sampling.parameters import FILTERS, Sampling
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_up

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
"""A coroutine that builds one result, such as a conversation.

A script yields a `Continuation`, and is sent the whole text, prompt included.
"""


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


def _settings(target: Target, sampling: Sampling, request: Continuation) -> Settings:
    filters = {name: getattr(sampling, name) for name in FILTERS if request.filtered}
    own = Sampling(temperature=request.temperature, **filters)
    stop_ids = frozenset(token for token in (*target.stop_ids, request.until) if token >= 0)
    return Settings(
        request.tokens.tolist(), request.limit - len(request.tokens), own, request.seed, stop_ids
    )


def run_scripts(
    plan: Plan, target: Target, sampling: Sampling, scripts: Iterator[Script]
) -> Generator[tuple[list[Any], int], None, None]:
    """Run the scripts to their ends, with continuous batching.

    Yields once while the programs compile, and then whenever the device has reported. Each item holds
    the new results, in the order of the scripts, and the number of tokens generated so far. Where
    decoding is batch-invariant, a result depends on its script alone.
    """
    paged = call_plan(plan, [Settings([], 0, sampling)])
    scheduler, wait = start_scheduler(paged, Models(target, None), ["shared"])
    queue, busy, finished = enumerate(scripts), dict[Sequence, tuple[int, Script]](), {}
    next_index = generated = 0

    def submit(index: int, script: Script, request: Continuation) -> None:
        scheduler.add(sequence := Sequence(_settings(target, sampling, request), None, 0))
        busy[sequence] = index, script

    def fill() -> None:  # a few scripts wait, so that a slot never does
        while len(busy) <= plan.batch * 9 // 8 and (entry := next(queue, None)):
            submit(*entry, next(entry[1]))

    try:
        fill()
        yield [], 0
        wait()
        while busy:
            for sequence, _, completion in (updates := scheduler.step()):
                if completion is None:
                    continue
                if completion.finish_reason == "error":
                    raise TrainingError("The target's logits turned non-finite. Check its weights.")
                (index, script), generated = busy.pop(sequence), generated + len(completion.tokens)
                text = np.array(sequence.settings.prompt + completion.tokens, np.int32)
                try:
                    submit(index, script, script.send(text))
                except StopIteration as end:
                    finished[index] = end.value
            fill()
            results = []
            while next_index in finished:
                results.append(finished.pop(next_index))
                next_index += 1
            if updates:
                yield results, generated + sum(len(sequence.tokens) for sequence in busy)
    finally:
        scheduler.runner.free()
