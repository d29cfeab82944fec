"""The scheduler: continuous batching with chunked prefill, for every client of the decoding loop.

Read `step` first. The scheduler sends the device some chunks of prefill and a stretch of rounds, and
only then reads the results of what it sent before. So the device does not wait for the host. No result
depends on how the work is cut up.
"""

import statistics
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from jaxspec.cache_plan import MAX_STRETCH
from jaxspec.decoding import messages
from jaxspec.engine.packing import passes
from jaxspec.engine.replica import Replica
from jaxspec.engine.runner import Log, Runner, Variant
from jaxspec.engine.sequence import Sequence, Update
from jaxspec.engine.speculation import Speculation
from jaxspec.parallel.multihost import on_leader

LONG_SECONDS = 0.25
"""The time of a call that nobody waits for. A program cannot be stopped, so this bounds Ctrl-C's delay."""
STRETCH_SECONDS = 0.01
"""The time of a stretch while the host has something to react to."""
HOST_SECONDS_PER_ROW = 50e-6
"""What a fast host spends on each row of a stretch. A stretch must last that much longer to hide it."""
HOST_MARGIN, HOST_BOUND_SECONDS = 2, 0.05
"""On a slow or busy host, a stretch lasts this many times the host's measured work, up to this time.

A scheduler that is not interactive allows `LONG_SECONDS`. If the host needed longer than the bound, the
measured time of a round would include the host's, and stretches would shrink to a single round.
"""
PREFILL_SECONDS = 0.045
"""The time for which prefill may pause the running streams."""
MAX_CHUNKS = 64


class _Flight(NamedTuple):
    """Work that has been sent to the device: `steps` rounds of a variant, or else chunks of prefill."""

    variant: Variant | None
    steps: int
    logs: list[Log]
    last: Any
    """The array that is ready once all the work is done."""
    sent: float


def _steps(seconds: float, each: float | None, most: int) -> int:
    return max(1, min(round(seconds / each), most)) if each else 1


