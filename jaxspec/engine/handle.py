"""`RequestHandle`, the caller's side of a request, and the mailbox through which the engine reaches it."""

import asyncio
import contextlib
import math
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from jaxspec.engine.sequence import Update
from jaxspec.engine.streaming import Piece, PieceReader
from jaxspec.errors import EngineError


def check_no_failure(failure: BaseException | None) -> None:
    if failure is not None:
        raise EngineError(f"The engine has failed: {failure!r}. Create a new Engine.") from failure


class Mailbox:
    """The updates of a request's sequences. The engine's thread posts them, and any number may read."""

    def __init__(self, sequences: int) -> None:
        self._changed, self._updates = threading.Condition(), list[Update]()
        self._unfinished = sequences
        self._failure: BaseException | None = None
        self._wakers: set[Callable[[], None]] = set()

    def post(self, news: Update | BaseException) -> None:
        with self._changed:
            if isinstance(news, Update):
                self._updates.append(news)
                self._unfinished -= news.completion is not None
            else:
                self._failure = news
            self._changed.notify_all()
        for wake in self._wakers.copy():
            wake()

    def done(self) -> bool:
        return not self._unfinished or self._failure is not None

    def wait(self, timeout: float | None) -> None:
        with self._changed:
            if not self._changed.wait_for(self.done, None if timeout == math.inf else timeout):
                raise TimeoutError(f"The request has not ended after {timeout} seconds.")
        check_no_failure(self._failure)

    def _after(self, seen: int) -> tuple[list[Update], bool]:
        with self._changed:
            return self._updates[seen:], self.done()

    def __iter__(self) -> Iterator[Update]:
        seen, done = 0, False
        while not done:
            with self._changed:
                while len(self._updates) == seen and not self.done():
                    self._changed.wait()
            updates, done = self._after(seen)
            seen += len(updates)
            yield from updates
        check_no_failure(self._failure)

    async def __aiter__(self) -> AsyncIterator[Update]:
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
        check_no_failure(self._failure)


class RequestHandle:
    """A submitted request. Any thread or asyncio task may read it, wait for it or cancel it.

    Iterating, with `for` or `async for`, yields each `Piece` from the request's beginning. Leaving the
    loop does not cancel the request. `await request` gives what `result()` does.
    """

    def __init__(
        self, mailbox: Mailbox, cancel: Callable[[], None], result: Callable[[], Any]
    ) -> None:
        self._mailbox, self._cancel, self._result = mailbox, cancel, result

    def __repr__(self) -> str:
        return f"<RequestHandle, {'ended' if self.done() else 'not ended'}>"

    def done(self) -> bool:
        """Return whether the request has ended, in which case `result` does not wait."""
        return self._mailbox.done()

    def cancel(self) -> None:
        """End the request with the finish reason `"cancelled"`, unless it has ended. This does not wait."""
        self._cancel()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the `Completion`, or with `n` for the list of them.

        Raises:
            TimeoutError: The request has not ended after `timeout` seconds. It keeps running.
            EngineError: The engine has failed.
        """
        self._mailbox.wait(timeout)
        return self._result()

    def __iter__(self) -> Iterator[Piece]:
        reader = PieceReader()
        for update in self._mailbox:
            yield from reader.pieces(update)

    def __aiter__(self) -> AsyncIterator[Piece]:
        return read_pieces(self, merged=False)

    def __await__(self) -> Generator[Any, None, Any]:
        async def wait() -> Any:
            async for _ in self._mailbox:
                pass
            return self._result()

        return wait().__await__()


async def read_pieces(handle: RequestHandle, merged: bool) -> AsyncIterator[Piece]:
    """Yield a request's pieces. With `merged`, the rounds that arrive together make one piece."""
    reader = PieceReader()
    async for update in handle._mailbox:
        for piece in reader.pieces(update, merged):
            yield piece
