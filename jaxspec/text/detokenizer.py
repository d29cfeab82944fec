"""Incremental detokenisation, which also tracks which characters the draft proposed."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.text.tokenizer import Tokenizer


class Span(NamedTuple):
    """A run of text that came wholly from the draft or wholly from the target."""

    text: str
    drafted: bool
    """Whether the draft proposed the text. If not, the target produced it."""


class OutputDecoder:
    """Decodes an output as the continuation of its prompt.

    A token's text can depend on whether any text precedes it: SentencePiece drops the leading space
    of the first. So the output is decoded after the prompt's last token that is text on its own.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = list(itertools.islice(filter(self._is_text, reversed(prompt)), 1))
        self._skipped = len(tokenizer.decode(self._context))

    def _is_text(self, token: int) -> bool:
        """Whether a token is neither special, nor a byte, nor a part of a character."""
        tokenizer = self._tokenizer
        text = tokenizer.decode([token, token])
        return bool(text) and "\ufffd" not in text and token not in tokenizer.byte_ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode([*self._context, *ids], skip_special_tokens)[self._skipped :]

    def ends_in_bytes(self, ids: Sequence[int]) -> bool:
        """Return whether the text of `ids` ends in byte-fallback tokens.

        Such text is not final, because one more byte can make the whole run of bytes invalid UTF-8.
        """
        if not (byte_ids := self._tokenizer.byte_ids):
            return False
        visible = (token for token in reversed(ids) if token in byte_ids or self.decode([token]))
        return next(visible, None) in byte_ids


class Detokenizer:
    """Decodes a growing list of tokens, a short window at a time.

    `text` holds the settled text, which no later token can change. The window begins with a few
    settled tokens as context, because a decoder may drop the leading space of what it decodes.
    """

    def __init__(self, decoder: OutputDecoder) -> None:
        self.text, self._drafted = "", list[bool]()
        self._decoder, self._window = decoder, list[int]()
        self._settled, self._latest = 0, False

    def add(self, tokens: Sequence[int], drafted: Sequence[bool]) -> None:
        """Append tokens, with a flag for each that says whether it was drafted."""
        for flag, run in itertools.groupby(zip(tokens, drafted, strict=True), key=lambda x: x[1]):
            self._window += [token for token, _ in run]
            self._latest = flag
            self._settle()

    def _settle(self) -> None:
        """Move the window's new text into `text`, unless its last character may still change."""
        window = self._window
        whole = self._decoder.decode(window)
        if whole.endswith("\ufffd") or self._decoder.ends_in_bytes(window):
            return
        if new := self._after_settled(whole):
            self.text += new
            self._drafted += [self._latest] * len(new)
            del window[: self._settled]
            self._settled = len(window)

    @property
    def unsettled(self) -> str:
        """The text that follows `text` so far, which later tokens may still change."""
        return self._after_settled(self._decoder.decode(self._window))

    def _after_settled(self, whole: str) -> str:
        return whole[len(self._decoder.decode(self._window[: self._settled])) :]

    def finish(self, text: str) -> None:
        """Replace `text` with the final text, which may be shorter or longer."""
        self.text = text
        self._drafted += [self._latest] * (len(text) - len(self._drafted))

    def spans(self, start: int = 0, end: int | None = None) -> list[Span]:
        """Split `text[start:end]` into drafted and undrafted runs."""
        characters = zip(self.text[start:end], self._drafted[start:end], strict=False)
        runs = itertools.groupby(characters, key=lambda x: x[1])
        return [Span("".join(character for character, _ in run), flag) for flag, run in runs]


def id_spans(tokens: Sequence[int], drafted: Sequence[bool]) -> list[Span]:
    """Make a span of each token's id, to display the output of a model that has no tokenizer."""
    return [Span(f"{token} ", flag) for token, flag in zip(tokens, drafted, strict=True)]