class Scheduler:
    """Runs sequences through a runner's slots, in the order of their arrival. It is not thread-safe.

    With `interactive`, requests may arrive or be read at any time, so stretches are short. They alternate
    with prefill while somebody watches a running sequence. Otherwise prefill goes first, for as long as
    that fills the batch.
    """

    def __init__(self, runner: Runner, variants: list[Variant], interactive: bool) -> None:
        self.runner, self.speculation = runner, Speculation(runner, variants)
        self.replicas = [Replica(index, runner) for index in range(runner.replicas)]
        self.decoding_since: float | None = None
        """When the first round was sent."""
        self._interactive = interactive
        self._balances = len({variant.plan.batch for variant in variants}) > 1
        """Whether to spread sequences evenly over the replicas, which lets them run a smaller batch."""
        self._waiting: dict[Sequence, None] = {}
        self._placed: dict[Sequence, Replica] = {}
        self._flights, self._device_free_at = deque[_Flight](), 0.0
        self._host_seconds, self._host_busy_since = deque([0.0], maxlen=5), 0.0
        """The host's time between its latest waits for the device, other threads' turns included."""
        self._may_never_fill = False
        """Whether a sequence has freed its slot without a round since the last stretch."""
        self._due = 0
        """How many flights to collect before more is sent: all but those that were sent last."""
        self._updates: list[Update] = []

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._placed or self._updates)

    def add(self, sequence: Sequence) -> None:
        if sequence.completion is None:
            self._waiting[sequence] = None

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence with what it has so far, unless it has finished. It need not have been added."""
        if sequence.completion is None:
            self._report(sequence.finish("cancelled"))

    def set_weights(self, leaves: list[Any]) -> None:
        """Replace the target's weights while the scheduler is idle, and forget what the old ones cached."""
        assert self.is_idle
        self.runner.target = self.runner.target._replace(leaves=leaves)
        for replica in self.replicas:
            replica.cache.forget()

    def _report(self, update: Update) -> None:
        self._updates.append(update)
        if update.completion is not None:
            self._waiting.pop(update.sequence, None)
            if replica := self._placed.pop(update.sequence, None):
                replica.remove(update.sequence)
                self._may_never_fill |= not update.completion.num_rounds
                if automaton := update.sequence.settings.automaton:
                    self.runner.automata.release(automaton)

    def step(self) -> list[Update]:
        """Make some progress, and return what is new. Each call waits for at most one earlier flight."""
        if not self._due:
            earlier = len(self._flights)
            self._assign_slots()
            prefill_remains = self._send_prefill()
            # A closed call waits for its first prefill, so that its timings tell the two phases apart.
            is_first = self.decoding_since is None and bool(self._flights)
            waits = prefill_remains or (is_first and not self._interactive)
            is_watched = any(x.is_watched for replica in self.replicas for x in replica.running)
            if not waits or is_watched or (self._interactive and self._may_never_fill):
                self._send_stretches(prefill_remains)
                self._may_never_fill = False
            self._due = earlier
        if self._due:
            self._due -= 1
            self._collect()
        updates, self._updates = self._updates, []
        return updates

    def _assign_slots(self) -> None:
        """Give free slots to waiting sequences. In a closed call's first batch, prompt `i` gets slot `i`."""
        for replica in self.replicas:
            replica.resume()
        empty = []
        while self._waiting and (open_ := [r for r in self.replicas if r.free_slots]):
            sequence = next(iter(self._waiting))
            automaton = sequence.settings.automaton
            if automaton and not self.runner.automata.take(automaton, self.runner.write_automaton):
                break
            del self._waiting[sequence]
            replica = max(open_, key=lambda r: len(r.free_slots)) if self._balances else open_[0]
            replica.add(sequence)
            self._placed[sequence] = replica
            empty += [sequence] * (not sequence.settings.budget)
        for sequence in empty:
            self._report(sequence.finish("length"))

    def _send_prefill(self) -> bool:
        """Send chunks of prefill, and start the sequences that they complete. Returns whether more remain."""
        seconds = PREFILL_SECONDS if self._interactive else LONG_SECONDS
        limit = _steps(seconds, self.runner.programs.chunk.seconds, MAX_CHUNKS)
        chunks, logs, last, sent = 0, list[Log](), None, time.perf_counter()
        while not (is_full := chunks >= limit or sum(len(x.rows) for x in logs) >= MAX_CHUNKS):
            before = chunks
            for rows, packed in self._packed_passes(limit - chunks):
                started, last = self.runner.prefill_packed(rows, packed)
                chunks, logs = chunks + rows // self.runner.plan.chunk, logs + started
            if chunks == before and any(jobs := [r.next_chunk() for r in self.replicas]):
                chunks, last = chunks + 1, self.runner.prefill(jobs)
            if any(starts := [replica.next_start() for replica in self.replicas]):
                logs.append(self.runner.start(starts))
                last = logs[-1].records
            elif chunks == before:
                break
        if last is not None:
            self._send(_Flight(None, chunks, logs, last, sent))
        return is_full and any(replica.queued for replica in self.replicas)

    def _packed_passes(self, chunks_left: int) -> list[tuple[int, list[Any]]]:
        """Take as many chunks as one packed pass holds, and divide them into the passes that pay."""
        plan, replica = self.runner.plan, self.replicas[0]  # a cache that packs has no other
        rows = max(self.runner.programs.packed, default=0)
        if self._interactive and replica.running and chunks_left * plan.chunk < rows:
            rows = plan.chunk  # a long pass would pause the running streams for too long
        taken = replica.next_chunks(rows)
        return [(size, taken[part]) for size, part in passes(plan, [job for job, _ in taken])]

    def _send_stretches(self, prefill_remains: bool) -> None:
        """Send one stretch for each acceptance rule that a running sequence has.

        Between the chunks of a prefill it is a single round, since rounds are cheaper in a fuller batch.
        """
        running = [x for replica in self.replicas for x in replica.running if x.rounds_left > 0]
        for rule in dict.fromkeys(sequence.settings.rule for sequence in running):
            self._send_stretch(rule, 1 if prefill_remains else MAX_STRETCH)

    def _send_stretch(self, rule: str, most: int) -> None:
        groups = [
            [x for x in replica.running if x.settings.rule == rule and x.rounds_left > 0]
            for replica in self.replicas
        ]
        if not (everyone := [sequence for group in groups for sequence in group]):
            return
        greedy = all(sequence.settings.is_plain_greedy for sequence in everyone)
        extras = frozenset[str]().union(*(sequence.settings.extras for sequence in everyone))
        variant = self.speculation.choose(rule, max(map(len, groups)) * len(groups), greedy, extras)
        plan, seconds = variant.plan, LONG_SECONDS
        if self._interactive or self._waiting or any(x.settings.stop_strings for x in everyone):
            bound = HOST_BOUND_SECONDS if self._interactive else LONG_SECONDS
            host = min(HOST_MARGIN * statistics.median_low(self._host_seconds), bound)
            seconds = max(host, STRETCH_SECONDS + HOST_SECONDS_PER_ROW * len(everyone))
        most = min(most, max(sequence.rounds_left for sequence in everyone))
        rounds, width = (
            _steps(seconds, variant.program.fast_seconds, most),
            plan.batch // len(groups),
        )
        rows = {}
        for replica, group in zip(self.replicas, groups, strict=True):
            able, rounds = replica.make_room(group[:width], plan.size("path"), rounds)
            for rank, sequence in enumerate(able):
                slot = replica.running[sequence]
                row = slot if plan.batch == self.runner.plan.batch else rank
                rows[replica.index * width + row] = sequence, slot, replica.cache.tables[slot]
        if rows:
            sent = time.perf_counter()
            self.decoding_since = self.decoding_since or sent
            log = self.runner.stretch(variant, rows, rounds)
            _count_in_flight(log, rounds)
            self._send(_Flight(variant, rounds, [log], log.records, sent))

    def _send(self, flight: _Flight) -> None:
        self._flights.append(flight)
        if not self.runner.overlaps:
            self._collect()

    def _collect(self) -> None:
        """Wait for the oldest flight, note its time, and pass its output to its sequences."""
        variant, steps, logs, last, sent = self._flights.popleft()
        if variant is not None and self.runner.overlaps:
            self._host_seconds.append(time.perf_counter() - self._host_busy_since)
        waited = not last.is_ready()
        last.block_until_ready()
        self._host_busy_since = now = time.perf_counter()
        seconds = on_leader(self.runner.plan.mesh, lambda: now - max(sent, self._device_free_at))
        if waited:  # otherwise the next flight may have been running for a while
            self._device_free_at = now
        if variant is None and steps:
            self.runner.programs.chunk.record(seconds / steps)
        for log in logs:
            records = messages.unpack(log.plan, "record", np.asarray(log.records))
            if variant is not None:
                _count_in_flight(log, -steps)
                active = records["active"]
                if active[:, steps - 1].any():  # a stretch that ended early is mostly overhead
                    counts = int(active.sum()), int(records["count"].sum())
                    self.speculation.record(variant, seconds, steps, *counts)
            self._deliver(log, records)

    def _deliver(self, log: Log, records: dict[str, np.ndarray]) -> None:
        top = None if log.top is None else np.asarray(log.top)
        for row, sequence in log.rows.items():
            if sequence.completion is None:
                own = {name: x[row] for name, x in records.items()}
                self._report(sequence.extend(own, None if top is None else top[row]))
                if (replica := self._placed.get(sequence)) and sequence in replica.running:
                    replica.cache.trim(replica.running[sequence], sequence.length)

    def drain(self) -> None:
        """Wait for the flights that remain once every sequence has ended."""
        self._due = 0
        while self._flights:
            self._collect()


def _count_in_flight(log: Log, rounds: int) -> None:
    tokens = rounds * log.plan.size("path")
    for sequence in log.rows.values():
        sequence.rounds_in_flight += rounds
        sequence.tokens_in_flight += tokens
