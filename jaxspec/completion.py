"""What `generate` returns, read off a finished state."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxspec.decoding.state import State
from jaxspec.loading.tokenizer import Tokenizer
from jaxspec.stop_strings import Cut


class Timings(NamedTuple):
    """Seconds, for the whole call that made a completion."""

    compile: float
    prefill: float
    """The time to the first token."""
    decode: float


class Round(NamedTuple):
    """One verify pass: its live nodes, with the anchor as node 0."""

    tokens: list[int]
    parents: list[int]
    """The anchor's is -1."""
    accepted: int
    """The draft tokens that the round put into the output."""


@dataclasses.dataclass(frozen=True)
class Completion:
    """The output for one prompt."""

    tokens: list[int]
    """The new ids, a stop token included."""
    text: str | None
    """Their text, without a stop token or special tokens. None if the model has no tokenizer."""
    logprobs: list[float] = dataclasses.field(repr=False)
    """The target's log-probability of each token."""
    finish_reason: str
    """`"stop"`, `"length"`, or `"error"` if the logits turned non-finite."""
    accepted_length: float
    """The mean tokens committed in a round, the target's own included. Plain decoding has 1."""
    num_rounds: int
    """With stop strings, this and the other counts include the few rounds that ran past one."""
    accepted_at: list[int] = dataclasses.field(repr=False)
    """In how many rounds the draft's token at depth 1, 2, ... went into the output."""
    timings: Timings = dataclasses.field(compare=False)
    rounds: list[Round] | None = dataclasses.field(default=None, repr=False)
    """Each round's tree, with `trace=True`."""


def _live_nodes(tokens: np.ndarray, parents: np.ndarray) -> tuple[list[int], list[int]]:
    live = tokens >= 0
    renumbered = np.cumsum(live) - 1
    return tokens[live].tolist(), [-1, *renumbered[parents[live][1:]].tolist()]


def _trace(state: State, row: int, tokens: int) -> list[Round]:
    """The rounds that made a sequence's tokens. After a stop string a few more may have run."""
    rounds, left = [], tokens - 1
    for index in range(state.rounds[row]):
        if left > 0:
            accepted = min(int(state.traced_accepted[row, index]), left)
            tree = (np.asarray(x[row, index]) for x in (state.traced_tokens, state.traced_parents))
            rounds.append(Round(*_live_nodes(*tree), accepted))
            left -= accepted + 1
    return rounds


def read_completions(
    state: State, tokenizer: Tokenizer | None, timings: Timings, cuts: Mapping[int, Cut]
) -> list[Completion]:
    state = state.to_host()
    completions = []
    for row, reason in enumerate(state.finish_reasons()):
        assert reason is not None
        new = state.output(row)
        tokens, rounds = state.tokens[row, new].tolist(), int(state.rounds[row])
        text = tokenizer.decode(tokens[:-1] if reason == "stop" else tokens) if tokenizer else None
        completions.append(
            Completion(
                tokens=tokens,
                text=cuts[row].text if row in cuts else text,
                logprobs=state.logprobs[row, new].tolist(),
                finish_reason="stop" if row in cuts else reason,
                accepted_length=(int(state.picked[row]) - 1) / rounds if rounds else 1.0,
                num_rounds=rounds,
                accepted_at=state.accepted_at[row].tolist(),
                timings=timings,
                rounds=_trace(state, row, len(tokens)) if state.plan.trace else None,
            )
        )
    return completions
