"""`check_draft`: tests of a draft's proposals, whose faults the output would never show."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxspec.conformance.common import check_members, check_models, described, prompt_lengths
from jaxspec.decoding.loop import context_of, lent_cache, one_round
from jaxspec.decoding.prefill import prefill
from jaxspec.decoding.state import State
from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import no_ambient_mesh
from jaxspec.plan import Plan, Tree, make_plan
from jaxspec.protocols import Committed, Context, Draft, Proposal, Target
from jaxspec.runtime import xla_options
from jaxspec.runtime.backends import has_equal_bits
from jaxspec.specs import Arrays
from pallas_kernels import Kernels

_ROUNDS = 8
_WORDS = 6
"""The prompts use only this many tokens, so that a draft that looks for repeats finds some."""


@no_ambient_mesh()
def check_draft(
    target: Target, draft: Draft, *, tree: Tree | None = None, backend: str | Kernels = "auto"
) -> None:
    """Test a draft on this machine, and raise an error that names its first fault and the fix.

    The pair decodes a few greedy rounds from random prompts. The draft's results must fit the plan,
    and its nodes must be well formed. Its proposals must depend neither on padding nor on the batch.
    The check does not measure how often they are accepted.

    Args:
        target: The draft's target, on one device. It should pass `check_target`.
        draft: The draft to test.
        tree: The shape of the proposals, as for `make_plan`.
        backend: The kernels to use, as for `make_plan`.

    Raises:
        PlanError: The draft has a fault.

    Example:
        >>> check_draft(target, BigramDraft())
    """
    if draft is None:
        raise PlanError("draft=None has nothing to check. Pass a draft, or call check_target.")
    context = check_models(target, draft)
    check_members("draft", draft, ("propose", "commit"))
    plan = make_plan(target, draft, tree, batch=3, max_context=context, backend=backend)
    solo, lengths = dataclasses.replace(plan, batch=1), prompt_lengths(context)
    random = np.random.default_rng(0)
    words = random.integers(target.spec.vocab_size, size=_WORDS, dtype=np.int32)
    prompts = random.choice(words, (plan.batch, lengths.max()))
    checked = _CheckedDraft(draft, -1)

    together = _proposals(plan, target, checked, prompts, lengths)
    for tokens, parents in together.reshape(-1, 2, plan.proposals):
        _check_nodes(plan, tokens, parents)
    padded = _proposals(plan, target, _CheckedDraft(draft, words[0]), prompts, lengths)
    if not np.array_equal(padded, together):
        raise PlanError(
            "The draft's proposals depend on padding. In commit, ignore the rows from rows.count on. "
            "In propose, ignore context.tokens after the anchor."
        )
    for row in range(plan.batch):
        own = np.s_[row : row + 1]
        alone = _proposals(solo, target, checked, prompts[own], lengths[own])
        if not np.array_equal(alone, together[:, own]):
            raise PlanError(
                "A sequence gets other proposals in a batch than alone. Give each array of the state a "
                '"batch" axis, index it with rows.sequences in commit, and multiply matrices with '
                "plan.kernels.matmul."
                + " The cause may also be the XLA backend, which may not be batch-invariant on this device."
                * (not has_equal_bits(plan.kernels))
            )
    if (together[:, :, 0] < 0).all():
        warnings.warn(
            "The draft proposed no token, so the check could not test its proposals. A negative token "
            "leaves its node unused.",
            stacklevel=3,
        )


class _CheckedDraft(nnx.Module):
    """Wraps a draft, to check what it returns. A `filler` of 0 or more replaces all its padding."""

    def __init__(self, draft: Draft, filler: int) -> None:
        self.draft, self.spec, self.filler = nnx.data(draft), draft.spec, jnp.int32(filler)

    def propose(
        self, plan: Plan, target: Target, state: Arrays, context: Context, **lent: Any
    ) -> tuple[Proposal, Arrays]:
        real = jnp.arange(context.tokens.shape[1])[None] <= context.lengths[:, None]
        tokens = jnp.where(real | (self.filler < 0), context.tokens, self.filler)
        out: Any = self.draft.propose(plan, target, state, context._replace(tokens=tokens), **lent)
        if not (isinstance(out, tuple) and len(out) == 2 and isinstance(out[0], Proposal)):
            raise PlanError(
                f"propose returned {described(out)}. Return a pair: a Proposal and the new state."
            )
        shape = [plan.batch, plan.proposals]
        wanted = f"int32{shape}", f"int32{shape}", f"float32{[*shape, plan.target.vocab_size]}"
        for name, array, form in zip(Proposal._fields, out[0], wanted, strict=True):
            found = array.astype(jnp.float32) if name == "logits" and array is not None else array
            if described(found) != form and (array is not None or name == "tokens"):
                raise PlanError(
                    f"Proposal.{name} is {described(array)}, but {plan.tree} at batch={plan.batch} "
                    f"needs {form}. Take the sizes from plan.batch and plan.proposals."
                )
        return out[0], _checked_state(plan, "propose", out[1])

    def commit(self, plan: Plan, target: Target, state: Arrays, rows: Committed) -> Arrays:
        real = jnp.arange(rows.tokens.shape[1])[None] < rows.count[:, None]
        kept = real | (self.filler < 0)
        tokens = jnp.where(kept, rows.tokens, self.filler)
        features = jnp.where(kept[..., None], rows.features, -rows.features)
        rows = dataclasses.replace(rows, tokens=tokens, features=features)
        return _checked_state(plan, "commit", self.draft.commit(plan, target, state, rows))


def _checked_state(plan: Plan, method: str, state: Arrays) -> Arrays:
    try:
        plan.check_group("draft", state)
    except PlanError as error:
        raise PlanError(
            f"{method} returned a state that does not fit spec.state. {error}"
        ) from None
    return state


@xla_options.jit
def _round(plan: Plan, target: Target, draft: Draft, state: State) -> tuple[State, Array]:
    """Run a round, and also return its proposal as the draft made it: the tokens and the parents."""
    (tokens, parents, _), _ = draft.propose(
        plan, target, state.draft, context_of(state), **lent_cache(draft, state)
    )
    chain = jnp.broadcast_to(jnp.arange(plan.proposals), tokens.shape)
    both = jnp.stack([tokens, chain if parents is None else parents], axis=1)
    both = jnp.where((tokens >= 0)[:, None] & (state.remaining > 0)[:, None, None], both, -1)
    return one_round(plan, target, draft, state)[0], both


def _proposals(
    plan: Plan, target: Target, draft: Draft, prompts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return each round's tokens and parents, as `[rounds, batch, 2, proposals]`."""
    state, rounds = prefill(plan, target, draft, prompts, lengths, stop_ids=()), []
    for _ in range(_ROUNDS):
        state, proposal = _round(plan, target, draft, state)
        rounds.append(proposal)
    if state.failed.any():
        raise PlanError("The target's logits are not finite. Find the cause with check_target.")
    return np.stack(jax.device_get(rounds))


def _check_nodes(plan: Plan, tokens: np.ndarray, parents: np.ndarray) -> None:
    depths, vocab = [0], plan.target.vocab_size
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True), 1):
        depths.append(depths[parent] + 1 if 0 <= parent < node else 0)
        if token >= vocab:
            raise PlanError(
                f"The draft proposed the token {token}, which is outside the vocabulary. Propose ids "
                f"below {vocab}, or a negative id for an unused node."
            )
        if token >= 0 and not 0 <= parent < node:
            raise PlanError(
                f"The draft gave node {node} the parent {parent}. Give each node a parent that comes "
                "before it. The anchor is node 0, so column j of a Proposal is node j + 1."
            )
        if token >= 0 and depths[node] > plan.depth:
            raise PlanError(
                f"The draft put node {node} at depth {depths[node]}, in a plan for {plan.tree}. Stay "
                "within plan.depth. A Proposal without parents is one chain."
            )
