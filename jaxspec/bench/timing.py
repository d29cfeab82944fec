"""The one timing harness, which `jaxspec bench`, `sweep`, `tune` and the benchmark scripts all use."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.decoding.inputs import make_sampling_inputs
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import make_request, plan_for
from jaxspec.engine.scheduler import run
from jaxspec.errors import PlanError, whole_number
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import MAX_BATCH, Plan, Tree
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import Sampling
from pallas_kernels import Kernels


class Timing(NamedTuple):
    """How fast one plan decodes some prompts. Only `compile_seconds` includes compilation."""

    accepted_length: float
    round_ms: float
    acceptance: tuple[float, ...] = ()
    """The share of rounds in which the draft's token at depth 1, 2, ... was accepted."""
    first_token_ms: float = 0.0
    compile_seconds: float = 0.0
    tokens_per_second: float = 0.0
    """Over the whole batch, after the first token. Sequences that end early leave their slots idle."""

    @property
    def speed(self) -> float:
        """The tokens a second of each sequence, while the batch is full."""
        return 1e3 * self.accepted_length / self.round_ms


def mean_accepted_length(completions: Sequence[Completion]) -> float:
    """Tokens for each round, over all the completions' rounds."""
    rounds = sum(c.num_rounds for c in completions)
    return sum(c.accepted_length * c.num_rounds for c in completions) / rounds if rounds else 1.0


@dataclasses.dataclass(frozen=True)
class Workload:
    """Encoded prompts and the settings with which to time them. The fields are those of `generate`."""

    target: Target
    draft: Draft | None
    prompts: list[list[int]]
    max_new_tokens: int
    sampling: Sampling | None = None
    backend: str | Kernels = "auto"
    stop_ids: tuple[int, ...] | None = None
    seed: int | None = None
    """None gives each prompt its index as its seed."""

    def plain(self) -> "Workload":
        return dataclasses.replace(self, draft=None)

    def plan(self, batch: int | None = None, tree: Tree | None = None) -> Plan:
        """Check every setting. With no `batch`, each data-parallel replica decodes one sequence."""
        batch = axis_size(self.target.spec.mesh, DATA) if batch is None else batch
        batch = whole_number("batch", batch, 1, MAX_BATCH)
        budget = whole_number("max_new_tokens", self.max_new_tokens, 2)
        plan = plan_for(
            self.target, self.draft, tree, self.prompts, budget, self.backend, batch, self.sampling
        )
        make_sampling_inputs(plan, self.target, self.sampling)
        return plan

    def _decode(self, plan: Plan, first: int, budget: int) -> list[Completion]:
        """One full batch, from prompt `first` on. The prompts repeat to fill it."""
        indices = range(first, first + plan.batch)
        group = [self.prompts[index % len(self.prompts)] for index in indices]
        settings = self.sampling, indices if self.seed is None else self.seed, self.stop_ids
        return run(make_request(plan, self.target, self.draft, group, budget, *settings))

    def warm_up(self, plan: Plan) -> float:
        """Compile the plan's programs and run one round. Returns the seconds spent compiling."""
        return self._decode(plan, 0, 2)[0].timings.compile

    def time(self, plan: Plan, repeats: int = 1) -> Timing:
        """Decode every prompt `repeats` times, and take the median time."""
        compile_seconds, starts = self.warm_up(plan), range(0, len(self.prompts), plan.batch)
        runs = [
            [self._decode(plan, start, self.max_new_tokens) for start in starts]
            for _ in range(repeats)
        ]
        completions = [c for batch in runs[0] for c in batch][: len(self.prompts)]
        if any(c.finish_reason == "error" for c in completions):
            raise PlanError(
                "The logits turned non-finite, so there is nothing to time. Check the weights."
            )
        if not (own_rounds := sum(c.num_rounds for c in completions)):
            raise PlanError(
                "Every prompt ended with its first token. Pass some with longer answers."
            )
        _, prefill, seconds = np.median(
            [np.sum([b[0].timings for b in r], 0) for r in runs], 0
        ).tolist()
        seconds = on_leader(
            plan.mesh, lambda: seconds
        )  # so that all processes choose the same tree
        accepted_at = np.sum([c.accepted_at for c in completions], axis=0)
        return Timing(
            accepted_length=mean_accepted_length(completions),
            round_ms=1e3 * seconds / sum(max(c.num_rounds for c in batch) for batch in runs[0]),
            acceptance=tuple((accepted_at / own_rounds).tolist()),
            first_token_ms=1e3 * prefill / len(starts),
            compile_seconds=compile_seconds,
            tokens_per_second=sum(len(c.tokens) - 1 for c in completions) / seconds,
        )


def check_has_trees(draft: Draft | None) -> None:
    if draft is None:
        raise PlanError("draft=None has no tree to try. Pass one from load_draft.")
