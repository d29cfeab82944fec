"""Text that grows with its tokens, and who supplied each part of it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.text.tokenizer import Tokenizer


class Span(NamedTuple):
    text: str
    drafted: bool
    """Whether the draft proposed it. If not, the target supplied it."""


class Detokenizer:
    """The part of a text that no later token can change. Each addition decodes only a short window."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text, self._drafted = "", list[bool]()
        self._tokenizer, self._window = tokenizer, list[int]()
        self._settled, self._latest = 0, False

    def add(self, tokens: Sequence[int], drafted: Sequence[bool]) -> None:
        for flag, run in itertools.groupby(zip(tokens, drafted, strict=True), key=lambda x: x[1]):
            self._window += [token for token, _ in run]
            self._latest = flag
            self._settle()

    def _settle(self) -> None:
        # The window begins with settled tokens, since a decoder may drop a text's first space.
        window = self._window
        whole = self._tokenizer.decode(window)
        if whole.endswith("\ufffd") or self._tokenizer.ends_in_bytes(window):
            return
        if new := self._new(whole):
            self.text += new
            self._drafted += [self._latest] * len(new)
            del window[: self._settled]
            self._settled = len(window)

    @property
    def unsettled(self) -> str:
        """What follows `text` for now."""
        return self._new(self._tokenizer.decode(self._window))

    def _new(self, whole: str) -> str:
        return whole[len(self._tokenizer.decode(self._window[: self._settled])) :]

    def finish(self, text: str) -> None:
        """Take the final text, which may end earlier or later than the settled one."""
        self.text = text
        self._drafted += [self._latest] * (len(text) - len(self._drafted))

    def spans(self, start: int = 0, end: int | None = None) -> list[Span]:
        characters = zip(self.text[start:end], self._drafted[start:end], strict=False)
        runs = itertools.groupby(characters, key=lambda x: x[1])
        return [Span("".join(character for character, _ in run), flag) for flag, run in runs]


def id_spans(tokens: Sequence[int], drafted: Sequence[bool]) -> list[Span]:
    """For a model with no tokenizer."""
    return [Span(f"{token} ", flag) for token, flag in zip(tokens, drafted, strict=True)]
