"""The thread that drives an `Engine`'s scheduler.

Callers send commands, which take effect in order. On several hosts, process 0 decides how many have
arrived before each step, so that every process runs the same programs in the same order.
"""

import atexit
import contextlib
import functools
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from jaxspec.engine.background import BackgroundCompiler, Threads
from jaxspec.engine.handle import Mailbox, check_no_failure
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.sequence import Sequence
from jaxspec.errors import EngineError, PlanError
from jaxspec.parallel.multihost import on_leader

_Barrier = tuple[Callable[[], None], Future[None]]


class Worker:
    """Runs a scheduler in a thread of its own. Every public method may be called from any thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.threads = scheduler, Threads()
        self.compiler = BackgroundCompiler(scheduler, self.threads)
        self._lock, self._commands = threading.Condition(), deque[Callable[[], None]]()
        self._mailboxes: dict[Sequence, Mailbox] = {}
        self._limited: set[Sequence] = set()
        """The sequences that count towards the queue's limit."""
        self._held: deque[Sequence | _Barrier] = deque()
        """What has not reached the scheduler yet. A barrier holds back all that follows it."""
        self._futures: set[Future[None]] = set()
        self._closed = self._stopping = False
        self._failure: BaseException | None = None
        atexit.register(self.close)
        self._thread = self.threads.start(self._serve)

    def check_open(self) -> None:
        check_no_failure(self._failure)
        if self._closed:
            raise EngineError("The engine is closed. Create a new Engine.")

    def _send(self, function: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            if not self._closed:
                self._commands.append(functools.partial(function, *arguments))
                self._lock.notify()

    def submit(self, sequences: list[Sequence], limit: int | None) -> Mailbox:
        """Queue sequences, unless they and the others with a `limit` outnumber the slots by more than it."""
        mailbox = Mailbox(len(sequences))
        with self._lock:
            self.check_open()
            if limit is not None:
                self._check_room(len(sequences), limit)
                self._limited.update(sequences)
            self._mailboxes |= dict.fromkeys(sequences, mailbox)
            self._send(self._held.extend, sequences)
        return mailbox

    def _check_room(self, count: int, limit: int) -> None:
        slots = self.scheduler.runner.plan.batch
        if count > slots + limit:
            raise PlanError(
                f"n={count:,} is more than the engine's batch={slots:,} and max_queue={limit:,} hold "
                f"together. Pass n={slots + limit:,} or less, or call engine.generate, which has no limit."
            )
        if len(self._limited) + count > slots + limit:
            raise EngineError(
                f"The queue is full: more than max_queue={limit:,} sequences would wait for a slot. "
                "Submit again when some have ended, or pass a larger max_queue."
            )

    def cancel(self, sequences: list[Sequence]) -> None:
        with self._lock:
            self._limited.difference_update(sequences)
            self._send(self._cancel, sequences)

    def when_idle(self, function: Callable[[], None]) -> None:
        """Call `function` after the earlier requests have ended and before any later one, and wait for it.

        If the wait is interrupted, as by Ctrl-C, a call that has not begun is withdrawn. On several hosts
        it is not, because the processes would not agree on that.
        """
        future: Future[None] = Future()
        try:
            with self._lock:
                self.check_open()
                self._futures.add(future)
                self._send(self._held.append, (function, future))
            future.result()
        finally:
            mesh = self.scheduler.runner.plan.mesh
            if mesh is None or not mesh.is_multi_process:
                future.cancel()

    def stop(self) -> None:
        """Have the thread cancel every request and end. This never waits, so a finalizer may call it."""
        self.compiler.stop()
        with self._lock:
            self._send(self._stop)
            self._closed = True

    def close(self) -> None:
        """Stop, and wait for the threads. A compilation that has begun runs to its end."""
        self.stop()
        self._thread.join()

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.cancel(sequence)

    def _stop(self) -> None:
        self._cancel(list(self._mailboxes))
        self._held.clear()
        self._stopping = True

    def _serve(self) -> None:
        try:
            while not self._stopping:
                self._run_commands()
                self._hand_over()
                for update in self.scheduler.step():
                    with self._lock:
                        mailbox = self._mailboxes[update.sequence]
                        if update.completion is not None:
                            del self._mailboxes[update.sequence]
                            self._limited.discard(update.sequence)
                    mailbox.post(update)
                if self.scheduler.is_idle:
                    self.scheduler.drain()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # whose variables would keep the pool alive
            self._failure = error
        self._shut_down()

    def _run_commands(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self._commands or self._held or not self.scheduler.is_idle)
        count = on_leader(self.scheduler.runner.plan.mesh, lambda: len(self._commands))
        with self._lock:
            self._lock.wait_for(lambda: len(self._commands) >= count)
        for _ in range(count):
            self._commands.popleft()()

    def _hand_over(self) -> None:
        """Pass sequences to the scheduler, up to a barrier that must still wait."""
        while self._held:
            if isinstance(item := self._held[0], Sequence):
                self.scheduler.add(item)
            else:
                function, future = item
                if not (self.scheduler.is_idle or future.cancelled()):
                    return
                if future.set_running_or_notify_cancel():
                    function()
                    future.set_result(None)
                self._futures.remove(future)
            self._held.popleft()

    def _shut_down(self) -> None:
        """Free the device's memory, and pass the failure, if any, to whoever still waits."""
        self.stop()
        self._held.clear()
        self._commands.clear()
        self.scheduler.runner.free_store()
        if self._failure is not None:
            for mailbox in set(self._mailboxes.values()):
                mailbox.post(self._failure)
        for future in self._futures:
            try:
                self.check_open()
            except EngineError as error:
                with contextlib.suppress(InvalidStateError):  # it may have been withdrawn
                    future.set_exception(error)
        self.compiler.wait()
        self.scheduler.runner.free()
        atexit.unregister(self.close)
