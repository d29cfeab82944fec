"""More prompts than slots."""

import dataclasses
import time

import jax.numpy as jnp
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, Sampling, Tree, generate, make_plan
from jaxspec.engine import calls
from jaxspec.engine import scheduler as scheduling
from jaxspec.engine.request import Request
from jaxspec.protocols import BufferSpec, DraftSpec, Proposal
from tests.support import (
    any_draft,
    bits,
    exhaustive,
    plain,
    prompt,
    state_bits,
    tiny_hybrid,
    tiny_target,
)

PROMPTS = [prompt(length) for length in (70, 1, 9, 130, 64, 2, 33, 5, 65, 12, 3)]


def whole(completion):
    return dataclasses.asdict(completion) | {"timings": None, "cached_tokens": None}


def filled_scheduler(prompts, budgets=40, interactive=True):
    request = Request(tiny_target(), None, prompts, budgets, stop_ids=())
    call = calls.Call.of(request, request.plan(8))
    scheduler, wait = calls.start_scheduler(call._plan, request.models, ["shared"], interactive)
    wait()
    for sequence in call.sequences:
        scheduler.add(sequence)
    return scheduler, call.sequences


@pytest.mark.parametrize(
    ("model", "kind", "tree", "sampling"),
    [
        (tiny_target, "ngram", None, None),
        exhaustive(
            tiny_target,
            "eagle3",
            Tree(3, 2, 6),
            Sampling(top_k=9, repetition_penalty=1.3, frequency_penalty=0.2),
        ),
        exhaustive(tiny_hybrid, "model", Tree(2), None),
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


def test_each_prompt_has_its_own_sampling_and_stops():
    target, ids = tiny_target(), prompt(9)
    samplings = [
        None,
        Sampling(temperature=1.5, top_k=7),
        Sampling(logit_bias={5: 1e3}),
        Sampling(top_p=0.4),
    ]
    stops = [(), range(0, 64, 3), None, [7, 9]]
    out = generate(
        target, [ids] * 4, sampling=samplings, stop_ids=stops, seed=3, max_new_tokens=12, batch=3
    )
    for completion, sampling, stop_ids in zip(out, samplings, stops, strict=True):
        assert completion == plain(target, ids, 12, sampling=sampling, stop_ids=stop_ids, seed=3)
    assert out[2].tokens == [5] * 12
    assert len({tuple(c.tokens) for c in out}) == 4


def test_greedy_settings_skip_the_sampler_only_if_they_change_nothing():
    """The functional core always runs the sampler."""
    target, ids = tiny_target(), prompt(9)
    plan, greedy = make_plan(target, batch=1, max_context=64), plain(target, ids, 20).tokens
    changing = {"repetition_penalty": 0.01, "presence_penalty": -9, "frequency_penalty": -9}
    changing |= {"min_new_tokens": 20, "logit_bias": {greedy[1]: -99}}
    for name, value in (changing | {"top_k": 2, "top_p": 0.5, "min_p": 0.5}).items():
        options = {"sampling": Sampling(temperature=0, **{name: value}), "stop_ids": greedy[9:10]}
        state = jaxspec.prefill(plan, target, None, [ids], [len(ids)], **options)
        (out,) = generate(target, [ids], max_new_tokens=20, **options)
        assert bits(out) == state_bits(jaxspec.decode(plan, target, None, state, 20), 0)
        assert (out.tokens != greedy[: greedy.index(greedy[9]) + 1]) == (name in changing)


@pytest.mark.parametrize("is_watched", [False, True])
def test_rounds_run_between_a_prefills_chunks_only_for_a_watched_sequence(monkeypatch, is_watched):
    monkeypatch.setattr(scheduling, "PREFILL_SECONDS", 1e-9)
    scheduler, (first, second) = filled_scheduler([prompt(3), prompt(200)])
    first.is_watched = is_watched
    while not second.tokens:
        scheduler.step()
    assert (len(first.tokens) > 2) == is_watched


def test_prompts_that_end_at_their_first_token_do_not_hold_up_a_running_sequence(monkeypatch):
    monkeypatch.setattr(scheduling, "PREFILL_SECONDS", 1e-9)
    scheduler, (first, *others) = filled_scheduler([prompt(3)] * 61, [20] + [1] * 60)
    while first.completion is None:
        scheduler.step()
    assert others[-1].completion is None


def test_a_slow_host_gets_longer_stretches(monkeypatch):
    wanted = []
    monkeypatch.setattr(scheduling, "_steps", lambda seconds, *_: wanted.append(seconds) or 1)
    scheduler, _ = filled_scheduler([prompt(3)])
    for _ in range(10):
        time.sleep(scheduling.HOST_BOUND_SECONDS)
        scheduler.step()
    assert wanted[1] < wanted[-1] == scheduling.HOST_BOUND_SECONDS


def test_a_closed_call_with_waiting_prompts_outlasts_a_host_of_any_speed(monkeypatch):
    wanted = []
    scheduler, _ = filled_scheduler([prompt(3)] * 9, interactive=False)
    while scheduler.decoding_since is None:
        scheduler.step()
    monkeypatch.setattr(scheduling, "_steps", lambda seconds, *_: wanted.append(seconds) or 1)
    for _ in range(10):
        time.sleep(scheduling.HOST_BOUND_SECONDS)
        scheduler.step()
    assert wanted[-1] >= scheduling.HOST_MARGIN * scheduling.HOST_BOUND_SECONDS


def test_samples_share_one_prefill_and_each_repeats_alone():
    target, ids, options = tiny_target(), prompt(70), {"sampling": Sampling(), "stop_ids": ()}
    first, second = generate(target, [ids, ids[:64]], n=4, batch=3, max_new_tokens=12, **options)
    assert [c.cached_tokens for c in first + second] == [0, 70, 70, 70, 64, 64, 64, 64]
    assert len({tuple(c.tokens) for c in first + second}) == 8
    for c in first + second:
        assert c == plain(target, ids[: c.prompt_tokens], 12, seed=c.seed, **options)
    pieces = jaxspec.stream(target, [ids], n=4, batch=3, max_new_tokens=12, **options)
    assert {p.sample: p.completion for p in pieces} == dict(enumerate(first))


class Counting(nnx.Module):
    """Proposes the number of tokens that it has been given, which is right only if it began at zero."""

    def __init__(self):
        self.spec = DraftSpec("counting", 1, state=(BufferSpec("seen", (2, "batch"), "int32"),))

    def propose(self, plan, target, state, context):
        return Proposal(state["seen"][1, :, None] % 64), state

    def commit(self, plan, target, state, rows):
        return {"seen": state["seen"].at[1, rows.sequences].add(rows.count)}


@pytest.mark.slow
def test_a_reused_slot_starts_clean_even_after_an_error():
    target, poison = nnx.clone(tiny_target()), 63
    target.embed_tokens[...] = target.embedding.at[poison].set(jnp.nan)
    prompts = [[1, 2, 3], [4, poison, 5] * 9, [6] * 7, [poison], [7, 8], [9] * 4]
    out = generate(target, prompts, draft=Counting(), max_new_tokens=6, batch=2, trace=True)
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
    monkeypatch.delattr(calls, "Runner")
    for call in (generate, jaxspec.stream):
        with pytest.raises(PlanError, match=message):
            call(tiny_target(), prompts, **{"max_new_tokens": 8} | options)
