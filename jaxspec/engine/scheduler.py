"""Prompts through a plan's slots: the host's part of `generate` and `stream`."""

import dataclasses
import functools
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.decoding.inputs import SamplingInputs, budgets, make_sampling_inputs
from jaxspec.decoding.refill import Refilled
from jaxspec.decoding.state import State, without_caches
from jaxspec.engine.completion import Completion, Timings, read_completion
from jaxspec.engine.programs import Programs, programs
from jaxspec.engine.request import Request
from jaxspec.parallel.mesh import replicate, to_host
from jaxspec.plan import MAX_CONTEXT, Plan
from jaxspec.text.stop_strings import POLL_INTERVAL, StopMatch, StopStrings


class Update(NamedTuple):
    """A prompt's output so far. It has a completion once it has ended, and is then not seen again."""

    prompt: int
    tokens: np.ndarray
    drafted: np.ndarray
    completion: Completion | None


def pack(plan: Plan, prompts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Checked prompts as the plan's token buffer, and their lengths."""
    tokens = np.zeros(plan.buffers["loop.tokens"].shape, np.int32)
    for row, ids in zip(tokens, prompts, strict=True):
        row[: len(ids)] = ids
    return tokens, np.array([len(ids) for ids in prompts], np.int32)


class Scheduler:
    """Keeps the slots busy, with one copy of the cache in memory. A finished slot takes the next prompt."""

    def __init__(self, request: Request, plan: Plan) -> None:
        """Checks the sampling settings and the stop strings. Nothing runs until `updates` is read."""
        self._request, self._plan, target, batch = request, plan, request.target, plan.batch
        settings = request.sampling, request.seed, request.stop_ids
        self._inputs = make_sampling_inputs(plan, target, *settings, len(request.prompts))
        self.strings, least = None, int(request.sampling.min_new_tokens if request.sampling else 0)
        if request.stop_strings not in ((), [], None):
            self.strings = StopStrings(request.stop_strings, target.tokenizer, least)
        self._owners = dict(
            enumerate(range(len(request.prompts))[:batch])
        )  # each busy slot's prompt
        self._waiting = deque(range(batch, len(request.prompts)))
        self._watchers: dict[int, Callable[[np.ndarray], StopMatch | None]] = {}
        self._malformed = 0
        self.timings = Timings(0.0, 0.0, 0.0)

    @property
    def _min_busy(self) -> int:
        """Rounds go on while so many slots are busy. If prompts wait, one free slot ends them."""
        return self._plan.batch if self._waiting else 1

    def _slot_inputs(
        self, owners: dict[int, int], other: list[int]
    ) -> tuple[np.ndarray, np.ndarray, SamplingInputs]:
        """These slots' prompts, and `other` in each other slot."""
        plan, inputs = self._plan, self._inputs
        indices, prompts = np.zeros(plan.batch, int), [other] * plan.batch
        for slot, index in owners.items():
            indices[slot], prompts[slot] = index, self._request.prompts[index]
        return *pack(plan, prompts), inputs._replace(
            seeds=inputs.seeds[indices], valid=inputs.valid[indices]
        )

    def _timed(self, field: str, program: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self._count(field, started)
        return result

    def _count(self, field: str, since: float) -> float:
        """Add the time up to now, which is returned."""
        now = time.perf_counter()
        self.timings = self.timings._replace(**{field: getattr(self.timings, field) + now - since})
        return now

    def updates(self, stepping: bool = False) -> Iterator[Update]:
        """Decode, and look at the busy slots when one may have ended or, if `stepping`, each round."""
        plan, request = self._plan, self._request
        rounds = np.int32(MAX_CONTEXT if self.strings is None else POLL_INTERVAL)
        arrays = self._slot_inputs(self._owners, [0])
        target, draft, refilling = request.target, request.draft, bool(self._waiting)
        compiled, seconds = programs(plan, target, draft, *arrays, refilling, stepping)
        self.timings = self.timings._replace(compile=seconds)
        state = self._timed("prefill", compiled.prefill, *arrays)
        allowed = budgets(plan, request.max_new_tokens).copy()
        allowed[len(self._owners) :] = 0  # a mesh may need more slots than there are prompts
        while True:
            yield from self._poll(state.to_host().replace(budgets=allowed), self._owners)
            if not (self._owners or self._waiting):
                return self._warn()
            if stepping and len(self._owners) >= self._min_busy:
                state = yield from self._steps(compiled, state, allowed)
            elif compiled.refill:
                most = None if stepping else rounds
                state = yield from self._refill(compiled.refill, state, allowed, most)
            else:
                assert compiled.decode
                limits = allowed.copy(), rounds, np.int32(1)
                state = self._timed("decode", compiled.decode, state, *limits)

    def run(self, on_finish: Callable[[Completion], None] = lambda _: None) -> list[Completion]:
        """Every prompt's completion, in the prompts' order."""
        finished = {}
        for index, _, _, completion in self.updates():
            if completion is not None:
                finished[index] = completion
                on_finish(completion)
        return [dataclasses.replace(finished[i], timings=self.timings) for i in sorted(finished)]

    def _refill(
        self, program: Callable[..., Refilled], state: State, allowed: np.ndarray, most: Any
    ) -> Generator[Update, None, State]:
        """Offer each slot a next prompt, the free slots first. The rest of the offers wait again."""
        plan, budget = (
            self._plan,
            budgets(self._plan, self._request.max_new_tokens)[0],
        )
        slots = sorted(range(plan.batch), key=self._owners.__contains__)
        offers = {slot: self._waiting.popleft() for slot in slots[: len(self._waiting)]}
        limits = budget, most, np.int32(self._min_busy)
        arrays = self._slot_inputs(offers, [])
        state, *results = self._timed("decode", program, state, allowed.copy(), *arrays, *limits)
        started, ended = to_host(results)
        replaced = [slot for slot in self._owners if started[slot]]
        yield from self._poll(ended.replace(budgets=allowed), replaced)
        self._owners |= {slot: index for slot, index in offers.items() if started[slot]}
        self._waiting.extendleft(offers[slot] for slot in reversed(offers) if not started[slot])
        allowed[started] = budget
        return state

    def _steps(
        self, compiled: Programs, state: State, allowed: np.ndarray
    ) -> Generator[Update, None, State]:
        """Look at each round while the device runs the next, until there is a slot to fill or no work.

        The state returned is one round past the last look. Two copies of the results take turns.
        """
        step, copy, mesh = compiled.decode, compiled.copy, self._plan.mesh
        assert step
        assert copy

        @functools.lru_cache(maxsize=1)
        def on_device(values: tuple[int, ...]) -> Any:
            array = np.array(values, np.int32)
            return jax.device_put(array) if mesh is None else replicate(mesh, array)

        def advance(state: State, spare: State) -> tuple[State, State]:
            state = step(state, on_device(tuple(allowed.tolist())))
            return state, copy(without_caches(state), spare)

        since = time.perf_counter()
        spare = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), without_caches(state))
        state, following = advance(state, spare)
        while len(self._owners) >= self._min_busy:
            results = following
            state, following = advance(state, spare)
            host, spare = results.to_host().replace(budgets=allowed), results
            since = self._count("decode", since)
            yield from self._poll(host, self._owners)
        jax.block_until_ready(state.tokens)
        self._count("decode", since)
        return state

    def _poll(self, host: State, slots: Iterable[int]) -> Iterator[Update]:
        """A stop string ends a sequence by lowering its entry of `host.budgets`, in place."""
        strings, running = self.strings, host.remaining > 0
        for slot, index in [(slot, self._owners[slot]) for slot in slots]:
            cut = completion = None
            if strings is not None:
                if index not in self._watchers:
                    self._watchers[index] = strings.watcher()
                cut = self._watchers[index](np.asarray(host.tokens[slot, host.output(slot)]))
            if cut:
                np.asarray(host.budgets)[slot] = cut.tokens
            if cut or not running[slot]:
                completion = read_completion(
                    host, slot, self._request.target.tokenizer, self.timings, cut
                )
                self._malformed += int(host.malformed[slot])
                del self._owners[slot]
                self._watchers.pop(index, None)
            new = host.output(slot)
            tokens, drafted = (np.asarray(x[slot, new]) for x in (host.tokens, host.drafted))
            yield Update(index, tokens, drafted, completion)

    def _warn(self) -> None:
        if self._request.draft is not None and self._malformed:
            warnings.warn(
                f"The {self._request.draft.spec.name} draft proposed {self._malformed} nodes with an id "
                "outside the vocabulary, a parent that does not precede them, or a depth beyond the "
                "plan's. They were dropped: the output is right, but the draft needs mending.",
                stacklevel=2,
            )
