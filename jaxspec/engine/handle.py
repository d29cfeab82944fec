"""`RequestHandle`: the caller's side of a request that an `Engine` serves."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from jaxspec.engine.completion import Completion
from jaxspec.engine.sequence import Sequence, Update
from jaxspec.engine.streaming import Piece, PieceReader
from jaxspec.errors import EngineError


class RequestHandle:
    """A submitted request. Any thread or asyncio task may read it, wait for it or cancel it.

    Iterating, with `for` or `async for`, yields each `Piece` from the request's beginning. Leaving the
    loop does not cancel the request. `await request` gives what `result()` does.
    """

    def __init__(
        self,
        sequences: list[Sequence],
        cancel: Callable[[list[Sequence]], None],
        result: Callable[[list[Completion]], Any],
    ) -> None:
        self._sequences, self._cancel, self._result = sequences, cancel, result
        self._changed, self._updates = threading.Condition(), list[Update]()
        self._unfinished, self._error = len(sequences), list[BaseException]()
        self._wakers: set[Callable[[], Any]] = set()

    def done(self) -> bool:
        """Return whether the request has ended, in which case `result` does not wait."""
        return not self._unfinished or bool(self._error)

    def cancel(self) -> None:
        """End the request with the finish reason `"cancelled"`, unless it has ended. This does not wait."""
        self._cancel(self._sequences)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the `Completion`, or with `n` for the list of them.

        Raises:
            TimeoutError: The request has not ended after `timeout` seconds. It keeps running.
            EngineError: The engine has failed.
        """
        with self._changed:
            if not self._changed.wait_for(self.done, timeout):
                raise TimeoutError(f"The request has not ended after {timeout} seconds.")
        self._check()
        return self._result([x.completion for x in self._sequences if x.completion is not None])

    def __iter__(self) -> Iterator[Piece]:
        reader = PieceReader()
        for update in self._wait_for_updates():
            yield from reader.pieces(update)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        reader = PieceReader()
        async for update in self._await_updates():
            for piece in reader.pieces(update):
                yield piece

    def __await__(self) -> Generator[Any, None, Any]:
        async def wait() -> Any:
            async for _ in self._await_updates():
                pass
            return self.result()

        return wait().__await__()

    def _check(self) -> None:
        if self._error:
            cause = self._error[0]
            raise EngineError(f"The engine has failed: {cause!r}. Create a new Engine.") from cause

    def _after(self, seen: int) -> tuple[list[Update], bool]:
        with self._changed:
            return self._updates[seen:], self.done()

    def _wait_for_updates(self) -> Iterator[Update]:
        seen, done = 0, False
        while not done:
            with self._changed:
                while len(self._updates) == seen and not self.done():
                    self._changed.wait()
            updates, done = self._after(seen)
            seen += len(updates)
            yield from updates
        self._check()

    async def _await_updates(self) -> AsyncIterator[Update]:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop may have been closed
                loop.call_soon_threadsafe(changed.set)

        seen, done = 0, False
        self._wakers.add(wake)
        try:
            while not done:
                changed.clear()
                updates, done = self._after(seen)
                seen += len(updates)
                for update in updates:
                    yield update
                if not done:
                    await changed.wait()
        finally:
            self._wakers.discard(wake)
        self._check()

    def _publish(self, news: Update | BaseException) -> None:
        """Pass on an update or the engine's error. Only the engine's thread calls this."""
        with self._changed:
            if isinstance(news, Update):
                self._updates.append(news)
                self._unfinished -= news.completion is not None
            else:
                self._error.append(news)
            self._changed.notify_all()
        for wake in self._wakers.copy():
            wake()
