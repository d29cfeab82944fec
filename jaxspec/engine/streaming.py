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
from jaxspec.text.detokenizer import Detokenizer, OutputDecoder, Span, id_spans
from jaxspec.text.records import Prompt
from jaxspec.text.stop_strings import StopStrings
from pallas_kernels import Kernels


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one round added to one prompt's output."""

    index: int
    """The index of the prompt."""
    tokens: list[int]
    text: str | None
    """The new text, or None if the model has no tokenizer.

    The text lags behind the tokens while a character is incomplete or a stop string may have begun.
    """
    spans: list[Span] = dataclasses.field(repr=False)
    """The text, split into drafted and undrafted parts. Without a tokenizer it shows ids."""
    completion: Completion | None = dataclasses.field(default=None, repr=False)
    """The prompt's whole result on its last piece, and otherwise None."""
    logprobs: list[float] | None = dataclasses.field(default=None, repr=False, compare=False)
    """The log-probability of each of `tokens`. None only in a piece that an earlier version pickled."""


def stream(
    target: Target,
    prompts: str | Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    sampling: Sampling | None = None,
    seed: int | Sequence[int] | None = None,
    max_new_tokens: int | Sequence[int | None] | None = None,
    stop_ids: Iterable[int] | None = None,
    stop_strings: str | Sequence[str] = (),
    trace: bool = False,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    batch: int | None = None,
) -> Iterator[Piece]:
    """Decode as `generate` does, but yield each round's output as soon as it is ready.

    The arguments are those of `generate`, except `progress`. A prompt's pieces join to exactly the
    `tokens` and `text` of its completion. Bad input raises in this call, but decoding happens as
    you iterate, one round ahead of you. You may stop iterating at any time.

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
    return _pieces(scheduler)


class _Output:
    """Tracks how much of one prompt's output has been yielded."""

    def __init__(self, decoder: OutputDecoder | None, strings: StopStrings | None) -> None:
        self._text = Detokenizer(decoder) if decoder else None
        self._strings, self._tokens, self._characters = strings, 0, 0

    def piece(self, update: Update) -> Piece:
        """Return what is new in `update`, holding back text that may begin a stop string."""
        arrays = update.tokens, update.logprobs, update.drafted
        tokens, logprobs, drafted = (x[self._tokens :].tolist() for x in arrays)
        self._tokens = len(update.tokens)
        if self._text is None:
            spans = id_spans(tokens, drafted)
            return Piece(update.prompt, tokens, None, spans, update.completion, logprobs)
        self._text.add(tokens, drafted)
        held = 0
        if update.completion is not None:
            self._text.finish(update.completion.text or "")
        elif self._strings is not None:
            held = self._strings.partial_match(self._text.text)
        start, self._characters = self._characters, len(self._text.text) - held
        spans = self._text.spans(start, self._characters)
        text = "".join(span.text for span in spans)
        return Piece(update.prompt, tokens, text, spans, update.completion, logprobs)


def _pieces(scheduler: Scheduler) -> Iterator[Piece]:
    outputs: dict[int, _Output] = {}
    for update in scheduler.updates(stepping=True):
        output = outputs.pop(update.prompt, None) or _Output(update.decoder, scheduler.strings)
        if update.completion is None:
            outputs[update.prompt] = output
        piece = output.piece(update)
        if piece.tokens or piece.completion:
            yield piece
