"""Verify and commit on general trees."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec
from jaxspec import PlanError, Tree, generate, make_plan
from jaxspec.decoding.trees import accepted_path, build_tree
from jaxspec.protocols import Nodes, Proposal
from tests.support import (
    VOCAB,
    ScriptedDraft,
    bits,
    block_draft,
    checked_decode,
    exhaustive,
    padded,
    plain,
    prompt,
    random_tree,
    scripted_chain,
    state_bits,
    tiny_target,
    true_texts,
)

BINARY = [
    (node - 1) // 2 for node in range(1, 15)
]  # depth 3; nodes 2, 6 and 14 are second children


def tree_plan(tree, batch=1):
    draft = ScriptedDraft([[0]], [0], [])
    return make_plan(tiny_target(), draft, tree, batch=batch, max_context=128)


@pytest.mark.parametrize("dtype", ["bfloat16", exhaustive("float32")])
def test_the_path_need_not_be_the_first_nodes(dtype):
    """C4 and D1: tokens, cache and captured features equal plain decoding's, bit for bit."""
    target, prompts = tiny_target(dtype=dtype), [prompt(58)]
    texts = true_texts(target, prompts)

    def run(draft, tree):
        plan = make_plan(target, draft, tree, batch=1, max_context=100)
        state = jaxspec.prefill(plan, target, draft, *padded(prompts), stop_ids=())
        return jaxspec.decode(plan, target, draft, state, 13)

    tree = run(ScriptedDraft(texts, BINARY, [2, 6, 14]), Tree(3, 2, 15))
    stepwise = run(scripted_chain(texts, 1, 0), Tree(1))
    assert (tree.rounds.item(), stepwise.rounds.item()) == (3, 12)
    assert state_bits(tree, 0) == bits(plain(target, prompts[0], 13))
    assert tree.draft["tokens"][0, :70].tolist() == texts[0][:70]
    np.testing.assert_array_equal(*(s.draft["features"][0, :70] for s in (tree, stepwise)))
    np.testing.assert_array_equal(*(s.target["kv"][..., :70, :] for s in (tree, run(None, None))))


@pytest.mark.slow
def test_branches_under_a_chains_plan_keep_the_log_probabilities():
    """E6."""
    target, ids = tiny_target(), prompt(9)
    draft = ScriptedDraft(true_texts(target, [ids]), [0, 0], [2])
    out = plain(target, ids, 9, draft=draft, tree=Tree(2))
    assert (bits(out), out.accepted_length) == (bits(plain(target, ids, 9)), 2)


def test_a_node_sees_its_ancestors_only():
    """C5."""
    target, plan = tiny_target(), tree_plan(Tree(3, 2, 15))
    state = jaxspec.prefill(plan, target, ScriptedDraft([[0]], [0], []), *padded([prompt(9)]))

    @jax.jit
    def hidden(tokens):
        tree = build_tree(plan, jnp.array([1]), Proposal(tokens[None], jnp.array([BINARY])))
        nodes = Nodes(tree.tokens, state.lengths, tree.depth, tree.path)
        return target.verify(plan.kernels, state.target, nodes)[0].hidden[0]

    same = jnp.full(14, 7)
    base = hidden(same)
    assert np.flatnonzero((hidden(same.at[1].set(8)) != base).any(-1)).tolist() == [
        2,
        5,
        6,
        11,
        12,
        13,
        14,
    ]
    assert (base[7:] == base[7]).all()  # equal texts at equal depths, whatever the node's number


def test_filler_is_never_accepted():
    """C3: -1 would index the last id, and an unused node runs as id 0."""
    plan = tree_plan(Tree(3))
    for parents in (None, jnp.array([[0, 1, 2]])):
        for choice in (VOCAB - 1, 0):
            tree = build_tree(plan, jnp.array([1]), Proposal(jnp.array([[5, -1, choice]]), parents))
            _, depth = accepted_path(tree, jnp.array([[5, choice, choice, choice]]))
            assert (depth.item(), tree.live.sum().item(), tree.malformed.item()) == (1, 2, 0)


