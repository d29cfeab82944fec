"""Trees from every draft: their limits, their scratch, and their independence of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec import PlanError, Tree, generate, make_plan
from jaxspec.bench.check import next_logits
from jaxspec.drafts.search import Children, best_first, grow
from jaxspec.protocols import Context
from jaxspec.sampling.sampler import Guide
from tests.support import (
    GOLDEN,
    any_draft,
    bits,
    block_draft,
    checked,
    exhaustive,
    golden_target,
    padded,
    paths,
    plain,
    prompt,
    similar_model,
    state_bits,
    tiny_target,
)


@pytest.mark.parametrize("candidates", [40, 2100])  # compared in pairs, and sorted
def test_the_best_come_first_and_ties_keep_their_order(candidates):
    scores = np.random.default_rng(0).integers(-9, 0, size=(2, candidates)).astype(np.float32)
    scores[0, 3:] = -np.inf
    scores[0, [1, 7]] = np.nan
    wanted = np.argsort(-np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf), kind="stable")
    np.testing.assert_array_equal(jax.jit(best_first, static_argnums=1)(scores, 12), wanted[:, :12])


@pytest.mark.parametrize(("depth", "topk", "nodes"), [(4, 2, 13), (4, 2, 16), (3, 4, 20)])
def test_a_levels_last_useful_node_gets_its_children(depth, topk, nodes):
    """The search skips a level's worse nodes, and must still find the best paths of all."""
    target = tiny_target(weights="abstract")
    draft = block_draft(target, weights="abstract")
    plan = make_plan(target, draft, Tree(depth, topk, nodes), batch=1, max_context=32)

    @jax.jit
    def search(table):
        def expand(frontier, scratch):
            return Children(table[frontier.tokens]), scratch

        context = Context(jnp.zeros((1, 2), int), jnp.ones(1, int), Guide())
        return grow(plan, context, expand).proposal

    # Token `t` has the children from `t * topk + 1` on. Many unlikely others take the rest of its mass.
    starts = np.cumsum([0, *(topk**level for level in range(depth + 1))])
    size, others = starts[-1], 1000
    children = np.arange(1, size)
    parents = (children - 1) // topk
    for level in range(1, depth):
        for last in range(starts[level], starts[level + 1]):
            chance = np.full(size, 0.004)
            for token in range(starts[level], last + 1):
                while token:
                    chance[token], token = 0.9 / topk, (token - 1) // topk
            chance[last * topk + 1] = 0.9
            chance *= 1 - np.arange(size) / 2000  # so that `last` is the worst of its likely peers
            table, scores = np.zeros((size, size + others), np.float32), np.ones(size)
            table[parents, children] = chance[1:]
            table[:, size:] = (1 - table.sum(1, keepdims=True)) / others
            for parent, child in zip(parents, children, strict=True):
                scores[child] = scores[parent] * chance[child]
            found = search(jnp.log(table)).tokens[0].tolist()
            likely = {token for token in np.argsort(-scores)[1:nodes] if chance[token] > 0.01}
            assert likely <= set(found)


@pytest.mark.parametrize(
    ("case", "options", "tree", "message"),
    [
        ("safeailab-eagle3", {}, Tree(2, 65), "at most 64 candidate"),
        ("safeailab-eagle3", {}, Tree(3, 2, 12), "at most 11 nodes"),
        ("zlab-dflash", {}, Tree(3, 2, 16), "at most 15 nodes"),
        ("zlab-dflash", {}, Tree(2, 97), "at most 96 candidate"),
        ("zlab-dflash2", {}, Tree(7, 7), "at most 6 candidate"),
        ("zlab-dflash2", {}, Tree(8, 2), "Pass depth=7"),
        ("deepspec-dspark", {"confidence_threshold": 0.5}, Tree(3, 2), "confidence-cut DSpark"),
    ],
)
def test_impossible_trees_are_refused(case, options, tree, message):
    """C1 and C2."""
    draft = jaxspec.load_draft(GOLDEN / case, golden_target(), weights="abstract", **options)
    with pytest.raises(PlanError, match=message):
        make_plan(golden_target(), draft, tree, batch=1, max_context=32)


def test_the_scratch_follows_topk():
    """B1."""
    draft = jaxspec.load_draft(GOLDEN / "deepspec-eagle3", golden_target(), weights="abstract")
    for topk in (2, 8):
        plan = make_plan(golden_target(), draft, Tree(5, topk, 12), batch=7, max_context=500)
        assert plan.buffers["draft.records"].shape[3:5] == (7, 5 * topk)


@pytest.mark.slow
def test_a_plain_model_grows_the_dynamic_tree():
    """Over rounds whose paths leave the first child, against the model's own logits."""
    target, ids = tiny_target(dtype="float32"), prompt(9)
    model = similar_model(target)
    (out,) = generate(
        target,
        [ids],
        draft=jaxspec.load_draft(model, target),
        tree=Tree(3, 2, 8),
        max_new_tokens=20,
        trace=True,
    )
    assert bits(out) == bits(plain(target, ids, 20))
    solo, known, left_first_child = make_plan(model, batch=1, max_context=64), 1, False
    for round in out.rounds:
        frontier, candidates = [(0.0, ())], []
        for _ in range(3):
            children = []
            for cost, path in frontier:
                logits = next_logits(solo, model, ids + out.tokens[:known] + list(path))
                costs = cost + np.logaddexp.reduce(logits) - logits
                children += [(costs[token], (*path, int(token))) for token in np.argsort(costs)[:2]]
            frontier, candidates = sorted(children)[:2], candidates + children
        assert set(paths(round.tokens, round.parents)[1:]) == {
            path for _, path in sorted(candidates)[:7]
        }
        left_first_child |= round.accepted > 0 and out.tokens[known] != round.tokens[1]
        known += round.accepted + 1
    assert left_first_child


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "topk"),
    [("eagle3", 8)]
    + [exhaustive(kind, 8) for kind in ("model", "dspark", "dflash", "dflash2")]
    + [exhaustive("eagle3", 1), exhaustive("model", 2)],
)
def test_the_burst(kind, topk):
    """B1 and B2: seven prompts of 1,500 tokens, and then every row at the context limit.

    At this limit the headroom ends on the buffers' last slot. Index checks are on.
    """
    target = tiny_target(max_position_embeddings=2048, num_hidden_layers=1)
    draft = any_draft(kind, target)
    limit = 1536 - (draft.spec.block_size or 6)

    def runner(batch):
        plan = make_plan(target, draft, Tree(5, topk), batch=batch, max_context=limit, trace=True)
        assert plan.size("capacity") == limit + plan.size("headroom")
        return checked(plan, target, draft)

    full, solo = runner(7), runner(1)
    for lengths in ([1500] * 7, [limit - room for room in (1, 2, 2, 3, 5, 7, 0)]):
        prompts = [prompt(length, seed) for seed, length in enumerate(lengths)]
        tokens, lengths = padded(prompts)
        together = full(tokens, lengths)
        assert not together.malformed.any()
        for row, ids in enumerate(prompts):
            alone = solo(tokens[row : row + 1], lengths[row : row + 1])
            assert state_bits(together, row) == bits(plain(target, ids, limit - len(ids)))
            for name in ("traced_tokens", "traced_parents"):
                traces = (
                    np.asarray(getattr(together, name))[row],
                    np.asarray(getattr(alone, name))[0],
                )
                np.testing.assert_array_equal(*(x[: alone.rounds[0]] for x in traces))
