"""The timing harness that `jaxspec bench`, `sweep`, `tune` and the benchmark scripts share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.engine.calls import Call
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request, call_plan
from jaxspec.errors import PlanError, whole_number
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import MAX_BATCH, Plan, Tree


class Timing(NamedTuple):
    """How fast one plan decodes some prompts. Only `compile_seconds` includes compilation."""

    accepted_length: float
    round_ms: float
    acceptance: tuple[float, ...] = ()
    """The fraction of rounds in which the draft's token at depth 1, 2, ... was accepted."""
    first_token_ms: float = 0.0
    compile_seconds: float = 0.0
    tokens_per_second: float = 0.0
    """The whole batch's throughput after the first token.

    A sequence that ends early leaves its slot idle, which lowers this figure.
    """

    @property
    def speed(self) -> float:
        """The tokens per second of one sequence, while the batch is full."""
        return 1e3 * self.accepted_length / self.round_ms


def mean_accepted_length(completions: Sequence[Completion]) -> float:
    """The mean number of tokens per round, over the rounds of all the completions."""
    rounds = sum(c.num_rounds for c in completions)
    return sum(c.accepted_length * c.num_rounds for c in completions) / rounds if rounds else 1.0


def timed_plan(request: Request, batch: int | None, tree: Tree | None = None) -> Plan:
    """Check the request's settings, and make the plan to time.

    With `batch=None`, each data-parallel replica decodes one sequence.
    """
    whole_number("max_new_tokens", request.max_new_tokens, 2)
    batch = axis_size(request.target.spec.mesh, DATA) if batch is None else batch
    plan = request.plan(whole_number("batch", batch, 1, MAX_BATCH), tree)
    call_plan(plan, request.replace(prompts=request.prompts[:1], seed=0).settings(plan))
    return plan


def _decode_batch(request: Request, plan: Plan, first: int) -> list[Completion]:
    """Decode one full batch, from prompt `first` on. The prompts repeat to fill it."""
    indices = range(first, first + plan.batch)
    prompts = [request.prompts[index % len(request.prompts)] for index in indices]
    seed = indices if request.seed is None else request.seed
    return Call.of(request.replace(prompts=prompts, seed=seed), plan).run()


def warm_up(request: Request, plan: Plan) -> float:
    """Compile the plan's programs and run one round. Returns the seconds spent compiling."""
    return _decode_batch(request.replace(max_new_tokens=2), plan, 0)[0].timings.compile


def time_plan(request: Request, plan: Plan, repeats: int = 1) -> Timing:
    """Decode every prompt `repeats` times in full batches, and take the median time.

    If the request's seed is None, each prompt's seed is its index.
    """
    compile_seconds, starts = warm_up(request, plan), range(0, len(request.prompts), plan.batch)
    runs = [[_decode_batch(request, plan, start) for start in starts] for _ in range(repeats)]
    completions = [c for batch in runs[0] for c in batch][: len(request.prompts)]
    if any(c.finish_reason == "error" for c in completions):
        raise PlanError("The logits turned non-finite, so nothing can be timed. Check the weights.")
    if not (total_rounds := sum(c.num_rounds for c in completions)):
        raise PlanError("Every prompt ended with its first token. Pass some with longer answers.")
    totals = [np.sum([batch[0].timings for batch in run], axis=0) for run in runs]
    _, prefill, seconds = np.median(totals, axis=0).tolist()
    seconds = on_leader(plan.mesh, lambda: seconds)  # so that all processes choose the same tree
    return Timing(
        accepted_length=mean_accepted_length(completions),
        round_ms=1e3 * seconds / sum(max(c.num_rounds for c in batch) for batch in runs[0]),
        acceptance=tuple((np.sum([c.accepted_at for c in completions], 0) / total_rounds).tolist()),
        first_token_ms=1e3 * prefill / len(starts),
        compile_seconds=compile_seconds,
        tokens_per_second=sum(len(c.tokens) - 1 for c in completions) / seconds,
    )
