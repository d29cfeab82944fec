"""`check_draft` on planted faults. A weight selects the fault, so they share their programs."""

import functools
import warnings

import jax.numpy as jnp
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, Tree
from jaxspec.protocols import BufferSpec, DraftSpec, Proposal
from tests.decoding.test_distribution import FixedTarget
from tests.support import any_draft, exhaustive, tiny_target
from tests.test_examples import bigram_draft

FAULTS = {
    "unknown token": "the token 3, which is outside the vocabulary",
    "own parent": "gave node 1 the parent 1",
    "too deep": "put node 3 at depth 3",
    "counts padding": "depend on padding",
    "reads past the anchor": "depend on padding",
    "ignores sequences": "other proposals in a batch than alone",
    "silent": "proposed no token",
}
check = functools.partial(jaxspec.check_draft, FixedTarget(), tree=Tree(2, 2, 4))


class FaultyDraft(nnx.Module):
    """Proposes the digits of the sum of its sequence's tokens."""

    spec = DraftSpec("faulty", 2, max_topk=2, state=(BufferSpec("sum", ("batch",), "int32"),))

    def __init__(self, fault=-1):
        self.fault = jnp.int32(fault)

    def choose(self, fault, wrong, right):
        return jnp.where(self.fault == list(FAULTS).index(fault), wrong, right)

    def commit(self, plan, target, state, rows):
        real = jnp.arange(rows.tokens.shape[1])[None] < rows.count[:, None]
        added = (rows.tokens * self.choose("counts padding", True, real)).sum(-1)
        return {
            "sum": state["sum"].at[self.choose("ignores sequences", 0, rows.sequences)].add(added)
        }

    def propose(self, plan, target, state, context):
        total = state["sum"] + self.choose("reads past the anchor", context.last(-1), 0)
        tokens = total[:, None] // jnp.array([[1, 3, 9]]) % 3
        tokens = self.choose("silent", -1, self.choose("unknown token", 3, tokens))
        parents = self.choose("own parent", 1, jnp.array([0, 0, 1]))
        parents = self.choose("too deep", jnp.arange(3), parents)
        return Proposal(tokens, jnp.broadcast_to(parents, tokens.shape)), state


@pytest.mark.slow
def test_each_planted_fault_is_named_and_the_draft_passes_without_one():
    with warnings.catch_warnings(action="error", category=UserWarning):
        check(FaultyDraft())
        for index, message in enumerate(FAULTS.values()):
            with pytest.raises((PlanError, UserWarning), match=message):
                check(FaultyDraft(index))


def proposing(change):
    class Draft(FaultyDraft):
        def propose(self, *arguments):
            return change(*super().propose(*arguments))

    return Draft()


class Forgetful(FaultyDraft):
    def commit(self, *_):
        return None


class Incomplete(nnx.Module):
    spec = FaultyDraft.spec


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (lambda: None, "call check_target"),
        (Incomplete, "lacks propose, commit"),
        (type("Plain", (), {"spec": FaultyDraft.spec}), "Derive its class from flax.nnx.Module"),
        (Forgetful, "commit returned a state that does not fit"),
        (lambda: proposing(lambda p, s: p), "Return a pair"),
        (lambda: proposing(lambda p, s: (Proposal(p.tokens[:, :2]), s)), r"needs int32\[3, 3\]"),
        (lambda: proposing(lambda p, s: (p._replace(logits=p.tokens), s)), "Proposal.logits is"),
        (lambda: proposing(lambda p, s: (p, {})), "propose returned a state that does not fit"),
    ],
)
def test_a_malformed_draft_is_refused(draft, message):
    with pytest.raises(PlanError, match=message):
        check(draft())


@pytest.mark.parametrize(
    "kind", [exhaustive(x) for x in ("bigram", "ngram", "model", "dspark", "dflash2", "eagle3")]
)
@pytest.mark.filterwarnings("error:The draft proposed no token")
def test_a_sound_draft_passes(kind):
    draft = bigram_draft() if kind == "bigram" else any_draft(kind, tiny_target())
    tree = None if kind.endswith("gram") else Tree(3, 2, 6)
    assert jaxspec.check_draft(tiny_target(), draft, tree=tree) is None
