"""What `generate` returns, read off a finished state."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxspec.decoding.state import State
from jaxspec.loading.tokenizer import Tokenizer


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
    accepted_at: list[int] = dataclasses.field(repr=False)
    """In how many rounds the draft's token at depth 1, 2, ... went into the output."""
    timings: Timings = dataclasses.field(compare=False)
    rounds: list[Round] | None = dataclasses.field(default=None, repr=False)
    """Each round's tree, with `trace=True`."""


def _round(tokens: np.ndarray, parents: np.ndarray, accepted: np.ndarray) -> Round:
    live = tokens >= 0
    renumbered = np.cumsum(live) - 1
    return Round(
        tokens[live].tolist(), [-1, *renumbered[parents[live][1:]].tolist()], int(accepted)
    )


def read_completions(
    state: State, tokenizer: Tokenizer | None, timings: Timings
) -> list[Completion]:
    state = state.to_host()
    completions = []
    for row, (count, reason) in enumerate(
        zip(state.generated, state.finish_reasons(), strict=True)
    ):
        assert reason is not None
        new = slice(state.prompt_lengths[row], state.prompt_lengths[row] + count)
        tokens, rounds = state.tokens[row, new].tolist(), int(state.rounds[row])
        traces = (state.traced_tokens, state.traced_parents, state.traced_accepted)
        trace = map(_round, *(np.asarray(x[row, :rounds]) for x in traces))
        completions.append(
            Completion(
                tokens=tokens,
                text=tokenizer and tokenizer.decode(tokens[:-1] if reason == "stop" else tokens),
                logprobs=state.logprobs[row, new].tolist(),
                finish_reason=reason,
                accepted_length=(len(tokens) - 1) / rounds if rounds else 1.0,
                num_rounds=rounds,
                accepted_at=state.accepted_at[row].tolist(),
                timings=timings,
                rounds=list(trace) if state.plan.trace else None,
            )
        )
    return completions
