"""Stop strings, which the host matches between calls of the compiled loop."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxspec.errors import PlanError
from jaxspec.text.detokenizer import Detokenizer, OutputDecoder
from jaxspec.text.tokenizer import Tokenizer


class StopMatch(NamedTuple):
    """Where a stop string ends an output."""

    tokens: int
    """The smallest number of output tokens whose text contains a stop string."""
    text: str
    """The text of those tokens, up to the start of the stop string."""


def listed_strings(strings: Any) -> list[Any]:
    """List the argument `stop_strings`, which is one string, any iterable of them, or None."""
    strings = strings.tolist() if hasattr(strings, "tolist") else strings
    if isinstance(strings, Iterable) and not isinstance(strings, str | bytes):
        return list(strings)
    return [] if strings is None else [strings]


def split_stops(tokenizer: Tokenizer, stops: Iterable[str]) -> tuple[list[int], list[str]]:
    """Split stops, as other tools list them, into the ids of special tokens and the other strings."""
    ids, strings = [], []
    for stop in filter(None, stops):
        tokens = tokenizer.encode(stop, add_special_tokens=False)
        if len(tokens) == 1 and tokenizer.decode(tokens) != tokenizer.decode(tokens, False):
            ids += tokens
        else:
            strings.append(stop)
    return ids, strings


class StopStrings:
    """Matches a request's stop strings against its outputs.

    The host checks an output only after several tokens, but finds the same end as a check after
    every token would.
    """

    def __init__(
        self, strings: list[Any], tokenizer: Tokenizer | None, min_new_tokens: int
    ) -> None:
        if tokenizer is None:
            raise PlanError("stop_strings needs a target with a tokenizer.json. Pass stop_ids.")
        self._strings, self._least = strings, min_new_tokens
        for string in self._strings:
            if not isinstance(string, str) or not string:
                raise PlanError(f"stop_strings holds {string!r}. Pass strings that are not empty.")
            try:
                ids = tokenizer.encode(string, add_special_tokens=False)
            except ValueError as error:
                raise PlanError(f"The stop string {string!r} is unusable: {error}") from None
            if tokenizer.decode(ids) != tokenizer.decode(ids, skip_special_tokens=False):
                raise PlanError(
                    f"The stop string {string!r} holds a special token, which the text never "
                    "shows. Pass that token's id in stop_ids."
                )

    def partial_match(self, text: str) -> int:
        """Count the characters at the end of `text` that may be the start of a stop string."""
        starts = (n for s in self._strings for n in range(1, len(s)) if text.endswith(s[:n]))
        return max(starts, default=0)

    def watcher(self, decoder: OutputDecoder) -> Callable[[list[int]], StopMatch | None]:
        """Return an incremental version of `find`, for one growing output.

        The function decodes only the new tokens, and calls `find` on the whole output only once the
        latest text contains a stop string.
        """
        text, seen = Detokenizer(decoder), 0
        longest = max(map(len, self._strings), default=0)

        def poll(tokens: list[int]) -> StopMatch | None:
            nonlocal seen
            start = max(len(text.text) - longest, 0)
            new, seen = tokens[seen:], len(tokens)
            text.add(new, [False] * len(new))
            tail = text.text[start:] + text.unsettled
            seems_done = any(string in tail for string in self._strings)
            return self.find(decoder, tokens) if seems_done else None

        return poll

    def find(self, decoder: OutputDecoder, tokens: list[int]) -> StopMatch | None:
        """Return the first stop string in an output, or None if there is none.

        A stop string counts only if it ends beyond the text of the first `min_new_tokens` tokens. A
        character that those tokens leave incomplete is not part of that text.
        """
        exempt = len(decoder.decode(tokens[: self._least]).rstrip("\ufffd"))

        def cut_text(count: int) -> str | None:
            text = decoder.decode(tokens[:count])
            starts = (text.find(s, max(exempt - len(s) + 1, 0)) for s in self._strings)
            start = min((start for start in starts if start >= 0), default=None)
            return None if start is None else text[:start]

        if cut_text(len(tokens)) is None:
            return None
        count = bisect.bisect_left(range(len(tokens)), True, key=lambda n: cut_text(n) is not None)
        return StopMatch(count, cut_text(count) or "")
