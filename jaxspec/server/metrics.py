"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from jaxspec.engine.completion import Completion

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"jaxspec_{name}", meaning, labels, registry=registry)

        self.in_flight = Gauge(
            "jaxspec_sequences_in_flight", "The sequences of the open requests.", registry=registry
        )
        self.ended = counter("sequences", "Sequences that have ended.", "finish_reason")
        self.errors = counter("errors", "Requests that were answered with an error.", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self._output = counter("output_tokens", "Generated tokens.")
        self._rounds = counter("rounds", "Rounds, counted once for each sequence in them.")
        self._accepted = counter(
            "accepted", "Rounds that accepted the draft's token at a depth.", "position"
        )
        meaning = "The time to the first token, with the wait for a slot."
        self._first_token = Histogram(
            "jaxspec_first_token_seconds", meaning, registry=registry, buckets=_SECONDS
        )

    def record(self, completion: Completion) -> None:
        self.ended.labels(completion.finish_reason).inc()
        self._prompt.inc(completion.prompt_tokens or 0)
        self._cached.inc(completion.cached_tokens or 0)
        self._output.inc(len(completion.tokens))
        self._rounds.inc(completion.num_rounds)
        for position, rounds in enumerate(completion.accepted_at, 1):
            self._accepted.labels(position).inc(rounds)
        self._first_token.observe(completion.timings.prefill)

    def text(self) -> bytes:
        return generate_latest(self._registry)
