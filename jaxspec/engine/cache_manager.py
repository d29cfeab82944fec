"""The host's record of one replica's paged KV cache: its page tables and its prefix cache.

Only pages that a prefill wrote are ever shared, since a decoded position has other bits than a
prefilled one. A sequence's rounds write from the end of its prompt on, and so never reach them.

The device runs its calls in order. So a page counts as written once the call that fills it has been
sent, and can be given out again while calls that use it are still in flight.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxspec.cache_plan import NULL_PAGE, WORKING_SNAPSHOT, CachePlan
from jaxspec.decoding.store import IDLE
from jaxspec.engine.pages import PagePool, prefix_keys


@dataclasses.dataclass
class Prefill:
    """A prompt on its way into the cache."""

    prompt: np.ndarray
    keys: list[bytes]
    """The keys of the chunks that may be reused, and that this prefill publishes."""
    whole: int
    """How many of those chunks can be shared in place. A further one is the prompt's last, and is copied."""
    done: int = 0
    """The number of tokens in the cache so far."""
    snapshot: int = IDLE
    """The snapshot of the state after those tokens."""
    keep: frozenset[int] = frozenset()
    """The numbers of chunks after which a snapshot is kept."""
    copies: list[tuple[int, int]] | None = None
    """For each pool, the cached last page of the prompt and the page to copy it to."""


class ChunkJob(NamedTuple):
    """The fields of a `chunk_order`."""

    start: int
    tokens: np.ndarray
    ends_prompt: bool
    source: int
    keep: int
    tables: np.ndarray


