"""The slots of one data-parallel replica: which sequence is prefilled next, and who gets pages.

When the pool runs short, the oldest sequences get pages first and the others wait. If even the oldest
gets none, the youngest is preempted. Its pages are copied to the host and back, because computing its
output's keys and values again would change their bits.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from jaxspec.engine.cache_manager import CacheManager, ChunkJob, Prefill
from jaxspec.engine.orders import StartJob
from jaxspec.engine.packing import packed_rows
from jaxspec.engine.runner import Runner
from jaxspec.engine.sequence import Sequence
from jaxspec.specs import Arrays


class _Swapped(NamedTuple):
    held: dict[int, np.ndarray]
    contents: list[Arrays]


class Replica:
    """Each sequence with a slot here is `queued` for its prefill, `running` or `swapped`, oldest first."""

    def __init__(self, index: int, runner: Runner) -> None:
        assert runner.plan.cache is not None
        self.index, self._runner = index, runner
        self.cache = CacheManager(runner.plan.cache, runner.plan.size("table"), runner.marks_end)
        self.free_slots = list(range(runner.plan.cache.slots))
        self.queued: dict[Sequence, int] = {}
        self.running: dict[Sequence, int] = {}
        self.swapped: dict[Sequence, tuple[int, _Swapped]] = {}
        self._prefill: Prefill | None = None
        """The prompt of the first queued sequence."""
        self._admitted = False

    def add(self, sequence: Sequence) -> None:
        self.queued[sequence] = heapq.heappop(self.free_slots)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence's slot and pages."""
        if sequence is next(iter(self.queued), None):
            self._prefill, self._admitted = None, False
        slot = self.swapped.pop(sequence)[0] if sequence in self.swapped else None
        for sequences in (self.queued, self.running):
            slot = sequences.pop(sequence, slot)
        assert slot is not None
        self.cache.release(slot)
        heapq.heappush(self.free_slots, slot)

    def next_chunk(self) -> ChunkJob | None:
        """Return the next chunk to prefill alone, or None if there is none, or no room for it."""
        job = self._take_chunk(math.inf)
        self.cache.end_pass()
        return job

    def next_chunks(self, rows: int) -> list[tuple[ChunkJob, StartJob | None]]:
        """Take the chunks that fit a packed pass of `rows` rows, each with its start if it ends a prompt."""
        chunks = []
        while rows and (job := self._take_chunk(rows)):
            chunks.append((job, self.next_start()))
            rows -= packed_rows(self._runner.plan, [len(job.tokens)])
        self.cache.end_pass()
        return chunks

    def _take_chunk(self, most: float) -> ChunkJob | None:
        """Place the next chunk in the cache, unless it has more than `most` tokens."""
        if not self.queued or self.swapped:
            return None
        sequence, slot = next(iter(self.queued.items()))
        if self._prefill is None:
            self._prefill = self.cache.describe(sequence.prompt, sequence.settings.has_siblings)
        if not self._admitted:
            self._admitted = self.cache.admit(slot, self._prefill, sequence.final_length)
            if self._admitted and not sequence.was_preempted:  # else it finds its own chunks
                sequence.cached_tokens = self._prefill.done
        count = min(len(sequence.prompt) - self._prefill.done, self._runner.plan.chunk)
        fits = self._admitted and 0 < count <= most
        return self.cache.next_chunk(slot, self._prefill) if fits else None

    def next_start(self) -> StartJob | None:
        """Count the first queued sequence as running if its prompt is in the cache, and return its start."""
        prefill = self._prefill
        if prefill is None or not self._admitted or prefill.done < len(prefill.prompt):
            return None
        sequence = next(iter(self.queued))
        self.running[sequence] = slot = self.queued.pop(sequence)
        self._prefill, self._admitted = None, False
        return StartJob(sequence, slot, prefill.snapshot, prefill.copies)

    def make_room(
        self, sequences: list[Sequence], path: int, rounds: int
    ) -> tuple[list[Sequence], int]:
        """Find pages for up to `rounds` rounds that each add up to `path` tokens to `sequences`.

        Returns the sequences that can run, and the number of rounds for which all of them have room.
        """

        def rounds_that_fit(sequence: Sequence, wanted: int) -> int:
            start = sequence.length + sequence.tokens_in_flight
            length = min(start + wanted * path, sequence.final_length)
            room = self.cache.grow(self.running[sequence], length)
            return wanted if room >= length else max(room - start, 0) // path

        oldest = next(iter(self.running), None)
        if sequences and sequences[0] is oldest and not oldest.tokens_in_flight:
            while not rounds_that_fit(oldest, 1):
                self._preempt()
        able = [x for x in sequences if x in self.running and rounds_that_fit(x, 1)]
        for sequence in able:
            rounds = rounds_that_fit(sequence, rounds)
        return able, rounds

    def _preempt(self) -> None:
        """Take the pages of the youngest sequence that has any. A prefill simply begins again later."""
        if self._admitted:
            sequence, slot = next(iter(self.queued.items()))
            self.cache.release(slot)
            self._admitted, sequence.was_preempted = False, True
            return
        assert len(self.running) > 1  # the plan's pool holds any one sequence
        sequence, slot = self.running.popitem()
        held = self.cache.held(slot)
        contents = [self._runner.read_pages(self.index, pages) for pages in held.values()]
        self.cache.release(slot)
        self.swapped = {sequence: (slot, _Swapped(held, contents))} | self.swapped

    def resume(self) -> None:
        """Copy back the pages of preempted sequences, for as many as there is room."""
        for sequence, (slot, (held, contents)) in list(self.swapped.items()):
            if not self.cache.restore(slot, held):
                return
            for pages, content in zip(self.cache.held(slot).values(), contents, strict=True):
                self._runner.write_pages(self.index, pages, content)
            del self.swapped[sequence]
            self.running[sequence] = slot
