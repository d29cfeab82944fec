"""A closed call: sequences that are all known at the start, decoded in the caller's own thread."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxspec.decoding.loop import FORCED
from jaxspec.display.progress import progress_bar
from jaxspec.engine.completion import Completion, Timings
from jaxspec.engine.models import Models
from jaxspec.engine.plans import scoring_round
from jaxspec.engine.programs import compiled_so_far
from jaxspec.engine.request import Request, call_plan
from jaxspec.engine.runner import Runner, Variant
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.sequence import Sequence, Settings, Update
from jaxspec.plan import Plan
from jaxspec.protocols import Draft


def start_scheduler(
    plan: Plan,
    models: Models,
    rules: Iterable[str],
    interactive: bool = False,
    lengths: list[int] | None = None,
) -> tuple[Scheduler, Callable[[], None]]:
    """Start compiling a scheduler with one shape of round. Call the second result before its first step.

    `lengths` are those of all the prompts, if they are known.
    """
    variants = [
        Variant(*(scoring_round(plan) if rule == FORCED else (plan, rule))) for rule in rules
    ]
    runner = Runner(plan, models, lengths, variants)

    def wait() -> None:
        for variant in variants:
            runner.compile(variant)
        runner.allocate()

    return Scheduler(runner, variants, interactive), wait


class Call:
    """Decodes a list of sequences on a cache of its own. Nothing runs until `updates` is read."""

    def __init__(self, plan: Plan, models: Models, settings: list[Settings]) -> None:
        self._plan, self._models = call_plan(plan, settings), models
        self.sequences = [Sequence(x, models.target.tokenizer, plan.depth) for x in settings]
        self._timings = Timings(0.0, 0.0, 0.0)

    @classmethod
    def of(cls, request: Request, plan: Plan) -> "Call":
        return cls(plan, request.models, request.settings(plan, plan.trace))

    def updates(self, interactive: bool = False) -> Iterator[Update]:
        """Yield each sequence's progress. A completion has the call's timings up to that moment."""
        misses, started = compiled_so_far(), time.perf_counter()
        for sequence in self.sequences:
            sequence.is_watched = interactive
        rules = dict.fromkeys(sequence.settings.rule for sequence in self.sequences)
        lengths = [len(sequence.prompt) for sequence in self.sequences]
        scheduler, wait = start_scheduler(self._plan, self._models, rules, interactive, lengths)
        wait()
        compiled = time.perf_counter()
        seconds = (compiled - started) * (compiled_so_far() > misses)
        for sequence in self.sequences:
            scheduler.add(sequence)
        try:
            while not scheduler.is_idle:
                updates, now = scheduler.step(), time.perf_counter()
                decoding = scheduler.decoding_since or now
                self._timings = Timings(seconds, decoding - compiled, now - decoding)
                for update in updates:
                    yield update._replace(
                        completion=update.completion and self._timed(update.completion)
                    )
        finally:
            scheduler.runner.free()
        warn_if_malformed(self._models.draft, self.sequences)

    def _timed(self, completion: Completion) -> Completion:
        return dataclasses.replace(completion, timings=self._timings)

    def run(self, progress: bool = False) -> list[Completion]:
        """Decode every sequence, and return the completions in order, with the whole call's timings."""
        shown = progress and len(self.sequences) > self._plan.batch
        return list(map(self._timed, completions_of(len(self.sequences), self.updates(), shown)))


def completions_of(count: int, updates: Iterable[Update], progress: bool) -> list[Completion]:
    """Read the updates of `count` sequences to their end, and return the completions in order."""
    finished, tokens = {}, 0
    with progress_bar("Generating", progress) as show:
        for sequence, _, completion in updates:
            if completion is not None:
                finished[sequence.settings.index, sequence.settings.sample] = completion
                tokens += len(completion.tokens)
                show(
                    len(finished) / count,
                    f"{len(finished):,} of {count:,} prompts, {tokens:,} tokens",
                )
    return [finished[key] for key in sorted(finished)]


def by_prompt(completions: list[Completion], n: int | None, is_single: bool) -> Any:
    """Group the completions into a list of `n` for each prompt. A single prompt gives its result alone."""
    results: list[Any] = completions
    if n is not None:
        n = int(n)  # a small NumPy integer would overflow
        results = [completions[start : start + n] for start in range(0, len(completions), n)]
    return results[0] if is_single else results


def warn_if_malformed(draft: Draft | None, sequences: list[Sequence]) -> None:
    if draft is not None and (count := sum(sequence.malformed for sequence in sequences)):
        warnings.warn(
            f"The {draft.spec.name} draft proposed {count} nodes with an id outside the vocabulary, a "
            "parent that does not precede them, or a depth beyond the plan's. They were dropped, so "
            "the output is right, but fix the draft.",
            stacklevel=2,
        )
