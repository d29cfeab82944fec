"""`Completion`, the result of `generate`, and how it is read from a finished state."""

import copy
import dataclasses
import itertools
from typing import Any, NamedTuple, Self

import numpy as np

from jaxspec.decoding.state import State
from jaxspec.display.html import completion_html, round_html
from jaxspec.text.detokenizer import Detokenizer, OutputDecoder, Span, id_spans
from jaxspec.text.stop_strings import StopMatch


class Timings(NamedTuple):
    """The seconds spent in each phase, for the whole call that produced a completion."""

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
    """`"stop"`, `"length"`, or `"error"` if the logits became non-finite."""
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
    """The prompt's length. This and `seed` are None only in a result that an earlier version pickled."""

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
        return completion_html(self.spans, f"{counts}, {accepted}, ended by {self.finish_reason}")


def _live_nodes(tokens: np.ndarray, parents: np.ndarray) -> tuple[list[int], list[int]]:
    """Drop a traced tree's unused nodes, and return the tokens and the renumbered parents."""
    live = tokens >= 0
    renumbered = np.cumsum(live) - 1
    return tokens[live].tolist(), [-1, *renumbered[parents[live][1:]].tolist()]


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


def _trace(state: State, row: int, output: list[int], decoder: OutputDecoder | None) -> list[Round]:
    """Rebuild the rounds that produced `output`, leaving out any that ran past a stop string."""
    rounds, start = [], 1
    for index in range(state.rounds[row]):
        if start < len(output):
            accepted = output[start : start + int(state.traced_accepted[row, index])]
            tokens, parents = state.traced_tokens[row, index], state.traced_parents[row, index]
            tree = _live_nodes(np.asarray(tokens), np.asarray(parents))
            rounds.append(Round(*tree, len(accepted), _path(*tree, accepted), _tokenizer=decoder))
            start += len(accepted) + 1
    return rounds


def _accepted_counts(drafted: list[bool]) -> list[int]:
    """Recover the number of draft tokens that each round accepted from the `drafted` flags.

    Every round ends with a bonus token, which is not drafted, except a last round that was cut
    short.
    """
    ends = [index for index, flag in enumerate([*drafted, False]) if not flag]
    counts = [after - before - 1 for before, after in itertools.pairwise(ends)]
    return counts if counts[-1] else counts[:-1]


def read_completion(
    state: State,
    row: int,
    decoder: OutputDecoder | None,
    timings: Timings,
    match: StopMatch | None,
    seed: int,
) -> Completion:
    """Build the `Completion` of the finished sequence in `row`, from a state on the host.

    `match` is the stop string that ended the sequence, if one did.
    """
    new, reason = state.output(row), state.finish_reason(row)
    assert reason is not None
    tokens, rounds = state.tokens[row, new].tolist(), int(state.rounds[row])
    drafted, committed = state.drafted[row, new].tolist(), int(state.picked[row]) - 1
    accepted_at = state.accepted_at[row].tolist()
    if match:  # the rounds that ran past the stop string do not count
        counts = _accepted_counts(drafted)
        rounds, committed = len(counts), len(tokens) - 1
        accepted_at = [sum(count > depth for count in counts) for depth in range(state.plan.depth)]
    text = decoder.decode(tokens[:-1] if reason == "stop" else tokens) if decoder else None
    return Completion(
        tokens=tokens,
        text=match.text if match else text,
        logprobs=state.logprobs[row, new].tolist(),
        drafted=drafted,
        finish_reason="stop" if match else reason,
        accepted_length=committed / rounds if rounds else 1.0,
        num_rounds=rounds,
        accepted_at=accepted_at,
        timings=timings,
        rounds=_trace(state, row, tokens, decoder) if state.plan.trace else None,
        seed=seed,
        prompt_tokens=int(state.prompt_lengths[row]),
        _tokenizer=decoder,
    )
