"""One sequence in the scheduler: its settings, and its output as the device reports it."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from jaxspec.constraints.token_automaton import TokenAutomaton
from jaxspec.decoding.loop import FORCED
from jaxspec.engine.completion import Completion, Round, Timings, traced_round
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.stop_strings import StopStrings
from jaxspec.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Settings:
    """What to decode for one sequence. Every value has been checked."""

    prompt: list[int]
    budget: int
    sampling: Sampling | None = None
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: StopStrings | None = None
    top_logprobs: int | None = None
    trace: bool = False
    forced: list[int] | None = None
    """For scoring, the tokens that the sequence must take."""
    has_siblings: bool = False
    """Whether other sequences of the request have the same prompt."""
    index: int = 0
    """The prompt's index in its request."""
    sample: int = 0
    automaton: TokenAutomaton | None = None
    """The constraint, which begins in `start_state`."""
    start_state: int = 0

    @property
    def extras(self) -> frozenset[str]:
        """The `EXTRAS` that the sequence's rounds must have."""
        return frozenset(["constrained"] * bool(self.automaton) + ["trace"] * self.trace)

    @property
    def rule(self) -> str:
        if self.forced is not None:
            return FORCED
        return "shared" if self.sampling is None else self.sampling.rule

    @property
    def is_plain_greedy(self) -> bool:
        """Whether the sequence can run on a cache that is planned without the sampler's arrays."""
        is_free = self.forced is None and self.automaton is None
        return self.sampling is None and is_free and not self.top_logprobs


class Update(NamedTuple):
    """A sequence's progress. Its lists are final up to `steps` entries of `Sequence.ends`."""

    sequence: "Sequence"
    steps: int
    completion: Completion | None


class Sequence:
    """A sequence's output so far. Only the scheduler's thread changes it, and only by extending it."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer | None, depth: int, is_watched: bool = False
    ) -> None:
        self.is_watched = is_watched
        """Whether somebody may read the output as it comes."""
        self.settings, self.prompt = settings, np.array(settings.prompt, np.int32)
        self.decoder = OutputDecoder(tokenizer, settings.prompt) if tokenizer else None
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.sampling_logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.drafted: list[bool] = []
        self.ends: list[int] = []
        """The number of tokens after the first one, and then after each round."""
        self.completion: Completion | None = None
        self.cached_tokens = self.malformed = 0
        self.was_preempted = False
        self.rounds_in_flight = self.tokens_in_flight = 0
        """The rounds that have been sent and not reported yet, and the most tokens that they can add."""
        self._depth, self._accepted, self._rounds = depth, list[int](), list[Round]()
        strings, decoder = settings.stop_strings, self.decoder
        self._find_stop = strings.watcher(decoder) if strings and decoder else None
        self._created, self._first_token_at = time.perf_counter(), 0.0

    @property
    def length(self) -> int:
        """The tokens that are known to be in the KV cache, once the sequence runs."""
        return len(self.prompt) + max(len(self.tokens) - 1, 0)

    @property
    def final_length(self) -> int:
        """The most tokens that the KV cache will hold. The last new token never enters it."""
        return len(self.prompt) + self.settings.budget - 1

    @property
    def rounds_left(self) -> int:
        """The most rounds that the sequence may still need, beyond those in flight."""
        return self.final_length - self.length - self.rounds_in_flight

    def extend(self, records: dict[str, np.ndarray], top: np.ndarray | None) -> Update:
        """Add the sequence's rows of a log. Each of `records` has an entry for each round."""
        steps, before = int(records["active"].sum()), len(self.tokens)
        self._first_token_at = self._first_token_at or time.perf_counter()
        records = {name: x[:steps] for name, x in records.items()}
        counts, column = records["count"], np.arange(records["tokens"].shape[1])[None]
        new = column < counts[:, None]
        self.tokens += records["tokens"][new].tolist()
        self.logprobs += records["logprobs"][new].tolist()
        self.sampling_logprobs += records["sampling_logprobs"][new].tolist()
        self.drafted += (column < records["accepted"][:, None])[new].tolist()
        self.ends += (before + counts.cumsum()).tolist()
        self._accepted += records["accepted"].tolist()
        self.malformed += int(records["malformed"].sum())
        if (wanted := self.settings.top_logprobs) is not None:
            self.top_logprobs += _likeliest(top, new, wanted)
        if self.settings.trace and before:
            self._trace(records, before)

        if self._find_stop and (match := self._find_stop(self.tokens)):
            self._cut(match.tokens)
            return self.finish("stop", match.text)
        if self.tokens and self.tokens[-1] in self.settings.stop_ids:
            return self.finish("stop")
        if len(self.tokens) == self.settings.budget:
            return self.finish("length")
        return (
            self.finish("error") if records["failed"].any() else Update(self, len(self.ends), None)
        )

    def _trace(self, records: dict[str, np.ndarray], start: int) -> None:
        for index, count in enumerate(records["count"].tolist()):
            if count:
                record = {name: x[index] for name, x in records.items()}
                self._rounds.append(traced_round(record, start, self.decoder))
            start += count

    def _cut(self, count: int) -> None:
        """End the output after `count` tokens. The rounds that ran past a stop string do not count."""
        del self.tokens[count:], self.drafted[count:]
        del self.logprobs[count:], self.sampling_logprobs[count:], self.top_logprobs[count:]
        step = next(index for index, end in enumerate(self.ends) if end >= count)
        self.ends[step:] = [count]
        del self._accepted[step + 1 :], self._rounds[step:]
        if step:
            self._accepted[step] = kept = min(self._accepted[step], count - self.ends[step - 1])
            if self._rounds:
                last = self._rounds[-1]
                self._rounds[-1] = dataclasses.replace(
                    last, accepted=kept, path=last.path[: kept + 1]
                )

    def finish(self, reason: str, text: str | None = None) -> Update:
        """End the sequence, and build its `Completion`."""
        tokens, accepted, now = self.tokens, self._accepted[1:], time.perf_counter()
        if text is None and self.decoder is not None:
            text = self.decoder.decode(tokens[:-1] if reason == "stop" else tokens)
        first_token_at = self._first_token_at or now
        self.completion = Completion(
            tokens=list(tokens),
            text=text,
            logprobs=list(self.logprobs),
            drafted=list(self.drafted),
            finish_reason=reason,
            accepted_length=(len(tokens) - 1) / len(accepted) if accepted else 1.0,
            num_rounds=len(accepted),
            accepted_at=(np.array(accepted)[:, None] > np.arange(self._depth)[None])
            .sum(0)
            .tolist(),
            timings=Timings(0.0, first_token_at - self._created, now - first_token_at),
            rounds=self._rounds if self.settings.trace else None,
            seed=self.settings.seed,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            sampling_logprobs=list(self.sampling_logprobs),
            top_logprobs=None if self.settings.top_logprobs is None else list(self.top_logprobs),
            _tokenizer=self.decoder,
        )
        return Update(self, len(self.ends), self.completion)


def _likeliest(top: np.ndarray | None, new: np.ndarray, count: int) -> list[dict[int, float]]:
    """Read the `count` likeliest tokens at each of the `new` steps of a log's `top` array."""
    if not count or top is None:
        return [{} for _ in range(new.sum())]
    rows = top[: len(new)][new][..., :count]
    pairs = zip(rows[:, 0].tolist(), rows[:, 1].view(np.float32).tolist(), strict=True)
    return [dict(zip(*pair, strict=True)) for pair in pairs]
