"""More prompts than slots."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, Sampling, Tree, generate
from jaxspec.engine import pace, scheduler
from jaxspec.protocols import BufferSpec, DraftSpec, Proposal
from jaxspec.runtime.program import Program
from tests.support import any_draft, bits, plain, prompt, slow, tiny_hybrid, tiny_target

PROMPTS = [prompt(length) for length in (70, 1, 9, 130, 64, 2, 33, 5, 65, 12, 3)]


def whole(completion):
    return dataclasses.asdict(completion) | {"timings": None}


@pytest.mark.parametrize(
    ("model", "kind", "tree", "sampling"),
    [
        (tiny_target, "ngram", None, None),
        slow(
            tiny_target,
            "eagle3",
            Tree(3, 2, 6),
            Sampling(top_k=9, repetition_penalty=1.3, frequency_penalty=0.2),
        ),
        slow(tiny_hybrid, "model", Tree(2), None),
    ],
)
def test_results_keep_their_order_and_equal_the_solo_runs(
    model, kind, tree, sampling, compilations
):
    """Their proposals too, which show a slot that kept something of its last prompt."""
    target = model()
    options = {"draft": any_draft(kind, target), "tree": tree, "sampling": sampling, "trace": True}
    options |= {"max_new_tokens": 24, "stop_ids": range(0, 64, 11)}
    solo = [generate(target, [ids], seed=seed, **options)[0] for seed, ids in enumerate(PROMPTS)]
    assert len({len(c.tokens) for c in solo}) > 3
    out = generate(target, PROMPTS, seed=range(11), batch=3, **options)
    assert list(map(whole, out)) == list(map(whole, solo))
    compilations.clear()
    again = generate(target, PROMPTS[::-1] * 3, seed=[*range(10, -1, -1)] * 3, batch=3, **options)
    assert list(map(whole, again)) == list(map(whole, solo[::-1] * 3))
    assert not compilations


def test_slots_are_refilled_without_the_host(monkeypatch):
    target, prompts, calls = tiny_target(), [prompt(9 + extra) for extra in range(12)], []
    monkeypatch.setattr(pace, "SECONDS", 1e6)  # so that no call is cut short
    generate(target, prompts, max_new_tokens=5, stop_ids=(), batch=4)
    real = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *call: calls.append(1) or real(*call))
    out = generate(target, prompts, max_new_tokens=5, stop_ids=(), batch=4)
    assert len(calls) == 4  # the empty state, and then one call for every four prompts
    assert list(map(bits, out)) == [bits(plain(target, ids, 5)) for ids in prompts]


def test_each_prompt_has_its_own_budget():
    target, prompts = tiny_target(), [prompt(length) for length in (9, 250, 3, 12, 240, 5)]
    budgets, options = [5, 6, 0, 1, None, 20], {"stop_ids": (), "batch": 4}
    out = generate(target, prompts, max_new_tokens=budgets, **options)
    assert [(c.prompt_tokens, len(c.tokens)) for c in out] == [
        (9, 5),
        (250, 6),
        (3, 0),
        (12, 1),
        (240, 16),
        (5, 20),
    ]
    assert out == [plain(target, *pair) for pair in zip(prompts, budgets, strict=True)]


class Counting(nnx.Module):
    """Proposes the number of tokens that it has been given, which is right only if it began at zero."""

    def __init__(self):
        self.spec = DraftSpec("counting", 1, state=(BufferSpec("seen", (2, "batch"), "int32"),))

    def propose(self, plan, target, state, context):
        return Proposal(state["seen"][1, :, None] % 64), state

    def commit(self, plan, target, state, rows):
        return {"seen": state["seen"].at[1, rows.sequences].add(rows.count)}


@pytest.mark.slow
def test_a_reused_slot_starts_clean_even_after_an_error(monkeypatch):
    target, poison = nnx.clone(tiny_target()), 63
    target.embed_tokens[...] = target.embedding.at[poison].set(jnp.nan)
    prompts = [[1, 2, 3], [4, poison, 5] * 9, [6] * 7, [poison], [7, 8], [9] * 4]
    calls, real = [], scheduler.Scheduler._poll

    def look(self, host, slots):
        calls.append(np.asarray(host.remaining))
        return real(self, host, slots)

    monkeypatch.setattr(scheduler.Scheduler, "_poll", look)
    out = generate(target, prompts, draft=Counting(), max_new_tokens=6, batch=2, trace=True)
    assert any(left.min() == 0 < left.max() for left in calls)  # a slot was refilled in mid-run
    assert [c.finish_reason for c in out] == ["length", "error"] * 2 + ["length"] * 2
    for ids, completion in zip(prompts, out, strict=True):
        assert bits(completion) == bits(plain(target, ids, 6))
        assert [r.tokens[1] for r in completion.rounds[:1]] in ([], [len(ids)])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1]] * 700 + [[64]], {"batch": 2}, "Prompt 700 holds the id 64"),
        ([[1]] * 5 + [[1] * 250], {"batch": 2}, "Prompt 5 has 250 tokens"),
        ([[1]] * 5, {"batch": 2, "seed": [1, 2]}, "each of the 5 prompts"),
        ([[1]] * 3, {"max_new_tokens": [1, 2]}, "each of the 3 prompts"),
        ([[1] * 9, [1]], {"max_new_tokens": [1, 256]}, "Prompt 1 has 1 tokens.*=255 or less"),
        ([[1]], {"batch": 0}, "batch=0"),
        ([[1]] * 4097, {}, "Pass batch=4,096 or less"),
    ],
)
def test_bad_input_is_refused_before_any_work(prompts, options, message, monkeypatch):
    monkeypatch.delattr(scheduler, "programs")
    for call in (generate, jaxspec.stream):
        with pytest.raises(PlanError, match=message):
            call(tiny_target(), prompts, **{"max_new_tokens": 8} | options)
