"""`stream`: the output of `generate`, a round at a time."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxspec.constraints.constraint import Constraint
from jaxspec.engine.calls import Call
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request, prompt_ids
from jaxspec.engine.sequence import Sequence as EngineSequence
from jaxspec.engine.sequence import Update
from jaxspec.plan import Tree
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.backends import warn_if_inexact
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.detokenizer import Detokenizer, Span, id_spans
from jaxspec.text.records import Prompt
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
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, repr=False)
    """The likeliest tokens in the place of each of `tokens`. None unless they were asked for."""
    sample: int = 0
    """With `n`, the index of the prompt's sample."""


def stream(
    target: Target,
    prompts: str | Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    sampling: Sampling | Sequence[Sampling | None] | None = None,
    seed: int | Sequence[int] | None = None,
    max_new_tokens: int | Sequence[int | None] | None = None,
    stop_ids: Iterable[Any] | None = None,
    stop_strings: str | Sequence[Any] = (),
    constraint: Constraint | Sequence[Constraint | None] | None = None,
    n: int | None = None,
    top_logprobs: int | None = None,
    trace: bool = False,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    batch: int | None = None,
) -> Iterator[Piece]:
    """Decode as `generate` does, but yield each round's output as soon as it is ready.

    The arguments are those of `generate`, except `progress`. A prompt's pieces join to exactly the
    `tokens` and `text` of its completion. Bad input raises in this call, but decoding happens as
    you iterate, a little ahead of you. You may stop iterating at any time.

    Example:
        >>> for piece in stream(target, "Why is the sky blue?", draft=draft, max_new_tokens=64):
        ...     print(piece.text, end="", flush=True)
    """
    if not (ids := prompt_ids(target, draft, prompts, chat_template, template_variables)):
        return iter(())
    options = max_new_tokens, sampling, backend, seed, stop_ids, stop_strings, n, top_logprobs
    request = Request(target, draft, ids, *options, constraint)
    call = Call.of(request, request.plan(request.slots(batch), tree, trace))
    warn_if_inexact(backend, target.spec)
    reader = PieceReader()
    return (piece for update in call.updates(interactive=True) for piece in reader.pieces(update))


class PieceReader:
    """Turns the scheduler's updates into pieces, one for each round of each sequence."""

    def __init__(self) -> None:
        self._outputs: dict[EngineSequence, _Output] = {}

    def pieces(self, update: Update, merged: bool = False) -> Iterator[Piece]:
        """Yield what is new in an update. With `merged`, all its rounds make one piece."""
        sequence, steps, completion = update
        output = self._outputs.pop(sequence, None) or _Output(sequence)
        if completion is None:
            self._outputs[sequence] = output
        ends, output.steps = sequence.ends[output.steps : steps], steps
        if completion is not None:
            ends[-1:] = [len(completion.tokens)]
        ends = ends[-1:] if merged else ends
        for index, end in enumerate(ends, 1):
            yield output.piece(end, completion if index == len(ends) else None)


class _Output:
    """Tracks how much of one sequence's output has been yielded."""

    def __init__(self, sequence: EngineSequence) -> None:
        self._sequence, self.steps, self._tokens, self._characters = sequence, 0, 0, 0
        self._text = Detokenizer(sequence.decoder) if sequence.decoder else None

    def piece(self, end: int, completion: Completion | None) -> Piece:
        """Return the output up to token `end`, holding back text that may begin a stop string."""
        sequence, settings = self._sequence, self._sequence.settings
        new, self._tokens = slice(self._tokens, end), end
        tokens, drafted = sequence.tokens[new], sequence.drafted[new]
        top = None if settings.top_logprobs is None else sequence.top_logprobs[new]
        rest = completion, sequence.logprobs[new], top, settings.sample
        if self._text is None:
            return Piece(settings.index, tokens, None, id_spans(tokens, drafted), *rest)
        self._text.add(tokens, drafted)
        held = 0
        if completion is not None:
            self._text.finish(completion.text or "")
        elif settings.stop_strings is not None:
            held = settings.stop_strings.partial_match(self._text.text)
        start, self._characters = self._characters, len(self._text.text) - held
        spans = self._text.spans(start, self._characters)
        return Piece(settings.index, tokens, "".join(span.text for span in spans), spans, *rest)
