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

from jaxspec.decoding.inputs import SamplingInputs, make_sampling_inputs
from jaxspec.decoding.refill import Queue
from jaxspec.decoding.state import State, without_caches
from jaxspec.engine.completion import Completion, Timings, read_completion
from jaxspec.engine.programs import Programs, programs
from jaxspec.engine.request import Request
from jaxspec.parallel.mesh import DATA, axis_size, replicate, to_host
from jaxspec.plan import Plan
from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.stop_strings import POLL_INTERVAL, StopMatch, StopStrings, listed_strings


class Update(NamedTuple):
    """One prompt's output so far. Only its last update has a `completion`."""

    prompt: int
    """The prompt's index in the request."""
    tokens: np.ndarray
    logprobs: np.ndarray
    drafted: np.ndarray
    completion: Completion | None
    decoder: OutputDecoder | None


class _Sequence(NamedTuple):
    """The prompt in a busy slot, with what the host needs to read its output."""

    prompt: int
    decoder: OutputDecoder | None
    find_stop: Callable[[np.ndarray], StopMatch | None] | None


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
        self._request, self._plan, target = request, plan, request.target
        settings = request.sampling, request.seeds(), request.stop_ids
        self._inputs = make_sampling_inputs(plan, target, *settings, len(request.prompts))
        min_tokens = int(request.sampling.min_new_tokens if request.sampling else 0)
        self.strings = None
        if strings := listed_strings(request.stop_strings):
            self.strings = StopStrings(strings, target.tokenizer, min_tokens)
        self._busy: dict[int, _Sequence] = {}
        self._waiting = deque(range(len(request.prompts)))
        budgets = [plan.max_context if x is None else x for x in request.budgets()]
        self._budgets = np.array(budgets, np.int32)
        self._allowed = np.zeros(plan.batch, np.int32)
        """The budget of the sequence in each slot. A stop string lowers it."""
        self._malformed = 0
        self.timings = Timings(0.0, 0.0, 0.0)

    @property
    def _min_busy(self) -> int:
        """The fewest busy slots with which rounds go on: all while prompts wait, else one."""
        return self._plan.batch if self._waiting else 1

    def _chunks(self, prompt: int) -> int:
        return -(-len(self._request.prompts[prompt]) // self._plan.chunk)

    def _queue(self, queued: dict[int, int]) -> tuple[Queue, SamplingInputs]:
        """Build the arguments that put prompt `queued[slot]` in each of those slots."""
        plan, inputs = self._plan, self._inputs
        indices, prompts = np.zeros(plan.batch, int), [list[int]()] * plan.batch
        span = np.zeros((plan.batch, 2), np.int32)
        for slot, index in queued.items():
            indices[slot], prompts[slot] = index, self._request.prompts[index]
            span[slot, 1] = self._chunks(index)
        arrays: Any = *pack(plan, prompts), span, self._budgets[indices]
        inputs = inputs._replace(seeds=inputs.seeds[indices], valid=inputs.valid[indices])
        return Queue(*arrays), inputs

    def _start(self, slot: int, prompt: int) -> None:
        """Note that a prompt has been prefilled in `slot`."""
        tokenizer = self._request.target.tokenizer
        decoder = OutputDecoder(tokenizer, self._request.prompts[prompt]) if tokenizer else None
        find_stop = self.strings.watcher(decoder) if self.strings and decoder else None
        self._busy[slot] = _Sequence(prompt, decoder, find_stop)
        self._allowed[slot] = self._budgets[prompt]

    def _timed(self, field: str, program: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        """Run a program, and return its result and its seconds, which are added to `field`."""
        started = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        return result, self._add_time(field, started) - started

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
        plan, request, (queue, inputs) = self._plan, self._request, self._queue({})
        modes = len(request.prompts) > plan.batch, stepping
        compiled, seconds = programs(plan, request.target, request.draft, queue, inputs, *modes)
        self.timings = self.timings._replace(compile=seconds)
        state = self._admit(compiled, compiled.empty(inputs), "prefill")
        host = state.to_host()
        while True:
            yield from self._poll(host, self._busy)
            if not (self._busy or self._waiting):
                return self._warn_if_malformed()
            if self._waiting and len(self._busy) < plan.batch and not self._can_refill(compiled):
                state = self._admit(compiled, state, "decode")
                host = state.to_host()
            elif stepping:
                state = yield from self._stream_rounds(compiled, state)
                host = state.to_host()
            else:
                state, host = yield from self._run_rounds(compiled, state, host.rounds)

    def run(self, on_finish: Callable[[Completion], None] = lambda _: None) -> list[Completion]:
        """Decode every prompt, and return the completions in the order of the prompts."""
        finished = {}
        for update in self.updates():
            if update.completion is not None:
                finished[update.prompt] = update.completion
                on_finish(update.completion)
        return [dataclasses.replace(finished[i], timings=self.timings) for i in sorted(finished)]

    def _admit(self, compiled: Programs, state: State, field: str) -> State:
        """Prefill a waiting prompt in each free slot, in as many calls as the pace asks for."""
        free = [slot for slot in range(self._plan.batch) if slot not in self._busy]
        queued = {slot: self._waiting.popleft() for slot in free[: len(self._waiting)]}
        queue, inputs = self._queue(queued)
        # Each data-parallel replica works through the chunks of its own slots, in order.
        chunks = np.asarray(queue.span)[:, 1].reshape(axis_size(self._plan.mesh, DATA), -1)
        before, total, done = chunks.cumsum(1) - chunks, int(chunks.sum(1).max()), 0
        while done < total:
            stop = min(done + compiled.chunks.limit, total)
            span: Any = np.stack([(end - before).clip(0, chunks) for end in (done, stop)], axis=-1)
            piece = queue._replace(span=span.reshape(-1, 2).astype(np.int32))
            state, seconds = self._timed(field, compiled.admit, state, piece, inputs, self._allowed)
            compiled.chunks.record(stop - done, seconds)
            done = stop
        for slot, index in queued.items():
            self._start(slot, index)
        return state

    def _can_refill(self, compiled: Programs) -> bool:
        """Whether the next waiting prompt is short enough to be prefilled between rounds."""
        return bool(compiled.refill) and self._chunks(self._waiting[0]) <= compiled.chunks.limit

    def _run_rounds(
        self, compiled: Programs, state: State, before: Any
    ) -> Generator[Update, None, tuple[State, State]]:
        """Run one call's rounds, and return the state with its copy on the host.

        `before` holds each slot's count of rounds so far.
        """
        most = compiled.rounds.limit
        most = most if self.strings is None else min(most, POLL_INTERVAL)
        if compiled.refill:
            state, seconds, started = yield from self._refill(compiled, state, most)
            before = np.where(started, 0, before)
        else:
            assert compiled.decode
            limits = self._allowed.copy(), np.int32(most), np.int32(1)
            state, seconds = self._timed("decode", compiled.decode, state, *limits)
        host = state.to_host()
        compiled.rounds.record(int((host.rounds - before).max()), seconds)
        return state, host

    def _refill(
        self, compiled: Programs, state: State, max_rounds: int
    ) -> Generator[Update, None, tuple[State, float, np.ndarray]]:
        """Queue waiting prompts behind the slots, free slots first, and run the refill program.

        This yields the last updates of the sequences that were replaced. Prompts that did not start
        go back to the front of the queue. Returns the state, the seconds, and which slots started.
        """
        assert compiled.refill
        queued, room = {}, compiled.chunks.limit * axis_size(self._plan.mesh, DATA)
        for slot in sorted(range(self._plan.batch), key=self._busy.__contains__):
            if not self._waiting or (room := room - self._chunks(self._waiting[0])) < 0:
                break
            queued[slot] = self._waiting.popleft()
        limits = self._allowed.copy(), np.int32(max_rounds), np.int32(self._min_busy)
        arguments = state, *self._queue(queued), *limits
        (state, *results), seconds = self._timed("decode", compiled.refill, *arguments)
        started, ended = to_host(results)
        yield from self._poll(ended, [slot for slot in self._busy if started[slot]])
        for slot, index in reversed(queued.items()):
            if started[slot]:
                self._start(slot, index)
            else:
                self._waiting.appendleft(index)
        return state, seconds, started

    def _stream_rounds(self, compiled: Programs, state: State) -> Generator[Update, None, State]:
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
            state = step(state, on_device(tuple(self._allowed.tolist())))
            return state, copy(without_caches(state), spare)

        since = time.perf_counter()
        spare = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), without_caches(state))
        state, following = advance(state, spare)
        while len(self._busy) >= self._min_busy:
            results = following
            state, following = advance(state, spare)
            host, spare = results.to_host(), results
            since = self._add_time("decode", since)
            yield from self._poll(host, self._busy)
        jax.block_until_ready(state.tokens)
        self._add_time("decode", since)
        return state

    def _poll(self, host: State, slots: Iterable[int]) -> Iterator[Update]:
        """Yield an `Update` for each of `slots`, and free those whose sequence has finished.

        A stop string ends a sequence by lowering its budget, so the device stops the sequence at its
        next call.
        """
        allowed: Any = self._allowed
        host = host.replace(budgets=allowed)
        running = host.remaining > 0
        for slot, (index, decoder, find_stop) in [(slot, self._busy[slot]) for slot in slots]:
            match = completion = None
            if find_stop and (match := find_stop(np.asarray(host.tokens[slot, host.output(slot)]))):
                allowed[slot] = match.tokens
            if match or not running[slot]:
                seed = int(self._inputs.seeds[index])
                completion = read_completion(host, slot, decoder, self.timings, match, seed)
                self._malformed += int(host.malformed[slot])
                del self._busy[slot]
            new = host.output(slot)
            arrays = host.tokens, host.logprobs, host.drafted
            tokens, logprobs, drafted = (np.asarray(x[slot, new]) for x in arrays)
            yield Update(index, tokens, logprobs, drafted, completion, decoder)

    def _warn_if_malformed(self) -> None:
        if self._request.draft is not None and self._malformed:
            warnings.warn(
                f"The {self._request.draft.spec.name} draft proposed {self._malformed} nodes with "
                "an id outside the vocabulary, a parent that does not precede them, or a depth "
                "beyond the plan's. They were dropped, so the output is right, but fix the draft.",
                stacklevel=2,
            )
