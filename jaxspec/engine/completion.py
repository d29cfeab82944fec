"""`Completion`, the result of `generate`, and the rounds that it records."""

import copy
import dataclasses
import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np

from jaxspec.display.html import completion_html, round_html
from jaxspec.text.detokenizer import Detokenizer, OutputDecoder, Span, id_spans


class Timings(NamedTuple):
    """The seconds spent in each phase, for the whole call that produced a completion.

    From an `Engine`, they are the request's own, and `prefill` includes its wait for a slot.
    """

    compile: float
    prefill: float
    """The time to the first token. Prompts that wait for a slot are prefilled during `decode`."""
    decode: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Result:
    """A base class for results that display their tokens as text.

    The output's decoder is stored outside the dataclass fields, so that those are all plain values.
    It has the name `_tokenizer`, as in the pickles of every release.
    """

    _tokenizer: dataclasses.InitVar[OutputDecoder | None] = None

    def __post_init__(self, tokenizer: OutputDecoder | None) -> None:
        vars(self)["_tokenizer"] = tokenizer

    @property
    def _decoder(self) -> OutputDecoder | None:
        return vars(self)["_tokenizer"]

    def _spelt(self, token: int) -> str:
        """Return one token's text, special or not, or its id if there is no tokenizer."""
        if self._decoder is None:
            return str(token)
        return self._decoder.decode([token], skip_special_tokens=False)

    def __copy__(self) -> Self:
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: Any) -> Self:
        names = (field.name for field in dataclasses.fields(self))
        fields = {name: copy.deepcopy(getattr(self, name), memo) for name in names}
        return dataclasses.replace(self, **fields)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the tokenizer out of a pickle. The unpickled result displays token ids."""
        return vars(self) | {"_tokenizer": None}


@dataclasses.dataclass(frozen=True)
class Round(_Result):
    """The tree that one round verified, with the anchor as node 0. A notebook draws it.

    Unused nodes are left out.
    """

    tokens: list[int]
    parents: list[int]
    """Each node's parent, with -1 for the anchor."""
    accepted: int
    """How many draft tokens the round put into the output."""
    path: list[int]
    """The accepted path: the anchor, followed by the nodes of the accepted tokens."""
    position: int | None = dataclasses.field(default=None, compare=False)
    """The index in the completion's `tokens` of the round's first new token.

    Like the next three, it is None only in an earlier version's pickle.
    """
    draft_probabilities: list[float | None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    """The draft's probability of each node's token after its parent, or None if the draft gives none."""
    target_probabilities: list[float | None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    """The target's probability of the same, before any sampling setting. The anchor has None."""
    target_ranks: list[int | None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    """The token's place among the target's tokens, where the likeliest has 1."""

    @property
    def texts(self) -> list[str]:
        """Each node's token as text, or as its id if the model has no tokenizer."""
        return [self._spelt(token) for token in self.tokens]

    def _notes(self) -> list[str]:
        """Describe each node, for the pictures to show on hover."""
        notes = [
            f"{text!r}, id {token}" for text, token in zip(self.texts, self.tokens, strict=True)
        ]
        if self.draft_probabilities and self.target_probabilities and self.target_ranks:
            for node in range(1, len(notes)):
                if (draft := self.draft_probabilities[node]) is not None:
                    notes[node] += f", draft {draft:.3g}"
                target = self.target_probabilities[node]
                notes[node] += (
                    f", target {math.nan if target is None else target:.3g} (rank {self.target_ranks[node]})"
                )
        return notes

    def _repr_html_(self) -> str:
        return round_html(self.texts, self._notes(), self.parents, self.path)


@dataclasses.dataclass(frozen=True)
class Completion(_Result):
    """The output for one prompt. A notebook colours its text to show which parts were drafted."""

    tokens: list[int]
    """The ids of the new tokens, including the stop token if there is one."""
    text: str | None
    """The new text, without the stop token or special tokens. None if there is no tokenizer."""
    logprobs: list[float] = dataclasses.field(repr=False)
    """The target's log-probability of each token."""
    drafted: list[bool] = dataclasses.field(repr=False)
    """Whether the draft proposed each token."""
    finish_reason: str
    """`"stop"`, `"length"`, `"cancelled"`, or `"error"` if the logits became non-finite."""
    accepted_length: float
    """The mean number of tokens per round, the bonus token included. Plain decoding has 1."""
    num_rounds: int
    accepted_at: list[int] = dataclasses.field(repr=False)
    """For depth 1, 2 and so on, the number of rounds that accepted a draft token at that depth."""
    timings: Timings = dataclasses.field(compare=False)
    rounds: list[Round] | None = dataclasses.field(default=None, repr=False)
    """Each round's tree with `trace=True`, and otherwise None."""
    seed: int | None = dataclasses.field(default=None, compare=False)
    """The seed that gives this result when the prompt runs alone."""
    prompt_tokens: int | None = dataclasses.field(default=None, compare=False)
    """The prompt's length. Like `seed` and the next two, it is None only in an earlier version's pickle."""
    cached_tokens: int | None = dataclasses.field(default=None, compare=False)
    """How many of the prompt's tokens came from the prefix cache."""
    sampling_logprobs: list[float] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    """Each token's log-probability under the distribution that was sampled, after every setting."""
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, repr=False)
    """For each token, the likeliest tokens in its place, likeliest first. None unless asked for."""

    @property
    def spans(self) -> list[Span]:
        """The text, split into drafted and undrafted parts. Without a tokenizer it shows ids."""
        if self._decoder is None or self.text is None:
            return id_spans(self.tokens, self.drafted)
        text = Detokenizer(self._decoder)
        text.add(self.tokens, self.drafted)
        text.finish(self.text)
        return text.spans()

    def _repr_html_(self) -> str:
        counts = f"{len(self.tokens)} tokens in {self.num_rounds} rounds"
        accepted = f"accepted length {self.accepted_length:.2f}"
        figures = f"{counts}, {accepted}, ended by {self.finish_reason}"
        if not self.rounds or self.rounds[0].position is None:
            return completion_html([(*span, "") for span in self.spans], figures)
        return completion_html(
            list(zip(self._token_texts(), self.drafted, self._notes(), strict=True)), figures
        )

    def _token_texts(self) -> list[str]:
        """Split the text by token. A character of several tokens goes to the last of them."""
        if self._decoder is None or self.text is None:
            return [span.text for span in id_spans(self.tokens, self.drafted)]
        text, ends = Detokenizer(self._decoder), [0]
        for token in self.tokens:
            text.add([token], [False])
            ends.append(len(text.text))
        ends[-1] = len(self.text)
        return [self.text[start:end] for start, end in itertools.pairwise(ends)]

    def _notes(self) -> list[str]:
        """Describe each token, with what the draft proposed in its place."""
        notes = [f"target {math.exp(logprob):.3g}" for logprob in self.logprobs]
        for round in self.rounds or ():
            nodes = round._notes()
            for position, parent in zip(
                range(round.position or 0, len(notes)), round.path, strict=False
            ):
                for node in (node for node, x in enumerate(round.parents) if x == parent):
                    notes[position] += (
                        f"\n{'accepted' if node in round.path else 'rejected'} {nodes[node]}"
                    )
        return notes


def _path(tokens: list[int], parents: list[int], wanted: list[int]) -> list[int]:
    """Find a path from the anchor whose nodes hold the `wanted` tokens.

    Siblings may hold the same token, so the search follows every match.
    """
    paths = [[0]]
    for token in wanted:
        paths = [
            [*path, node]
            for path in paths
            for node, parent in enumerate(parents)
            if parent == path[-1] and tokens[node] == token
        ]
    return paths[0]


def traced_round(
    record: dict[str, np.ndarray], position: int, decoder: OutputDecoder | None
) -> Round:
    """Build a `Round` from its record, without the unused nodes."""
    live = record["tree_tokens"] >= 0
    renumbered = np.cumsum(live) - 1
    tokens = record["tree_tokens"][live].tolist()
    parents = [-1, *renumbered[record["tree_parents"][live][1:]].tolist()]
    accepted = record["tokens"][: record["accepted"]].tolist()

    def of_proposals(values: np.ndarray) -> list[Any]:
        return [None, *(None if math.isnan(x) else x for x in values[live][1:].tolist())]

    return Round(
        tokens,
        parents,
        len(accepted),
        _path(tokens, parents, accepted),
        position,
        of_proposals(np.exp(record["proposal_logprobs"].astype(float))),
        of_proposals(np.exp(record["target_logprobs"].astype(float))),
        of_proposals(record["target_ranks"]),
        _tokenizer=decoder,
    )
