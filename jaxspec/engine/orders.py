"""The host's side of the messages that admit a prompt. See `jaxspec.decoding.messages`."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxspec.decoding import messages
from jaxspec.decoding.store import IDLE
from jaxspec.engine.automaton_pool import AutomatonPool
from jaxspec.engine.cache_manager import ChunkJob
from jaxspec.engine.sequence import Sequence
from jaxspec.plan import Plan
from jaxspec.sampling import automata
from jaxspec.sampling.parameters import needs_sampler, to_words

Fields = dict[str, np.ndarray]
"""Writable views of a message's fields, with a row for each job."""


class StartJob(NamedTuple):
    """The fields of a `start_order`."""

    sequence: Sequence
    slot: int
    snapshot: int
    copies: list[tuple[int, int]] | None


def token_rules(job: StartJob | None) -> tuple[frozenset[int], Any]:
    """Return a job's stop tokens and logit bias, which go to the device apart from its order."""
    if job is None:
        return frozenset(), None
    sampling = job.sequence.settings.sampling
    return job.sequence.settings.stop_ids, None if sampling is None else sampling.logit_bias


def write_chunks(order: Fields, jobs: list[ChunkJob | None]) -> None:
    """Fill in a blank `chunk_order`."""
    order["source"][:] = order["keep"][:] = IDLE
    for row, job in enumerate(jobs):
        if job is not None:
            order["count"][row] = count = len(job.tokens)
            order["tokens"][row, :count] = job.tokens
            for name in ("start", "ends_prompt", "source", "keep", "tables"):
                order[name][row] = getattr(job, name)


def write_starts(order: Fields, jobs: list[StartJob | None], pool: AutomatonPool) -> None:
    """Fill in a blank `start_order`."""
    order["slot"][:] = order["snapshot"][:] = IDLE
    for row, job in enumerate(jobs):
        if job is None:
            continue
        settings = job.sequence.settings
        text = settings.prompt + (settings.forced or [])
        order["tokens"][row, : len(text)] = text
        fields = job._asdict() | {
            "length": len(settings.prompt),
            "budget": settings.budget,
            "seed": settings.seed,
            "settings": to_words(settings.sampling),
            "sampled": needs_sampler(settings.sampling),
            "wants_top": bool(settings.top_logprobs),
            "forced": settings.forced is not None,
            "copies": job.copies or 0,
        }
        if automaton := settings.automaton:
            index, width = pool.indices[automaton], automaton.transitions.shape[1]
            fields |= zip(automata.FIELDS, (index, width, settings.start_state), strict=True)
        for name in order.keys() & fields.keys():
            order[name][row] = fields[name]


def packed_order(plan: Plan, jobs: list[ChunkJob]) -> tuple[np.ndarray, list[dict[str, int]]]:
    """Build a `packed_order`. Also return, for each chunk's own order, where its results will be."""
    words, order = messages.blank(plan, "packed_order")
    order, places, slab = {name: x[0] for name, x in order.items()}, [], plan.size("slab")
    order["sequence"][:] = len(jobs)  # an idle slab's table has only null pages
    row, prompts = 0, itertools.count()
    for sequence, job in enumerate(jobs):
        offsets = np.arange(0, count := len(job.tokens), slab)
        slabs = (row + offsets) // slab
        order["sequence"][slabs], order["start"][slabs] = sequence, job.start + offsets
        order["count"][slabs] = np.minimum(count - offsets, slab)
        order["tokens"][row : row + count] = job.tokens
        order["tables"][sequence] = job.tables
        places.append({"packed_at": row})
        if job.ends_prompt:
            places[-1]["logits_at"] = prompt = next(prompts)
            order["ends"][prompt] = row + count - 1
        row += len(slabs) * slab
    return words, places


def blank_finish_orders(plan: Plan) -> np.ndarray:
    width = messages.width(plan, "chunk_order") + messages.width(plan, "start_order")
    return np.zeros((plan.size("finished"), width), np.int32)


class Finish(NamedTuple):
    """A chunk of a packed pass, its start if it ends a prompt, and its place from `packed_order`."""

    chunk: ChunkJob
    start: StartJob | None
    place: dict[str, int]


def finish_orders(plan: Plan, jobs: list[Finish], pool: AutomatonPool) -> np.ndarray:
    """Build the orders of one call of `finish_chunks`."""
    words, split = blank_finish_orders(plan), messages.width(plan, "chunk_order")
    chunks = messages.unpack(plan, "chunk_order", words[:, :split])
    write_chunks(chunks, [job.chunk for job in jobs])
    for row, job in enumerate(jobs):
        for name, index in job.place.items():
            chunks[name][row] = index
    starts = messages.unpack(plan, "start_order", words[:, split:])
    write_starts(starts, [job.start for job in jobs], pool)
    return words
