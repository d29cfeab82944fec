"""Both rules follow the target's distribution through the whole loop, and faulty rules do not.

The target always gives P and the draft Q. Each of the first four positions gets 200,000 draws.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import Sampling, Tree
from jaxspec.decoding import loop
from jaxspec.drafts.search import Children, grow
from jaxspec.protocols import Activations, DraftSpec, TargetSpec
from jaxspec.sampling import sampler
from tests.support import exhaustive, slow

P, Q = np.array([0.1, 0.6, 0.3]), np.array([0.5, 0.4, 0.1])
BATCH, CALLS, TOLERANCE = 4000, 50, 0.005


class FixedTarget(nnx.Module):
    spec = TargetSpec(3, 1, 0, 64, "float32", (), (), 0, None)
    stop_ids = ()

    def __init__(self):
        self.head = jnp.log(P)[:, None]

    def logits(self, kernels, hidden):
        return hidden @ self.head.T

    def _run(self, tokens):
        return Activations(jnp.ones((*tokens.shape, 1)), jnp.ones((*tokens.shape, 0))), {}

    def prefill(self, kernels, cache, chunk, taps):
        return self._run(chunk.tokens)

    def verify(self, kernels, cache, nodes, taps):
        return self._run(nodes.tokens)

    def commit(self, kernels, cache, *_):
        return cache


class FixedDraft(nnx.Module):
    """Draws from `drawn` and claims `claimed`. A reduced vocabulary lists its `ids`."""

    spec = DraftSpec("fixed", 3, max_topk=2)

    def __init__(self, drawn=Q, claimed=None, ids=None, silent=False):
        self.drawn, self.silent = jnp.log(jnp.array(drawn)), silent
        self.claimed = nnx.data(None if claimed is None else jnp.log(claimed))
        self.ids = nnx.data(None if ids is None else jnp.array(ids))

    def propose(self, plan, target, state, context):
        logits = jnp.broadcast_to(self.drawn, (plan.batch, 1, len(self.drawn)))
        proposal = grow(plan, context, lambda *_: (Children(logits, self.ids), None)).proposal
        if self.claimed is not None:
            proposal = proposal._replace(
                logits=jnp.broadcast_to(self.claimed, proposal.logits.shape)
            )
        return proposal._replace(logits=None) if self.silent else proposal, state

    def commit(self, plan, target, state, rows):
        return state


def draws(draft, tree=None, **settings):
    """`[draw, position]` tokens, and the share of first rounds that accepted a draft token."""
    target = FixedTarget()
    plan = jaxspec.make_plan(target, draft, tree or Tree(3), batch=BATCH, max_context=6)
    prompts = np.zeros((BATCH, 1), np.int32), np.ones(BATCH, np.int32)

    @jax.jit
    def run(seeds):
        state = jaxspec.prefill(
            plan, target, draft, *prompts, sampling=Sampling(**settings), seed=seeds
        )
        first = loop.one_round(plan, target, draft, state)[1].info
        # Not through `decode`, whose cached trace would hide a planted fault.
        return loop.run_rounds(plan, target, draft, state, state.budgets).tokens[
            :, 2:6
        ], first.accepted > 0

    tokens, accepted = zip(*map(run, np.arange(BATCH * CALLS).reshape(CALLS, -1)), strict=True)
    return np.concatenate(tokens), np.mean(accepted)


def error(tokens, wanted=P):
    """The largest error in any position's distribution, or in that of two neighbours."""
    singles = [np.bincount(column, minlength=3) / len(tokens) - wanted for column in tokens.T]
    pairs = np.bincount(tokens[:, 0] * 3 + tokens[:, 1], minlength=9) / len(tokens)
    return max(np.abs(singles).max(), np.abs(pairs - np.outer(wanted, wanted).ravel()).max())


rejection = functools.partial(draws, rule="rejection")
TOP_TWO, ARGMAX = [0.5, 0.4, 0.0], [1.0, 0.0, 0.0]
NUCLEUS = np.array([0, 2 / 3, 1 / 3])


def test_the_shared_rule():
    tokens, accepted = draws(FixedDraft(), temperature=2.0)
    assert error(tokens, np.sqrt(P) / np.sqrt(P).sum()) < TOLERANCE
    assert accepted > 0.65  # independent draws would agree a third of the time


@pytest.mark.slow
def test_the_rejection_rule():
    tokens, accepted = rejection(FixedDraft())
    assert error(tokens) < TOLERANCE
    assert accepted == pytest.approx(np.minimum(P, Q).sum(), abs=TOLERANCE)
    assert error(rejection(FixedDraft(), temperature=0.0)[0], np.array([0, 1, 0])) == 0


@pytest.mark.parametrize(
    ("drawn", "fault"), [slow(TOP_TWO, [0.11, 0.67, 0.22]), exhaustive(ARGMAX, [0.2, 0.4, 0.4])]
)
def test_the_test_uses_the_distribution_that_was_drawn_from(drawn, fault):
    """E1."""
    assert error(rejection(FixedDraft(drawn))[0]) < TOLERANCE
    tokens, _ = rejection(FixedDraft(drawn, claimed=Q))
    assert error(tokens) > 10 * TOLERANCE
    np.testing.assert_allclose(np.bincount(tokens[:, 0]) / len(tokens), fault, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"drawn": [0.2, 0.8], "ids": [2, 0]}, {"silent": True}])
def test_rejection_with_a_reduced_vocabulary_or_no_distribution(options):
    """H2."""
    assert error(rejection(FixedDraft(**options))[0]) < TOLERANCE


@pytest.mark.slow
def test_shared_noise_under_the_ratio_test_is_caught(monkeypatch):
    """E2."""
    monkeypatch.setattr(loop, "DRAFT_STREAM", sampler.TARGET_STREAM)
    assert error(rejection(FixedDraft())[0]) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("rule", "tree"),
    [exhaustive("shared", Tree(3)), slow("shared", Tree(3, 2, 8)), slow("rejection", Tree(3))],
)
def test_filters_reach_every_node(rule, tree, monkeypatch):
    """E3."""
    assert error(draws(FixedDraft(), tree, top_p=0.8, rule=rule)[0], NUCLEUS) < TOLERANCE
    whole = sampler.apply_filters
    monkeypatch.setattr(sampler, "apply_filters", lambda x, s: x.at[:, :1].set(whole(x[:, :1], s)))
    assert error(draws(FixedDraft(), tree, top_p=0.8, rule=rule)[0], NUCLEUS) > 5 * TOLERANCE
