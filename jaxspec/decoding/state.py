"""What the loop carries from round to round."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxspec.decoding.inputs import check_sampling
from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import to_host
from jaxspec.plan import Plan
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.specs import Arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A batch of sequences in the middle of decoding: a pytree, with its plan as static data.

    Sequence `b`'s output is `tokens[b, state.output(b)]`, and its
    log-probabilities stand at the same places of `logprobs`.
    """

    plan: Plan = dataclasses.field(metadata={"static": True}, repr=False)
    target: Arrays
    """The target's cache."""
    draft: Arrays
    sampling: Sampling | None
    sampler: Arrays
    """The seeds and the token counts that sampling needs. Empty under greedy decoding."""
    tokens: Int[Array, "batch capacity"]
    logprobs: Float[Array, "batch capacity"]
    drafted: Bool[Array, "batch capacity"]
    """Whether the draft proposed the token at each place."""
    prompt_lengths: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    """The positions that the target has run. The newest token stands at this index."""
    budgets: Int[Array, " batch"]
    """The most new tokens that the latest call allowed."""
    stopped: Bool[Array, " batch"]
    failed: Bool[Array, " batch"]
    """Whether the logits turned non-finite, or a traced prompt was invalid."""
    stop_mask: Bool[Array, " vocab"]
    rounds: Int[Array, " batch"]
    malformed: Int[Array, " batch"]
    """The proposed nodes that were dropped because they broke the draft protocol."""
    accepted_at: Int[Array, "batch depth"]
    """In how many rounds the draft's token at each depth went into the output."""
    traced_tokens: Int[Array, "batch traced_rounds nodes"]
    traced_parents: Int[Array, "batch traced_rounds nodes"]
    traced_accepted: Int[Array, "batch traced_rounds"]

    @property
    def remaining(self) -> Int[Array, " batch"]:
        """How many more tokens each sequence may take."""
        return (self._allowed - self.generated) * ~(self.stopped | self.failed)

    @property
    def generated(self) -> Int[Array, " batch"]:
        """How many new tokens each sequence has."""
        return self.picked.clip(max=self._allowed)

    @property
    def picked(self) -> Int[Array, " batch"]:
        """Like `generated`, but also counting tokens beyond the latest budget."""
        return self.lengths + 1 - self.prompt_lengths

    @property
    def _allowed(self) -> Array:
        return self.budgets.clip(max=self.plan.max_context - self.prompt_lengths)

    def to_host(self) -> "State":
        """A NumPy copy without the caches, for reading results. All processes of a mesh call it."""
        return to_host(without_caches(self))

    def output(self, row: int) -> slice:
        """Where a sequence's new tokens stand. Not for use under jit."""
        start = int(self.prompt_lengths[row])
        return slice(start, start + int(self.generated[row]))

    def finish_reason(self, row: int) -> str | None:
        """`"stop"`, `"length"`, `"error"`, or None while the sequence runs. Not for use under jit."""
        picked, allowed = self.picked[row], self._allowed[row]
        if self.stopped[row] and picked <= allowed:
            return "stop"
        if picked >= allowed:
            return "length"
        return "error" if self.failed[row] else None

    def finish_reasons(self) -> list[str | None]:
        state = self.to_host()
        return [state.finish_reason(row) for row in range(self.plan.batch)]

    def replace(self, **changes: Any) -> "State":
        return dataclasses.replace(self, **changes)


def without_caches(state: State) -> State:
    return state.replace(target={}, draft={}, sampler={})


class RoundInfo(NamedTuple):
    """What one round did. A finished sequence has no live node and commits nothing."""

    tokens: Int[Array, "batch nodes"]
    """The verified tree, anchor first, with -1 at unused nodes."""
    parents: Int[Array, "batch nodes"]
    accepted: Int[Array, " batch"]
    """The draft tokens that went into the output."""
    committed: Int[Array, " batch"]
    """All the tokens that did, the target's own included."""


def check_call(plan: Plan, target: Target, draft: Draft | None, state: State) -> None:
    """Refuse models or a state that do not fit the plan."""
    if not isinstance(state, State):
        raise PlanError(
            f"state is a {type(state).__name__}. Pass the State that prefill returned; step "
            "returns a (state, info) pair."
        )
    plan.check_origin(state.plan)
    plan.check_models(target, draft)
    arrays = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    del arrays["plan"]
    sampler = arrays.pop("sampler")
    if (sampling := arrays.pop("sampling")) is not None:
        check_sampling(plan, sampling)
        plan.check_group("sampler", sampler)
    for group in ("target", "draft"):
        plan.check_group(group, arrays.pop(group))
    plan.check_group("loop", arrays)
