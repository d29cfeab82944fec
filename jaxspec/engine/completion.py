"""What `generate` returns, read off a finished state."""

import copy
import dataclasses
import itertools
from typing import Any, NamedTuple, Self

import numpy as np

from jaxspec.decoding.state import State
from jaxspec.display.html import completion_html, round_html
from jaxspec.text.detokenizer import Detokenizer, Span, id_spans
from jaxspec.text.stop_strings import StopMatch
from jaxspec.text.tokenizer import Tokenizer


class Timings(NamedTuple):
    """Seconds, for the whole call that made a completion."""

    compile: float
    prefill: float
    """The time to the first token."""
    decode: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Result:
    """It keeps a tokenizer to show its tokens with, but not as a field: the fields are plain values."""

    _tokenizer: dataclasses.InitVar[Tokenizer | None] = None

    def __post_init__(self, tokenizer: Tokenizer | None) -> None:
        vars(self)["_tokenizer"] = tokenizer

    @property
    def _decoder(self) -> Tokenizer | None:
        return vars(self)["_tokenizer"]

    def __copy__(self) -> Self:
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: Any) -> Self:
        fields = {
            f.name: copy.deepcopy(getattr(self, f.name), memo) for f in dataclasses.fields(self)
        }
        return dataclasses.replace(self, **fields)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result leaves its tokenizer behind, and then shows ids."""
        return vars(self) | {"_tokenizer": None}


@dataclasses.dataclass(frozen=True)
class Round(_Result):
    """One verify pass: its live nodes, with the anchor as node 0. A notebook draws the tree."""

    tokens: list[int]
    parents: list[int]
    """The anchor's is -1."""
    accepted: int
    """The draft tokens that the round put into the output."""
    path: list[int]
    """The anchor and the nodes of those tokens."""

    @property
    def texts(self) -> list[str]:
        """Each node's token as text, or as its id if the model has no tokenizer."""
        if self._decoder is None:
            return list(map(str, self.tokens))
        return [self._decoder.decode([token], skip_special_tokens=False) for token in self.tokens]

    def _repr_html_(self) -> str:
        return round_html(self.tokens, self.texts, self.parents, self.path)


@dataclasses.dataclass(frozen=True)
class Completion(_Result):
    """The output for one prompt. A notebook colours its text by who supplied each part."""

    tokens: list[int]
    """The new ids, a stop token included."""
    text: str | None
    """Their text, without a stop token or special tokens. None if the model has no tokenizer."""
    logprobs: list[float] = dataclasses.field(repr=False)
    """The target's log-probability of each token."""
    drafted: list[bool] = dataclasses.field(repr=False)
    """Whether the draft proposed each token."""
    finish_reason: str
    """`"stop"`, `"length"`, or `"error"` if the logits turned non-finite."""
    accepted_length: float
    """The mean tokens committed in a round, the target's own included. Plain decoding has 1."""
    num_rounds: int
    accepted_at: list[int] = dataclasses.field(repr=False)
    """In how many rounds the draft's token at depth 1, 2, ... went into the output."""
    timings: Timings = dataclasses.field(compare=False)
    rounds: list[Round] | None = dataclasses.field(default=None, repr=False)
    """Each round's tree, with `trace=True`."""

    @property
    def spans(self) -> list[Span]:
        """The text, or else the ids, in parts that were drafted or not."""
        if self._decoder is None or self.text is None:
            return id_spans(self.tokens, self.drafted)
        text = Detokenizer(self._decoder)
        text.add(self.tokens, self.drafted)
        text.finish(self.text)
        return text.spans()

    def _repr_html_(self) -> str:
        figures = (
            f"{len(self.tokens)} tokens in {self.num_rounds} rounds, accepted length "
            f"{self.accepted_length:.2f}, ended by {self.finish_reason}"
        )
        return completion_html(self.spans, figures)


def _live_nodes(tokens: np.ndarray, parents: np.ndarray) -> tuple[list[int], list[int]]:
    live = tokens >= 0
    renumbered = np.cumsum(live) - 1
    return tokens[live].tolist(), [-1, *renumbered[parents[live][1:]].tolist()]


def _path(tokens: list[int], parents: list[int], wanted: list[int]) -> list[int]:
    """The nodes that spell `wanted` from the anchor. Siblings may hold the same token."""
    paths = [[0]]
    for token in wanted:
        paths = [
            [*path, node]
            for path in paths
            for node, parent in enumerate(parents)
            if parent == path[-1] and tokens[node] == token
        ]
    return paths[0]


def _trace(state: State, row: int, output: list[int], tokenizer: Tokenizer | None) -> list[Round]:
    """The rounds that made a sequence's tokens. After a stop string a few more may have run."""
    rounds, known = [], 1
    for index in range(state.rounds[row]):
        if known < len(output):
            accepted = output[known : known + int(state.traced_accepted[row, index])]
            tree = _live_nodes(
                *(np.asarray(x[row, index]) for x in (state.traced_tokens, state.traced_parents))
            )
            rounds.append(Round(*tree, len(accepted), _path(*tree, accepted), _tokenizer=tokenizer))
            known += len(accepted) + 1
    return rounds


def _accepted_counts(drafted: list[bool]) -> list[int]:
    """Each round's accepted tokens. A round ends with a token of the target's, unless it is cut short."""
    ends = [index for index, flag in enumerate([*drafted, False]) if not flag]
    counts = [after - before - 1 for before, after in itertools.pairwise(ends)]
    return counts if counts[-1] else counts[:-1]


def read_completion(
    state: State, row: int, tokenizer: Tokenizer | None, timings: Timings, cut: StopMatch | None
) -> Completion:
    """From a state on the host in which this sequence has ended."""
    new, reason = state.output(row), state.finish_reason(row)
    assert reason is not None
    tokens, rounds = state.tokens[row, new].tolist(), int(state.rounds[row])
    drafted, committed = state.drafted[row, new].tolist(), int(state.picked[row]) - 1
    accepted_at = state.accepted_at[row].tolist()
    if cut:  # the rounds that ran past the stop string do not count
        counts = _accepted_counts(drafted)
        rounds, committed = len(counts), len(tokens) - 1
        accepted_at = [sum(count > depth for count in counts) for depth in range(state.plan.depth)]
    text = tokenizer.decode(tokens[:-1] if reason == "stop" else tokens) if tokenizer else None
    return Completion(
        tokens=tokens,
        text=cut.text if cut else text,
        logprobs=state.logprobs[row, new].tolist(),
        drafted=drafted,
        finish_reason="stop" if cut else reason,
        accepted_length=committed / rounds if rounds else 1.0,
        num_rounds=rounds,
        accepted_at=accepted_at,
        timings=timings,
        rounds=_trace(state, row, tokens, tokenizer) if state.plan.trace else None,
        _tokenizer=tokenizer,
    )
