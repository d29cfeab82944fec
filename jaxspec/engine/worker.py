"""The thread that drives an `Engine`'s scheduler.

Callers send commands, which take effect in order. On several hosts, process 0 decides how many have
arrived before each step, so that every process runs the same programs in the same order.
"""

import atexit
import functools
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jaxspec.engine.background import BackgroundCompiler, Threads
from jaxspec.engine.handle import Mailbox, check_no_failure
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.sequence import Sequence
from jaxspec.errors import EngineError
from jaxspec.parallel.multihost import on_leader

_Barrier = tuple[Callable[[], None], Future[None]]


class Worker:
    """Runs a scheduler in a thread of its own. Every public method may be called from any thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.threads = scheduler, Threads()
        self.compiler = BackgroundCompiler(scheduler, self.threads)
        self._lock, self._commands = threading.Condition(), deque[Callable[[], None]]()
        self._mailboxes: dict[Sequence, Mailbox] = {}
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

    def submit(self, sequences: list[Sequence], limit: float) -> Mailbox:
        """Queue sequences, unless more than `limit` would then be waiting for a slot."""
        mailbox = Mailbox(len(sequences))
        with self._lock:
            self.check_open()
            if len(self._mailboxes) + len(sequences) - self.scheduler.runner.plan.batch > limit:
                raise EngineError(
                    f"The queue is full: more than max_queue={limit:,} sequences would wait for a slot. "
                    "Submit again when some have ended, or pass a larger max_queue."
                )
            self._mailboxes |= dict.fromkeys(sequences, mailbox)
            self._send(self._held.extend, sequences)
        return mailbox

    def cancel(self, sequences: list[Sequence]) -> None:
        self._send(self._cancel, sequences)

    def when_idle(self, function: Callable[[], None]) -> None:
        """Call `function` after the earlier requests have ended and before any later one, and wait for it."""
        future: Future[None] = Future()
        with self._lock:
            self.check_open()
            self._futures.add(future)
            self._send(self._held.append, (function, future))
        future.result()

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
        while self._held and (isinstance(self._held[0], Sequence) or self.scheduler.is_idle):
            item = self._held.popleft()
            if isinstance(item, Sequence):
                self.scheduler.add(item)
            else:
                function, future = item
                function()
                self._futures.remove(future)
                future.set_result(None)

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
                future.set_exception(error)
        self.compiler.wait()
        self.scheduler.runner.free()
        atexit.unregister(self.close)
