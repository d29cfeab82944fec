"""The host's scheduler for `generate` and `stream`: continuous batching and stop strings."""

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
    """One prompt's output so far. Only its last update has a `completion`."""

    prompt: int
    """The prompt's index in the request."""
    tokens: np.ndarray
    drafted: np.ndarray
    completion: Completion | None


def pack(plan: Plan, prompts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Pad validated prompts to the shape of the token buffer, and also return their lengths."""
    tokens = np.zeros(plan.buffers["loop.tokens"].shape, np.int32)
    for row, ids in zip(tokens, prompts, strict=True):
        row[: len(ids)] = ids
    return tokens, np.array([len(ids) for ids in prompts], np.int32)


class Scheduler:
    """Runs a request's prompts through the plan's slots, with continuous batching.

    When a sequence finishes, the next waiting prompt takes its slot. The state is donated to each
    program, so only one copy of the KV cache is ever in memory.
    """

    def __init__(self, request: Request, plan: Plan) -> None:
        """Check the sampling settings and stop strings. Nothing runs until `updates` is read."""
        self._request, self._plan, target, batch = request, plan, request.target, plan.batch
        settings = request.sampling, request.seed, request.stop_ids
        self._inputs = make_sampling_inputs(plan, target, *settings, len(request.prompts))
        min_tokens = int(request.sampling.min_new_tokens if request.sampling else 0)
        self.strings = None
        if request.stop_strings not in ((), [], None):
            self.strings = StopStrings(request.stop_strings, target.tokenizer, min_tokens)
        self._owners = {slot: slot for slot in range(min(batch, len(request.prompts)))}
        """The index of the prompt in each busy slot."""
        self._waiting = deque(range(batch, len(request.prompts)))
        self._watchers: dict[int, Callable[[np.ndarray], StopMatch | None]] = {}
        self._malformed = 0
        self.timings = Timings(0.0, 0.0, 0.0)

    @property
    def _min_busy(self) -> int:
        """The fewest busy slots with which rounds go on: all while prompts wait, else one."""
        return self._plan.batch if self._waiting else 1

    def _slot_inputs(
        self, owners: dict[int, int], filler: list[int]
    ) -> tuple[np.ndarray, np.ndarray, SamplingInputs]:
        """Build the prefill arguments that put prompt `owners[slot]` in each of those slots.

        Every other slot gets the prompt `filler`.
        """
        plan, inputs = self._plan, self._inputs
        indices, prompts = np.zeros(plan.batch, int), [filler] * plan.batch
        for slot, index in owners.items():
            indices[slot], prompts[slot] = index, self._request.prompts[index]
        inputs = inputs._replace(seeds=inputs.seeds[indices], valid=inputs.valid[indices])
        return *pack(plan, prompts), inputs

    def _timed(self, field: str, program: Callable[..., Any], *arguments: Any) -> Any:
        """Run a program, wait for its result, and add the time to `field` of the timings."""
        started = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self._add_time(field, started)
        return result

    def _add_time(self, field: str, since: float) -> float:
        """Add the time elapsed `since` to `field` of the timings, and return the current time."""
        now = time.perf_counter()
        self.timings = self.timings._replace(**{field: getattr(self.timings, field) + now - since})
        return now

    def updates(self, stepping: bool = False) -> Iterator[Update]:
        """Decode every prompt, and yield an `Update` for each busy slot whenever the host polls.

        The host polls each time the device's loop returns, which with stop strings is at least
        every `POLL_INTERVAL` rounds. With `stepping`, it polls after every round.
        """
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
                return self._warn_if_malformed()
            if stepping and len(self._owners) >= self._min_busy:
                state = yield from self._stream_rounds(compiled, state, allowed)
            elif compiled.refill:
                max_rounds = None if stepping else rounds
                state = yield from self._refill(compiled.refill, state, allowed, max_rounds)
            else:
                assert compiled.decode
                limits = allowed.copy(), rounds, np.int32(1)
                state = self._timed("decode", compiled.decode, state, *limits)

    def run(self, on_finish: Callable[[Completion], None] = lambda _: None) -> list[Completion]:
        """Decode every prompt, and return the completions in the order of the prompts."""
        finished = {}
        for index, _, _, completion in self.updates():
            if completion is not None:
                finished[index] = completion
                on_finish(completion)
        return [dataclasses.replace(finished[i], timings=self.timings) for i in sorted(finished)]

    def _refill(
        self, program: Callable[..., Refilled], state: State, allowed: np.ndarray, rounds: Any
    ) -> Generator[Update, None, State]:
        """Queue a waiting prompt behind each slot, free slots first, and run the refill program.

        This yields the last updates of the sequences that were replaced, and sets the budgets of
        their slots in `allowed`. Prompts that did not start go back to the front of the queue.
        """
        budget = budgets(self._plan, self._request.max_new_tokens)[0]
        slots = sorted(range(self._plan.batch), key=self._owners.__contains__)
        queued = {slot: self._waiting.popleft() for slot in slots[: len(self._waiting)]}
        limits = budget, rounds, np.int32(self._min_busy)
        arrays = self._slot_inputs(queued, [])
        state, *results = self._timed("decode", program, state, allowed.copy(), *arrays, *limits)
        started, ended = to_host(results)
        replaced = [slot for slot in self._owners if started[slot]]
        yield from self._poll(ended.replace(budgets=allowed), replaced)
        self._owners |= {slot: index for slot, index in queued.items() if started[slot]}
        self._waiting.extendleft(queued[slot] for slot in reversed(queued) if not started[slot])
        allowed[started] = budget
        return state

    def _stream_rounds(
        self, compiled: Programs, state: State, allowed: np.ndarray
    ) -> Generator[Update, None, State]:
        """Run one round at a time, until a slot needs a new prompt or all have finished.

        The host polls each round's results while the device runs the next, so the returned state is
        one round ahead of the last poll. The results alternate between two buffers.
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
            since = self._add_time("decode", since)
            yield from self._poll(host, self._owners)
        jax.block_until_ready(state.tokens)
        self._add_time("decode", since)
        return state

    def _poll(self, host: State, slots: Iterable[int]) -> Iterator[Update]:
        """Yield an `Update` for each of `slots`, and free those whose sequence has finished.

        A stop string ends a sequence by lowering its entry of `host.budgets` in place. That array
        is the caller's `allowed`, so the device stops the sequence at its next call.
        """
        strings, running = self.strings, host.remaining > 0
        for slot, index in [(slot, self._owners[slot]) for slot in slots]:
            match = completion = None
            if strings is not None:
                if index not in self._watchers:
                    self._watchers[index] = strings.watcher()
                match = self._watchers[index](np.asarray(host.tokens[slot, host.output(slot)]))
            if match:
                np.asarray(host.budgets)[slot] = match.tokens
            if match or not running[slot]:
                tokenizer = self._request.target.tokenizer
                completion = read_completion(host, slot, tokenizer, self.timings, match)
                self._malformed += int(host.malformed[slot])
                del self._owners[slot]
                self._watchers.pop(index, None)
            new = host.output(slot)
            tokens, drafted = (np.asarray(x[slot, new]) for x in (host.tokens, host.drafted))
            yield Update(index, tokens, drafted, completion)

    def _warn_if_malformed(self) -> None:
        if self._request.draft is not None and self._malformed:
            warnings.warn(
                f"The {self._request.draft.spec.name} draft proposed {self._malformed} nodes with "
                "an id outside the vocabulary, a parent that does not precede them, or a depth "
                "beyond the plan's. They were dropped, so the output is right, but fix the draft.",
                stacklevel=2,
            )