def test_the_deepest_of_equal_siblings_wins():
    proposal = Proposal(jnp.array([[5, 5, 6]]), jnp.array([[0, 0, 2]]))
    tree = build_tree(tree_plan(Tree(2, 2, 4)), jnp.array([1]), proposal)
    assert accepted_path(tree, jnp.array([[5, 6, 6, 9]]))[0].tolist() == [[0, 2, 3]]


@pytest.mark.slow
def test_a_malformed_proposal_is_dropped_and_reported():
    tokens, parents = [[VOCAB, 1, 2, 3, 4, 5, 6]], [[0, 1, 3, -1, 0, 5, 6]]
    proposal = Proposal(jnp.array(tokens), jnp.array(parents))
    tree = build_tree(tree_plan(Tree(2, 3, 8)), jnp.array([1]), proposal)
    assert np.flatnonzero(tree.live[0]).tolist() == [0, 5, 6]
    assert tree.malformed.item() == 4

    target, ids = tiny_target(), prompt(9)
    too_deep = ScriptedDraft(true_texts(target, [ids]), [0, 1, 2, 0], [1, 2, 3])
    with pytest.warns(UserWarning, match="scripted draft proposed 3 nodes"):
        (out,) = generate(
            target,
            [ids],
            draft=too_deep,
            tree=Tree(2, 2, 5),
            max_new_tokens=10,
            stop_ids=(),
            trace=True,
        )
    assert bits(out) == bits(plain(target, ids, 10))
    assert out.rounds[0].parents == [-1, 0, 1, 0]  # the trace numbers live nodes only


SETTINGS = st.fixed_dictionaries(
    {
        "depth": st.integers(0, 9),
        "topk": st.sampled_from([1, 2, 3, 8]),
        "nodes": st.none() | st.integers(1, 20),
        "block_size": st.integers(2, 9),
        "layout": st.sampled_from(["in-place", "next-token"]),
        "max_context": st.sampled_from([24, 55, 60, 70]),
        "room": st.lists(st.integers(0, 23), min_size=1, max_size=3),
        "real": st.booleans(),
    }
)


@pytest.mark.slow
def test_every_setting_is_refused_or_exact():
    """B2 and C1: each row runs to the context limit with index checks on."""
    outcomes = set()

    @settings(max_examples=20)
    @given(SETTINGS)
    def run(setting):
        outcomes.add(refused_or_exact(**setting))

    run()
    assert outcomes == {"refused", "exact"}


def refused_or_exact(depth, topk, nodes, block_size, layout, max_context, room, real):
    target = tiny_target(num_hidden_layers=1)
    prompts = [prompt(max_context - free) for free in room]
    limits = {"block_size": block_size, "layout": layout}
    draft = (
        block_draft(target, layout, block_size) if real else ScriptedDraft([[0]], [0], [], **limits)
    )
    most = sum(topk**level for level in range(depth + 1))
    safe = (
        1 <= depth <= block_size - (layout == "in-place")
        and topk <= draft.spec.max_topk
        and (nodes is None or (nodes == most if topk == 1 else 2 <= nodes <= most))
    )
    options = {"batch": len(prompts), "max_context": max_context}
    if not safe:
        with pytest.raises(PlanError):
            make_plan(target, draft, Tree(depth, topk, nodes), **options)
        return "refused"
    plan = make_plan(target, draft, Tree(depth, topk, nodes), **options)
    if not real:
        shape = random_tree(np.random.default_rng(room), depth, topk, plan.nodes)
        draft = ScriptedDraft(true_texts(target, prompts), *shape, **limits)
    state = checked_decode(plan, target, draft, prompts)
    assert not state.malformed.any()
    for row, (ids, free) in enumerate(zip(prompts, room, strict=True)):
        assert state_bits(state, row) == bits(plain(target, ids, free))
        assert real or free < 2 or state.accepted_at[row, 0] > 0
    return "exact"


@pytest.mark.slow
def test_the_index_checks_can_fail():
    class Overrun(ScriptedDraft):
        def commit(self, plan, target, state, rows):
            return super().commit(
                plan, target, state, dataclasses.replace(rows, start=rows.start + 1)
            )

    target, draft = tiny_target(num_hidden_layers=1), Overrun([[0]], [0], [])
    plan = make_plan(target, draft, Tree(1), batch=1, max_context=8)
    with pytest.raises(ValueError, match="out-of-bounds"):
        checked_decode(plan, target, draft, [prompt(3)])
