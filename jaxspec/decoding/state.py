"""The state that the decoding loop carries from round to round."""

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

    The output of sequence `b` is `tokens[b, state.output(b)]`, and its log-probabilities are at the
    same positions of `logprobs`.
    """

    plan: Plan = dataclasses.field(metadata={"static": True}, repr=False)
    target: Arrays
    """The target's KV cache, with the recurrent state if the model is a hybrid."""
    draft: Arrays
    """The arrays that the draft declares in `DraftSpec.state`."""
    sampling: Sampling | None
    sampler: Arrays
    """The seeds, the bias and the token counts that sampling needs. Empty under greedy decoding."""
    tokens: Int[Array, "batch capacity"]
    """Each sequence's prompt, followed by its output."""
    logprobs: Float[Array, "batch capacity"]
    drafted: Bool[Array, "batch capacity"]
    """Whether the token at each position is an accepted draft token."""
    prompt_lengths: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    """The number of tokens in the KV cache. The anchor, the newest token, is at this index."""
    budgets: Int[Array, " batch"]
    """Each sequence's `max_new_tokens`, as given in the latest call."""
    stopped: Bool[Array, " batch"]
    """Whether the sequence has produced a stop token."""
    failed: Bool[Array, " batch"]
    """Whether the logits became non-finite, or a traced input was invalid."""
    stop_mask: Bool[Array, "*batch vocab"]
    """The stop tokens. In an engine, each sequence has its own."""
    rounds: Int[Array, " batch"]
    malformed: Int[Array, " batch"]
    """How many proposed nodes were dropped because they broke the draft protocol."""
    accepted_at: Int[Array, "batch depth"]
    """For each depth, the number of rounds that accepted a draft token at that depth."""
    traced_tokens: Int[Array, "batch traced_rounds nodes"]
    """Each round's `RoundInfo.tokens`. The `traced_` arrays are empty without `trace=True`."""
    traced_parents: Int[Array, "batch traced_rounds nodes"]
    traced_accepted: Int[Array, "batch traced_rounds"]

    @property
    def remaining(self) -> Int[Array, " batch"]:
        """How many more tokens each sequence may generate, which is 0 once it has finished."""
        return (self._allowed - self.generated) * ~(self.stopped | self.failed)

    @property
    def generated(self) -> Int[Array, " batch"]:
        """How many new tokens each sequence has, up to its budget."""
        return self.picked.clip(max=self._allowed)

    @property
    def picked(self) -> Int[Array, " batch"]:
        """How many new tokens each sequence has, including any beyond its latest budget."""
        return self.lengths + 1 - self.prompt_lengths

    @property
    def _allowed(self) -> Array:
        return self.budgets.clip(max=self.plan.max_context - self.prompt_lengths)

    def to_host(self) -> "State":
        """Copy the state to NumPy arrays, without the caches, so that results can be read.

        On a mesh that spans several processes, all of them must call this together.
        """
        return to_host(self.replace(target={}, draft={}, sampler={}))

    def output(self, row: int) -> slice:
        """Return the slice of `tokens[row]` that holds the new tokens. Not for use under jit."""
        start = int(self.prompt_lengths[row])
        return slice(start, start + int(self.generated[row]))

    def finish_reason(self, row: int) -> str | None:
        """Return why a sequence ended: `"stop"`, `"length"`, `"error"`, or None if it has not.

        Not for use under jit.
        """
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


class RoundInfo(NamedTuple):
    """What one round did. A finished sequence has no live node and commits nothing."""

    tokens: Int[Array, "batch nodes"]
    """The verified tree, anchor first, with -1 at unused nodes."""
    parents: Int[Array, "batch nodes"]
    """Each node's parent, with -1 at the anchor and at unused nodes."""
    accepted: Int[Array, " batch"]
    """How many draft tokens went into the output."""
    committed: Int[Array, " batch"]
    """How many tokens went into the output, the bonus token included."""


def check_call(plan: Plan, target: Target, draft: Draft | None, state: State) -> None:
    """Raise `PlanError` if the models or the state do not match the plan."""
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
