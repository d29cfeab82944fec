"""Stop strings, matched on the host between stretches of the compiled loop."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxspec.errors import PlanError
from jaxspec.text.detokenizer import Detokenizer
from jaxspec.text.tokenizer import Tokenizer

POLL_INTERVAL = 8
"""The rounds between two looks at the text."""


class StopMatch(NamedTuple):
    tokens: int
    """The fewest tokens whose text holds a stop string."""
    text: str
    """Their text, up to that string."""


class StopStrings:
    """Finds where the output would have ended had the text been read after every token."""

    def __init__(
        self, strings: str | Iterable[str], tokenizer: Tokenizer | None, min_new_tokens: int
    ) -> None:
        if tokenizer is None:
            raise PlanError("stop_strings needs a target with a tokenizer.json. Pass stop_ids.")
        self._strings: list[Any] = (
            list(strings) if isinstance(strings, list | tuple | set) else [strings]
        )
        self._tokenizer, self._least = tokenizer, min_new_tokens
        for string in self._strings:
            if not isinstance(string, str) or not string:
                raise PlanError(f"stop_strings holds {string!r}. Pass strings that are not empty.")
            ids = tokenizer.encode(string, add_special_tokens=False)
            if tokenizer.decode(ids) != tokenizer.decode(ids, skip_special_tokens=False):
                raise PlanError(
                    f"The stop string {string!r} holds a special token, which the text never shows. "
                    "Pass that token's id in stop_ids."
                )

    def begun(self, text: str) -> int:
        """How many of a text's last characters may be the start of a stop string."""
        starts = (n for s in self._strings for n in range(1, len(s)) if text.endswith(s[:n]))
        return max(starts, default=0)

    def watcher(self) -> Callable[[np.ndarray], StopMatch | None]:
        """`find` for one growing output. It reads the whole text only where its end shows a string."""
        text, known = Detokenizer(self._tokenizer), 0
        longest = max(map(len, self._strings), default=0)

        def look(tokens: np.ndarray) -> StopMatch | None:
            nonlocal known
            start = max(len(text.text) - longest, 0)
            new, known = tokens[known:].tolist(), len(tokens)
            text.add(new, [False] * len(new))
            end = text.text[start:] + text.unsettled
            return self.find(tokens.tolist()) if any(s in end for s in self._strings) else None

        return look

    def find(self, tokens: list[int]) -> StopMatch | None:
        # A string counts only if it ends after the minimum length, and so after a whole character.
        exempt = len(self._tokenizer.decode(tokens[: self._least]).rstrip("\ufffd"))

        def before(count: int) -> str | None:
            text = self._tokenizer.decode(tokens[:count])
            starts = (text.find(s, max(exempt - len(s) + 1, 0)) for s in self._strings)
            start = min((start for start in starts if start >= 0), default=None)
            return None if start is None else text[:start]

        if before(len(tokens)) is None:
            return None
        count = bisect.bisect_left(range(len(tokens)), True, key=lambda n: before(n) is not None)
        return StopMatch(count, before(count) or "")
