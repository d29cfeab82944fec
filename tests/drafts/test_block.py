"""DFlash and DSpark against their reference implementations."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import Tree, make_plan
from jaxspec.decoding.trees import build_tree
from jaxspec.layers.weights import linear
from jaxspec.protocols import Context, Nodes, Proposal
from tests.support import GOLDEN, expected, golden_copy, golden_target, padded

CASES = [
    "deepspec-dspark",
    "deepspec-dspark-gated",
    "deepspec-dspark-rnn",
    "deepspec-dflash",
    "zlab-dflash",
    "specforge-dspark",
    "specforge-dflash-sliding",
    "speculators-dspark",
    "speculators-dflash",
]


def start(draft, case, tree=None):
    plan = make_plan(golden_target(), draft, tree or Tree(), batch=1, max_context=48)
    inputs = padded([expected(case)["prompt_ids"]])
    return plan, jaxspec.prefill(plan, golden_target(), draft, *inputs, stop_ids=())


@functools.partial(jax.jit, static_argnums=0)
def inspect_and_step(plan, target, draft, state):
    context = Context(state.tokens, state.lengths)
    hidden = draft.hidden(plan, target, state.draft, context)
    rows = draft.proposing_rows(plan, hidden)
    walk = draft.walk(plan, target, rows, context)
    tree = build_tree(plan, context.anchors, Proposal(walk.tokens))
    nodes = Nodes(tree.tokens, state.lengths, tree.depth, tree.path)
    verified, _ = target.verify(plan.kernels, state.target, nodes, plan.taps)
    state, info = jaxspec.step(plan, target, draft, state)
    seen = {
        "anchor_pos": context.lengths[None],
        "anchor_id": context.anchors[None],
        "hidden": hidden,
        "base_logits": linear(plan.kernels, rows, draft.vocabulary.head(target)),
        "logits": walk.logits,
        "proposed": info.tokens[:, 1:],
        "verify_logits": linear(plan.kernels, verified.hidden, target.head),
        "num_accepted": info.accepted[None],
    }
    if draft.confidence is not None:
        seen["confidence_logits"] = draft.confidence_logits(rows, context.anchors, walk.tokens)
    return state, seen, verified.features[0]


@pytest.mark.parametrize("case", CASES)
def test_three_rounds_match_the_reference(case):
    """H2, H3 and H4."""
    target, golden = golden_target(), expected(case)
    draft = jaxspec.load_draft(GOLDEN / case, target)
    plan, state = start(draft, case)
    for round in range(3):
        state, seen, features = inspect_and_step(plan, target, draft, state)
        wanted = {k[7:]: v for k, v in golden.items() if k.startswith(f"round{round}.")}
        assert seen.keys() == wanted.keys() - {"features", "kept_lengths"}
        for name, value in seen.items():
            np.testing.assert_allclose(value[0], wanted[name], atol=1e-4, rtol=0, err_msg=name)
        if round < 2:
            kept = golden[f"round{round + 1}.features"]
            np.testing.assert_allclose(features[: len(kept)], kept, atol=1e-4, rtol=0)
    assert state.tokens[0, : state.lengths[0] + 1].tolist() == golden["output_ids"].tolist()


@pytest.mark.parametrize("case", ["deepspec-dspark", "deepspec-dspark-gated"])
def test_the_confidence_cut_keeps_a_prefix(case):
    target, golden = golden_target(), expected(case)
    plan, state = start(jaxspec.load_draft(GOLDEN / case, target), case)
    context = Context(state.tokens, state.lengths)
    for threshold, kept in zip(
        golden["confidence_thresholds"], golden["round0.kept_lengths"], strict=True
    ):
        draft = jaxspec.load_draft(GOLDEN / case, target, confidence_threshold=float(threshold))
        proposal, _ = jax.jit(type(draft).propose, static_argnums=1)(
            draft, plan, target, state.draft, context
        )
        assert build_tree(plan, context.anchors, proposal).live.sum() == 1 + kept


def test_a_shallow_chain_is_a_prefix_of_the_whole_block():
    draft = jaxspec.load_draft(GOLDEN / "zlab-dflash", golden_target())
    plan, state = start(draft, "zlab-dflash", Tree(depth=2))
    context = Context(state.tokens, state.lengths)
    proposal, _ = draft.propose(plan, golden_target(), state.draft, context)
    assert proposal.tokens[0].tolist() == expected("zlab-dflash")["round0.proposed"][:2].tolist()


def test_copies_of_the_target_are_shared_only_if_equal():
    for case, shared in (("deepspec-dspark", True), ("deepspec-dflash", False)):
        vocabulary = jaxspec.load_draft(GOLDEN / case, golden_target()).vocabulary
        assert (vocabulary.own_embedding is None, vocabulary.own_head is None) == (shared, shared)


@pytest.mark.parametrize(
    ("changes", "causal"),
    [
        ({}, (True, False)),
        ({"sliding_window_non_causal": True}, (False, False)),
        ({"is_causal": True}, (True, True)),
        ({"is_causal": False}, (False, False)),
    ],
)
def test_the_direction_inside_a_block(changes, causal):
    config = json.loads((GOLDEN / "specforge-dflash-sliding" / "config.json").read_text())
    draft = jaxspec.load_draft(config | changes, golden_target(), weights="abstract")
    assert draft.config.causal == causal


def test_sample_from_anchor_states_the_layout(tmp_path):
    for case, stated, layout in (
        ("speculators-dspark", None, "in-place"),
        ("zlab-dflash", True, "next-token"),
    ):
        folder = golden_copy(tmp_path, case, sample_from_anchor=stated)
        assert jaxspec.load_draft(folder, golden_target()).spec.layout == layout
