"""`stream`: the output of `generate`, a round at a time."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request, prompt_ids
from jaxspec.engine.scheduler import Scheduler, Update
from jaxspec.plan import Tree
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.backends import warn_if_inexact
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.detokenizer import Detokenizer, Span, id_spans
from jaxspec.text.prompts import Prompt
from jaxspec.text.stop_strings import StopStrings
from jaxspec.text.tokenizer import Tokenizer
from pallas_kernels import Kernels


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one round added to one prompt's output."""

    index: int
    """The prompt's."""
    tokens: list[int]
    text: str | None
    """It lags the tokens while a character is incomplete or a stop string may have begun. None if the
    model has no tokenizer."""
    spans: list[Span] = dataclasses.field(repr=False)
    """The text, or else the ids, in parts that were drafted or not."""
    completion: Completion | None = dataclasses.field(default=None, repr=False)
    """On a prompt's last piece, its whole result."""


def stream(
    target: Target,
    prompts: str | Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    sampling: Sampling | None = None,
    seed: int | Sequence[int] = 0,
    max_new_tokens: int | None = None,
    stop_ids: Iterable[int] | None = None,
    stop_strings: str | Sequence[str] = (),
    trace: bool = False,
    chat_template: bool = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    batch: int | None = None,
) -> Iterator[Piece]:
    """Like `generate`, with its arguments, but yield each round's output at once.

    A prompt's pieces join to exactly its `tokens` and `text`. Bad input raises here, and the work is
    done as you iterate, one round ahead of you. You may stop at any time.

    Example:
        >>> for piece in stream(target, "Why is the sky blue?", draft=draft, max_new_tokens=64):
        ...     print(piece.text, end="", flush=True)
    """
    if not (ids := prompt_ids(target, draft, prompts, chat_template, template_variables)):
        return iter(())
    request = Request(
        target, draft, ids, max_new_tokens, sampling, backend, seed, stop_ids, stop_strings
    )
    scheduler = Scheduler(request, request.plan(request.slots(batch), tree, trace))
    warn_if_inexact(backend, target.spec)
    return _pieces(scheduler, target.tokenizer)


class _Output:
    """How much of one prompt's output has been given out."""

    def __init__(self, tokenizer: Tokenizer | None, strings: StopStrings | None) -> None:
        self._text = Detokenizer(tokenizer) if tokenizer else None
        self._strings, self._tokens, self._characters = strings, 0, 0

    def piece(self, update: Update) -> Piece:
        tokens, drafted = (x[self._tokens :].tolist() for x in (update.tokens, update.drafted))
        self._tokens = len(update.tokens)
        if self._text is None:
            return Piece(update.prompt, tokens, None, id_spans(tokens, drafted), update.completion)
        self._text.add(tokens, drafted)
        held = 0
        if update.completion is not None:
            self._text.finish(update.completion.text or "")
        elif self._strings is not None:
            held = self._strings.begun(self._text.text)
        start, self._characters = self._characters, len(self._text.text) - held
        spans = self._text.spans(start, self._characters)
        return Piece(
            update.prompt, tokens, "".join(s.text for s in spans), spans, update.completion
        )


def _pieces(scheduler: Scheduler, tokenizer: Tokenizer | None) -> Iterator[Piece]:
    outputs: dict[int, _Output] = {}
    for update in scheduler.updates(stepping=True):
        output = outputs.pop(update.prompt, None) or _Output(tokenizer, scheduler.strings)
        if update.completion is None:
            outputs[update.prompt] = output
        piece = output.piece(update)
        if piece.tokens or piece.completion:
            yield piece
