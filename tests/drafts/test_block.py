"""DFlash, DFlash2 and DSpark against their reference implementations."""

import heapq
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec import Tree, make_plan
from jaxspec.decoding.loop import context_of
from jaxspec.drafts.search import Frontier
from jaxspec.layers.linear import linear
from jaxspec.layers.params import with_tensors
from jaxspec.protocols import Context
from tests.drafts.golden_rounds import assert_rounds_match, proposed_tree, start, walk
from tests.support import (
    GOLDEN,
    block_draft,
    expected,
    golden_copy,
    golden_target,
    paths,
    slow,
    tiny_target,
)
from tests.targets.families import tiny_family

CASES = [
    "deepspec-dspark",
    "deepspec-dspark-gated",
    "deepspec-dspark-rnn",
    "deepspec-dflash",
    "zlab-dflash",
    "zlab-dflash2",
    "specforge-dspark",
    "specforge-dflash-sliding",
    "speculators-dspark",
    "speculators-dflash",
]


def observe(plan, target, draft, state, tokens):
    """What a block draft computes on its way to `tokens`."""
    context = context_of(state)
    hidden = draft.hidden(plan, target, state.draft, context)
    rows = draft.proposing_rows(plan.depth, hidden)
    expand, memory = draft.expander(plan, target, rows)
    levels = walk(context, expand, memory, None, tokens)
    seen = {
        "hidden": hidden[0],
        "base_logits": linear(plan.kernels, rows, draft.vocabulary.head(target))[0],
        "logits": jnp.stack([children.summed().logits[0, 0] for children in levels]),
    }
    if draft.confidence is not None:
        previous = jnp.concatenate([context.anchors[:, None], tokens[:, :-1]], axis=1)
        seen["confidence_logits"] = draft.confidence_logits(rows, previous)[0]
    if draft.selector is not None:
        ids, scores = jnp.stack([children.ids[0] for children in levels]), seen["logits"]
        full = jnp.full((7, 96), -jnp.inf).at[jnp.arange(7)[:, None], ids].set(scores)
        seen |= {"candidates": ids, "scores": scores, "logits": full}
    return seen


@pytest.mark.parametrize(
    "case", [x if x.startswith("zlab") or x == CASES[0] else slow(x) for x in CASES]
)
def test_three_rounds_match_the_reference(case):
    """H2, H3 and H4."""
    assert_rounds_match(case, observe)


def test_dflash2_samples_from_the_selector():
    golden, target = expected("zlab-dflash2"), golden_target()
    draft = jaxspec.load_draft(GOLDEN / "zlab-dflash2", target)
    plan, state = start(draft, "zlab-dflash2")
    seen = jax.jit(observe, static_argnums=0)(
        plan, target, draft, state, golden["sampled.proposed"][None]
    )
    q = jax.nn.softmax(seen["logits"] / golden["sampled.temperature"])
    np.testing.assert_allclose(q, golden["sampled.q"], atol=1e-4)


def test_the_best_first_tree_matches_the_reference():
    target, golden = golden_target(), expected("zlab-dflash")
    draft = jaxspec.load_draft(GOLDEN / "zlab-dflash", target)
    _, state = start(draft, "zlab-dflash")
    draft.stack.norm[...] *= 4  # the reference tree was built from four times the logits
    plan = make_plan(target, draft, Tree(7, 24, 25), batch=1, max_context=48)
    tokens, parents = proposed_tree(plan, target, draft, state)
    assert sorted(paths(tokens, parents)) == sorted(
        paths(golden["tree.tokens"], golden["tree.parents"])
    )


@pytest.mark.parametrize(
    "case", ["deepspec-dspark-rnn", "zlab-dflash2", slow("speculators-dspark")]
)
def test_conditioned_trees_hold_the_best_paths(case):
    """Against a heap search that scores each path with a chain's own walk."""
    target = golden_target()
    draft = jaxspec.load_draft(GOLDEN / case, target)
    chain, state = start(draft, case)
    score = jax.jit(lambda tokens: observe(chain, target, draft, state, tokens)["logits"])
    ids = (
        np.arange(96)
        if draft.vocabulary.token_map is None
        else np.asarray(draft.vocabulary.token_map[...])
    )
    heap, best = [(0.0, ())], []
    while len(best) < 20:
        cost, path = heapq.heappop(heap)
        best.append(path)
        if len(path) < 4:
            logits = np.asarray(score(np.array([path + (0,) * (chain.depth - len(path))])))[
                len(path)
            ]
            logprobs = logits - np.logaddexp.reduce(logits)
            for column in np.argsort(-logprobs)[:3]:
                heapq.heappush(heap, (cost - logprobs[column], (*path, ids[column])))
    assert max(map(len, best)) > 2
    plan = make_plan(target, draft, Tree(4, 3, 20), batch=1, max_context=48)
    assert sorted(paths(*proposed_tree(plan, target, draft, state))) == sorted(best)


@pytest.mark.parametrize("case", ["deepspec-dspark", slow("deepspec-dspark-gated")])
def test_the_confidence_cut_keeps_a_prefix(case):
    target, golden = golden_target(), expected(case)
    plan, state = start(jaxspec.load_draft(GOLDEN / case, target), case)
    for threshold, kept in zip(
        golden["confidence_thresholds"], golden["round0.kept_lengths"], strict=True
    ):
        draft = jaxspec.load_draft(GOLDEN / case, target, confidence_threshold=float(threshold))
        tokens, _ = proposed_tree(plan, target, draft, state)
        assert tokens[1:] == golden["round0.proposed"][:kept].tolist()


def test_a_shallow_chain_is_a_prefix_of_the_whole_block():
    target = golden_target()
    draft = jaxspec.load_draft(GOLDEN / "zlab-dflash", target)
    plan = make_plan(target, draft, Tree(depth=2), batch=1, max_context=48)
    tokens, _ = proposed_tree(plan, target, draft, start(draft, "zlab-dflash")[1])
    assert tokens[1:] == expected("zlab-dflash")["round0.proposed"][:2].tolist()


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


def test_a_dflash_for_gemma_borrows_its_scaled_embedding_and_its_cap(tmp_path):
    gemma = tiny_family("gemma4", dtype="float32")
    llama = tiny_target(dtype="float32", tie_word_embeddings=False)
    tables = {"model.embed_tokens.weight": gemma.embedding * 32**0.5, "lm_head.weight": gemma.head}

    def logits(target, **fields):
        draft = block_draft(target, "in-place", **fields)
        plan = make_plan(target, draft, Tree(2), batch=1, max_context=8)

        def run(target, draft):
            context = Context(jnp.array([[5, 9]]), jnp.array([1]), None)
            rows = draft.hidden(plan, target, plan.allocate("draft"), context)[:, 1:]
            expand, _ = draft.expander(plan, target, rows)
            return expand(Frontier(0, *[None] * (len(Frontier._fields) - 1)), None)[0].logits

        return jax.jit(run)(target, draft)

    wanted = 0.5 * np.tanh(logits(with_tensors(llama, tables)) / 0.5)
    np.testing.assert_allclose(logits(gemma, final_logit_softcapping=0.5), wanted, atol=1e-5)
    capped = block_draft(gemma, "in-place", final_logit_softcapping=0.5)
    with pytest.raises(jaxspec.PlanError, match="final_logit_softcapping cannot be trained"):
        jaxspec.train_draft(gemma, tmp_path, draft=capped, prompts=[[1, 2]])
