"""The choice of batch size and tree, on made-up times."""

import collections
import types

import pytest

from jaxspec import Tree, make_plan
from jaxspec.engine.plans import PoolOptions, engine_rounds, paged_plan
from jaxspec.engine.programs import StoreProgram
from jaxspec.engine.runner import Variant
from jaxspec.engine.speculation import TRIALS, Speculation
from jaxspec.runtime import devices
from tests.support import block_draft, tiny_target


@pytest.fixture
def speculation(monkeypatch):
    """As on an accelerator, with 64 slots."""
    target = tiny_target(weights="abstract")
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    dense = make_plan(target, block_draft(target, weights="abstract"), batch=64, max_context=256)
    plan = paged_plan(dense, PoolOptions(True, True, 1), 0, 1e12)
    variants = [Variant(*round, ready=True) for round in engine_rounds(plan, True, "shared")]
    for variant in variants:
        variant.program = object.__new__(StoreProgram)
    return Speculation(types.SimpleNamespace(plan=plan, compile=lambda _: None), variants)


def favourite(speculation, rows, acceptance, delay=lambda variant: 0):
    """A round costs 4 ms and 0.03 ms for each row. A tree is right more often than a chain."""
    time = collections.Counter()
    for _ in range(1500):
        plan = (variant := speculation.choose("shared", rows)).plan
        chance = acceptance ** (0.5 if plan.topk > 1 else 1)
        length = sum(chance**level for level in range(plan.depth + 1))
        seconds = 2 * (4e-3 + 3e-5 * plan.batch * plan.nodes)
        speculation.record(variant, seconds + delay(variant), 2, 2 * rows, round(2 * rows * length))
        time[plan.batch, plan.tree] += seconds
    ((choice, spent),) = time.most_common(1)
    return choice, spent / time.total()


@pytest.mark.parametrize(
    ("rows", "acceptance", "choice"),
    [
        (1, 0.6, (1, Tree(7, 4, 32))),
        (20, 0.6, (32, Tree(3, 1, 4))),
        (5, 0, (8, Tree(0, 1, 1))),
        (64, 0.2, (64, Tree(0, 1, 1))),
    ],
)
def test_it_settles_on_the_fastest_tree_for_the_load(speculation, rows, acceptance, choice):
    chosen, share = favourite(speculation, rows, acceptance)
    assert chosen == choice
    assert 0.95 < share < 1


def test_slow_first_calls_do_not_decide_the_choice(speculation):
    """The host is busy with a program's first two calls, and with the first of the next program."""
    calls = collections.Counter()

    def delay(variant):
        calls[variant] += 1
        return 0.5 * (calls[variant] in (1, 2, TRIALS) and variant.plan.depth == 0)

    assert favourite(speculation, 8, 0, delay)[0][1].depth == 0


def test_one_time_that_is_too_low_does_not_decide_the_choice(speculation):
    favourite(speculation, 8, 0)
    slowest = next(
        v for v in speculation.variants if (v.plan.batch, v.plan.nodes, v.greedy) == (8, 32, False)
    )
    speculation.record(slowest, 1e-4, 2, 16, 16)
    assert speculation.choose("shared", 8) is not slowest


def test_a_paused_draft_is_taken_up_again_when_the_text_changes(speculation):
    assert favourite(speculation, 8, 0)[0][1].depth == 0
    assert favourite(speculation, 8, 0.9)[0][1].depth == 7


def test_the_nearest_program_that_is_ready_is_used(speculation):
    for variant in speculation.variants[1:]:
        variant.ready = variant.plan.batch == 32
    assert [speculation.choose("shared", rows).plan.batch for rows in (1, 33)] == [32, 64]
