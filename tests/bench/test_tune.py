import heapq
import itertools

import pytest

import jaxspec
from jaxspec import PlanError, Sampling, Tree
from jaxspec.bench.timing import Timing, time_plan
from jaxspec.bench.tune import climb
from tests.support import ScriptedDraft, any_draft, prompt, tiny_target, true_texts

TREES = [Tree(d, 1, d + 1) for d in range(1, 8)] + [
    Tree(d, k, n)
    for d, k, n in itertools.product(range(1, 8), (2, 4, 8), (4, 8, 16, 32, 64, 128))
    if d < n <= sum(k**level for level in range(d + 1))
]


def expected_length(tree, first):
    """Of the best such tree, if the draft's first choice is right with the chance `first`."""
    chances, heap, total = [first, *((1 - first) * 0.35 * 0.5**r for r in range(7))], [(-1, 0)], 0
    for _ in range(tree.nodes):
        chance, depth = heapq.heappop(heap)
        total -= chance
        for p in chances[: tree.topk] if depth < tree.depth else ():
            heapq.heappush(heap, (chance * p, depth + 1))
    return total


@pytest.mark.parametrize("start", [Tree(3, 1, 4), Tree(7, 1, 8), Tree(7, 4, 32)], ids=str)
@pytest.mark.parametrize("first", [0.3, 0.6, 0.85])
@pytest.mark.parametrize(("row", "level"), [(0.003, 0.01), (0.01, 0.1), (0.04, 0.02), (0.15, 0.05)])
def test_the_search_comes_near_a_full_sweep_of_a_modelled_device(start, first, row, level):
    tried = []

    def speed(tree):
        tried.append(tree)
        cost = 1.2 + row * tree.nodes + level * tree.depth * (1 + tree.topk / 16)
        return expected_length(tree, first) / cost

    _, found = climb(start, speed, TREES.__contains__, 16)
    assert len(tried) == len(set(tried)) <= 16
    assert found >= 0.95 * max(map(speed, TREES))


@pytest.fixture
def clock(monkeypatch):
    """Acceptance is measured, but a round costs one unit and a tenth for each node."""
    real, plans = time_plan, []

    def run(request, plan):
        plans.append(plan)
        return real(request, plan)._replace(round_ms=1 + plan.nodes / 10)

    monkeypatch.setattr("jaxspec.bench.tune.time_plan", run)
    return plans


@pytest.mark.slow
def test_it_finds_the_depth_at_which_a_draft_stops_being_right(clock, capsys):
    target, prompts = tiny_target(), [prompt(9), prompt(20)]

    class TwoRight(ScriptedDraft):
        def propose(self, plan, *arguments):
            proposal, state = super().propose(plan, *arguments)
            return proposal._replace(tokens=proposal.tokens[:, : plan.depth]), state

    draft = TwoRight(true_texts(target, prompts), list(range(8)), [1, 2], chain=True, max_topk=1)
    assert jaxspec.tune(target, draft, prompts, batch=2, max_new_tokens=25) == Tree(2, 1, 3)
    assert [plan.depth for plan in clock] == [0, 3, 4, 2, 1]
    assert "Tree(depth=2, topk=1, nodes=3): 3.00 tokens" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_says_when_plain_decoding_is_faster(clock):
    draft = any_draft("dflash", tiny_target())
    with pytest.warns(UserWarning, match="Plain decoding is faster.*draft=None"):
        assert jaxspec.tune(tiny_target(), draft, [prompt(9)], trials=1, progress=False) is None


def test_only_trees_that_the_rule_and_the_draft_allow_are_tried(monkeypatch):
    tried = []

    def run(_, plan):
        tried.append(plan.tree)
        return Timing(plan.nodes, 1)

    monkeypatch.setattr("jaxspec.bench.tune.time_plan", run)
    draft, sampling = any_draft("dflash", tiny_target()), Sampling(rule="rejection")
    assert jaxspec.tune(tiny_target(), draft, [[1]], sampling=sampling) == Tree(6, 1, 7)
    assert {tree.topk for tree in tried} == {1}
    assert jaxspec.tune(tiny_target(), draft, [[1]]).nodes == 1024


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"draft": None}, "no tree to try"),
        ({"prompts": []}, "prompts is empty"),
        ({"batch": 0}, "batch=0"),
        ({"trials": 0}, "trials=0"),
        ({"max_new_tokens": 256}, "beyond the target's context"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"draft": any_draft("ngram", tiny_target()), "prompts": [[1]]} | changes
    with pytest.raises(PlanError, match=message):
        jaxspec.tune(tiny_target(), **arguments)