class CacheManager:
    """Gives pages to slots. In pool `i`, slot `s` holds the pages `tables[s, i, first[s, i] : end[s]]`.

    Args:
        plan: The cache's shape.
        width: The entries in a page table.
        marks_end: Whether the state after a chunk may depend on its being a prompt's last.
    """

    def __init__(self, plan: CachePlan, width: int, marks_end: bool) -> None:
        self._plan, self._marks_end = plan, marks_end
        self.snapshots = snapshots = PagePool(plan.snapshots)
        # A snapshot is of no use without its page of full attention, and so is evicted with it.
        self.pools = [
            PagePool(plan.pool_pages(window), *([] if window else [snapshots.unpublish]))
            for window in plan.windows
        ]
        self.tables = np.full((plan.slots, len(self.pools), width), NULL_PAGE, np.int32)
        self._first = np.zeros((plan.slots, len(self.pools)), int)
        self._end, self._final = np.zeros(plan.slots, int), np.zeros(plan.slots, int)
        self._trims: list[tuple[int, int, bool]] = []

    def forget(self) -> None:
        """Empty the prefix cache."""
        for pool in (*self.pools, self.snapshots):
            pool.forget()

    def describe(self, prompt: np.ndarray, has_siblings: bool) -> Prefill:
        """Hash a prompt. If other sequences have the very same one, its last chunk is reused too."""
        keys = prefix_keys(prompt, self._plan.page_size)
        whole = (len(prompt) - self._marks_end) // self._plan.page_size
        last = [key + b"end" for key in keys[whole:]] * has_siblings
        return Prefill(prompt, keys[:whole] + last, whole)

    def _firsts(self, length: int) -> list[int]:
        return [self._plan.first_page(window, length) for window in self._plan.windows]

    def _longest_prefixes(self, prefill: Prefill) -> tuple[int, int]:
        """Count the chunks of the longest cached prefix: with its snapshot, and with or without."""
        gaps = [np.cumsum([0] + [key not in pool for key in prefill.keys]) for pool in self.pools]
        with_pages = 0
        for count in range(len(prefill.keys), 0, -1):
            firsts = self._firsts(min(count * self._plan.page_size, len(prefill.prompt)))
            if all(gap[first] == gap[count] for gap, first in zip(gaps, firsts, strict=True)):
                with_pages = with_pages or count
                if prefill.keys[count - 1] in self.snapshots:
                    return count, with_pages
        return 0, with_pages

    def _has_room(self, slot: int, needed: list[int]) -> bool:
        """Whether each pool has these pages for a slot, and one more for each other that may still grow.

        A slot that is alone always has room, because the plan's pools hold any one sequence.
        """
        others = (self._end > 0) & (np.arange(len(self._end)) != slot)
        reserve = int((others & (self._end < self._final)).sum())
        pairs = zip(self.pools, needed, strict=True)
        return not others.any() or all(pool.free >= count + reserve for pool, count in pairs)

    def admit(self, slot: int, prefill: Prefill, final_length: int) -> bool:
        """Give a slot its prompt's cached prefix, unless the pools lack room for the rest of it."""
        plan, length = self._plan, len(prefill.prompt)
        cached, with_pages = self._longest_prefixes(prefill)
        done, shared = min(cached * plan.page_size, length), min(cached, prefill.whole)
        self._share(slot, prefill.keys[:shared], self._firsts(done))
        self._final[slot] = final = plan.pages_for(final_length)
        wanted = min(plan.pages_for(length) + 1, final) - shared
        if not self._has_room(slot, [min(wanted, plan.held_pages(x)) for x in plan.windows]):
            self.release(slot)
            return False

        prefill.done, prefill.snapshot, prefill.copies = done, IDLE, None
        if cached:
            prefill.snapshot = self.snapshots[prefill.keys[cached - 1]]
            self.snapshots.acquire(prefill.snapshot)  # which marks it as recently used
            self.snapshots.release(prefill.snapshot)
        if cached > shared:
            # A source may be evicted at once: nothing overwrites it before the copy.
            sources = [pool[prefill.keys[-1]] for pool in self.pools]
            self.grow(slot, length)
            prefill.copies = list(zip(sources, self.tables[slot, :, shared].tolist(), strict=True))
        # Large snapshots are kept only at the prompt's end, and where it leaves a cached prompt.
        chunks = len(prefill.keys)
        every = range(1, chunks + 1) if plan.snapshots >= plan.pages else ()
        prefill.keep = frozenset((*every, with_pages, prefill.whole, chunks))
        return True

    def _share(self, slot: int, keys: list[bytes], firsts: list[int]) -> None:
        """Put cached pages in an empty slot's tables, each pool's from its index in `firsts` on."""
        for table, pool, first in zip(self.tables[slot], self.pools, firsts, strict=True):
            for index in range(first, len(keys)):
                table[index] = page = pool[keys[index]]
                pool.acquire(page)
        self._first[slot], self._end[slot] = firsts, len(keys)

    def next_chunk(self, slot: int, prefill: Prefill) -> ChunkJob | None:
        """Place a prefill's next chunk and count it as done, or return None if no page is free."""
        size, start = self._plan.page_size, prefill.done
        stop, index = min(start + size, len(prefill.prompt)), start // size
        if self.grow(slot, stop) < stop:
            return None
        source, prefill.snapshot, prefill.done = prefill.snapshot, WORKING_SNAPSHOT, stop
        if index < len(prefill.keys):
            for pool, page in zip(self.pools, self.tables[slot, :, index].tolist(), strict=True):
                pool.publish(page, prefill.keys[index])
            if index + 1 in prefill.keep:
                prefill.snapshot = self.snapshots.allocate()
                self.snapshots.publish(prefill.snapshot, prefill.keys[index])
                self.snapshots.release(prefill.snapshot)
        tokens, is_last = prefill.prompt[start:stop], stop == len(prefill.prompt)
        if not is_last:
            self._trims.append((slot, stop, index + 1 < prefill.whole))
        return ChunkJob(start, tokens, is_last, source, prefill.snapshot, self.tables[slot].copy())

    def end_pass(self) -> None:
        """Release the pages that left their windows during a pass, whose other chunks must not get them."""
        for arguments in self._trims:
            self.trim(*arguments)
        self._trims.clear()

    def grow(self, slot: int, length: int) -> int:
        """Add pages for a slot to reach `length` tokens, if they are free. Returns the tokens it can hold."""
        end, wanted = int(self._end[slot]), self._plan.pages_for(length)
        while end < wanted and all(pool.free for pool in self.pools):
            self.tables[slot, :, end] = [pool.allocate() for pool in self.pools]
            self._end[slot] = end = end + 1
        return end * self._plan.page_size

    def trim(self, slot: int, length: int, evict_first: bool = False) -> None:
        """Release the pages that have left their sliding windows, now that a slot has `length` tokens."""
        for index, first in enumerate(self._firsts(length)):
            if first > self._first[slot, index]:
                self._release(slot, index, first, evict_first)
                self._first[slot, index] = first

    def _release(self, slot: int, index: int, stop: int, evict_first: bool = False) -> None:
        pages = self.tables[slot, index, self._first[slot, index] : stop]
        for page in pages[::-1].tolist():  # so that a prefix is evicted from its end
            self.pools[index].release(page, evict_first)
        pages[:] = NULL_PAGE

    def release(self, slot: int) -> None:
        """Release all of a slot's pages."""
        for index in range(len(self.pools)):
            self._release(slot, index, self._end[slot])
        self._first[slot], self._end[slot] = 0, 0

    def held(self, slot: int) -> dict[int, np.ndarray]:
        """Return the page of each pool, or the null page, at each index where a slot has any."""
        start = int(self._first[slot].min(initial=self._end[slot]))
        return {i: self.tables[slot, :, i].copy() for i in range(start, self._end[slot])}

    def restore(self, slot: int, held: dict[int, np.ndarray]) -> bool:
        """Give a slot new pages wherever it `held` some before, unless the pools lack the room."""
        counts = sum(
            (pages != NULL_PAGE for pages in held.values()), np.zeros(len(self.pools), int)
        )
        if not self._has_room(slot, (counts + 1).tolist()):
            return False
        self._end[slot] = end = max(held) + 1
        self._first[slot] = end - counts
        for index, (pool, count) in enumerate(zip(self.pools, counts, strict=True)):
            self.tables[slot, index, end - count : end] = [pool.allocate() for _ in range(count)]
        return True
