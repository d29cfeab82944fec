"""Which chunks share a pass of the target, and which share the call that finishes them."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxspec.engine.cache_manager import ChunkJob
from jaxspec.engine.orders import StartJob, token_rules
from jaxspec.plan import Plan
from pallas_kernels.batch_invariant import round_up

WITHOUT_LONG_PASS = ("xla",)
"""The backends whose attention runs all of a pass's rows once for each of its chunks."""


def packed_rows(plan: Plan, lengths: Iterable[int]) -> int:
    """Count the rows that prompts or chunks of these lengths take in packed passes."""
    return sum(round_up(length, plan.size("slab")) for length in lengths)


def _fills_long_pass(plan: Plan, rows: int) -> bool:
    """Return whether `rows` reach into a long pass's last chunk. With fewer, short passes are faster."""
    return rows > plan.size("packed_rows") - plan.chunk


def pass_sizes(plan: Plan, lengths: Iterable[int] | None) -> list[int]:
    """List the rows of the packed passes that are worth compiling for prompts of these lengths, or any."""
    assert plan.cache is not None
    if not plan.cache.packs_chunks:
        return []
    lengths = [plan.max_context] * plan.cache.slots if lengths is None else lengths
    is_long = _fills_long_pass(plan, packed_rows(plan, lengths))
    is_long &= plan.backend not in WITHOUT_LONG_PASS
    return [plan.chunk] * (plan.cache.slots > 1) + [plan.size("packed_rows")] * is_long


def passes(plan: Plan, jobs: list[ChunkJob]) -> Iterator[tuple[int, slice]]:
    """Divide the chunks that would fit one long pass into passes. Yields each one's rows and chunks."""
    rows = [packed_rows(plan, [len(job.tokens)]) for job in jobs]
    if jobs and _fills_long_pass(plan, sum(rows)):
        yield plan.size("packed_rows"), slice(None)
        return
    first = 0
    for stop in range(1, len(jobs) + 1):
        if stop == len(jobs) or sum(rows[first : stop + 1]) > plan.chunk:
            yield plan.chunk, slice(first, stop)
            first = stop


def finishing_calls(plan: Plan, starts: list[StartJob | None]) -> Iterator[tuple[Any, slice]]:
    """Divide a pass's chunks among calls of `finish_chunks`. Yields each one's `token_rules` and chunks.

    A call has one table of stop tokens and one of biases, so the sequences that it starts must agree on
    them. A chunk that starts no sequence can join any call.
    """
    first, rules = 0, None
    for index, start in enumerate(starts):
        own = None if start is None else token_rules(start)
        if index - first == plan.size("finished") or (rules and own and own != rules):
            yield rules or token_rules(None), slice(first, index)
            first, rules = index, None
        rules = rules or own
    yield rules or token_rules(None), slice(first, None)
