"""An `Engine`'s threads: one that drives the scheduler, and some that compile in the background.

Callers send commands, which take effect in order. On several hosts, process 0 decides how many have
arrived before each step, so that every process runs the same programs in the same order.
"""

import contextlib
import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from jaxspec.engine.handle import RequestHandle
from jaxspec.engine.runner import Variant
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.sequence import Sequence
from jaxspec.errors import EngineError
from jaxspec.parallel.multihost import on_leader
from jaxspec.runtime import devices


class Worker:
    """Runs a scheduler in a thread of its own. Every public method may be called from any thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self._device = scheduler, jax.config.values["jax_default_device"]
        self._lock, self._commands = threading.Condition(), deque[Callable[[], None]]()
        self._handles: dict[Sequence, RequestHandle] = {}
        self._in_order: deque[Sequence | tuple[list[Any], Future[None]]] = deque()
        """Sequences and new weights that wait for an earlier change of the weights."""
        self._futures: set[Future[None]] = set()
        self._closed, self._stopping, self._error = False, False, list[BaseException]()
        self._uncompiled: list[Variant] = []
        self._compilers: list[threading.Thread] = []
        self._thread = self._spawn(self._serve)

    @contextlib.contextmanager
    def callers_settings(self) -> Iterator[None]:
        """Apply the settings of JAX under which the engine was made. They belong to a thread."""
        with jax.default_device(self._device), jax.enable_x64(False):
            yield

    def _spawn(self, function: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(
            target=self.callers_settings()(function), name="jaxspec", daemon=True
        )
        thread.start()
        return thread

    def check_open(self) -> None:
        if self._error:
            cause = self._error[0]
            raise EngineError(f"The engine has failed: {cause!r}. Create a new Engine.") from cause
        if self._closed:
            raise EngineError("The engine is closed. Create a new Engine.")

    def _send(self, command: Callable[[], None]) -> None:
        with self._lock:
            self._commands.append(command)
            self._lock.notify()

    def submit(self, sequences: list[Sequence], handle: RequestHandle, limit: float) -> None:
        """Queue sequences, unless more than `limit` would then be waiting for a slot."""
        with self._lock:
            self.check_open()
            if len(self._handles) + len(sequences) - self.scheduler.runner.plan.batch > limit:
                raise EngineError(
                    f"The queue is full: more than max_queue={limit:,} sequences would wait for a slot. "
                    "Submit again when some have ended, or pass a larger max_queue."
                )
            self._handles |= dict.fromkeys(sequences, handle)
            self._send(functools.partial(self._in_order.extend, sequences))

    def cancel(self, sequences: list[Sequence]) -> None:
        with self._lock:
            if not self._closed:
                self._send(functools.partial(self._cancel, sequences))

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.cancel(sequence)

    def update_weights(self, leaves: list[Any]) -> None:
        """Wait for the earlier requests, and then swap in the target's weights."""
        future: Future[None] = Future()
        with self._lock:
            self.check_open()
            self._futures.add(future)
            self._send(functools.partial(self._in_order.append, (leaves, future)))
        future.result()

    def close(self) -> None:
        """Cancel every request, and wait for the threads. A compilation that has begun runs to its end."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._send(self._stop)
            self._uncompiled.clear()
        for thread in (self._thread, *self._compilers):
            if thread is not threading.current_thread():
                thread.join()

    def _stop(self) -> None:
        self._cancel(list(self._handles))
        self._stopping = True

    def _serve(self) -> None:
        scheduler = self.scheduler
        try:
            while not self._stopping:
                self._run_commands()
                if not self._stopping:
                    self._hand_over()
                self._publish()
                if scheduler.is_idle:
                    scheduler.drain()
        except BaseException as error:
            self._error.append(error)
        with self._lock:
            self._closed = True
            handles, self._handles = set(self._handles.values()), {}
            self._uncompiled.clear()
        for handle in handles:
            handle._publish(self._error[0])
        for future in self._futures:
            try:
                self.check_open()
            except EngineError as error:
                future.set_exception(error)
        self._in_order.clear()
        for thread in self._compilers:
            thread.join()
        scheduler.runner.free()

    def _run_commands(self) -> None:
        with self._lock:
            self._lock.wait_for(
                lambda: self._commands or self._in_order or not self.scheduler.is_idle
            )
        count = on_leader(self.scheduler.runner.plan.mesh, lambda: len(self._commands))
        with self._lock:
            self._lock.wait_for(lambda: len(self._commands) >= count)
        for _ in range(count):
            self._commands.popleft()()

    def _hand_over(self) -> None:
        """Pass sequences to the scheduler, up to a change of the weights that must still wait."""
        scheduler = self.scheduler
        while self._in_order and (isinstance(self._in_order[0], Sequence) or scheduler.is_idle):
            item = self._in_order.popleft()
            if isinstance(item, Sequence):
                scheduler.add(item)
                continue
            scheduler.set_weights(item[0])
            self._futures.remove(item[1])
            item[1].set_result(None)

    def _publish(self) -> None:
        for update in self.scheduler.step():
            with self._lock:
                find = self._handles.__getitem__ if update.completion is None else self._handles.pop
                handle = find(update.sequence)
            handle._publish(update)

    def compile_later(self, variants: list[Variant]) -> None:
        with self._lock:
            if not self._closed:
                self._uncompiled += variants
                threads = min(len(variants), 1 if devices.on_cpu() else 3)
                self._compilers += [self._spawn(self._compile) for _ in range(threads)]

    def wait_until_compiled(self) -> None:
        for thread in self._compilers:
            thread.join()

    def _compile(self) -> None:
        """Compile variants, first those of the smallest batch that holds the present load."""

        def distance(variant: Variant) -> tuple[bool, bool, int]:
            too_small = variant.plan.batch < self.scheduler.speculation.wanted_rows
            return variant.rule != "shared", too_small, variant.plan.batch

        while True:
            with self._lock:
                if not self._uncompiled:
                    return
                self._uncompiled.remove(variant := min(self._uncompiled, key=distance))
            try:
                self.scheduler.runner.compile(variant)
            except Exception as error:
                if (
                    threading.main_thread().is_alive()
                ):  # at exit, Python refuses to start a compilation
                    warnings.warn(
                        f"The engine goes on without rounds of {variant.plan.tree} at batch "
                        f"{variant.plan.batch}, which failed to compile: {error!r}",
                        stacklevel=1,
                    )
