"""Filters and penalties against their definitions, and sampled text with and without a draft."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec
from jaxspec import PlanError, Sampling, Tree, generate, make_plan
from jaxspec.bench.check import next_logits
from jaxspec.runtime import devices
from jaxspec.sampling.filters import apply_filters
from jaxspec.sampling.parameters import with_fixed_dtypes
from tests.support import (
    ScriptedDraft,
    any_draft,
    bits,
    exhaustive,
    padded,
    plain,
    prompt,
    scripted_chain,
    slow,
    tiny_target,
    true_texts,
)

PROMPT = prompt(9)
FILTERS = {on_cpu: jax.jit(lambda logits, s: apply_filters(logits, s)) for on_cpu in (True, False)}


def kept_by_sorting(logits, s):
    p = np.exp((logits - logits.max()) / s.temperature)
    if s.top_k:
        p[logits < np.sort(logits)[-s.top_k]] = 0
    ranked = np.sort(p)[::-1]
    needed = np.searchsorted(np.cumsum(ranked), s.top_p * p.sum()) if s.top_p < 1 else -1
    return (p > 0) & (p >= ranked[needed]) & (p >= s.min_p)


@pytest.mark.parametrize("on_cpu", [True, False])
@settings(max_examples=150)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 2, 17, 200]),
    top_p=st.sampled_from([1e-9, 0.31, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.07, 1.0]),
)
def test_filters_keep_what_sorting_keeps(on_cpu, seed, **options):
    """In both the CPU's and the GPU's form of the search, with ties and zeros of either sign."""
    logits = np.round(np.random.default_rng(seed).normal(size=200) * 2, 1 + seed % 4).astype(
        np.float32
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "on_cpu", lambda: on_cpu)
        kept = np.isfinite(FILTERS[on_cpu](logits, with_fixed_dtypes(Sampling(**options))))
    np.testing.assert_array_equal(kept, kept_by_sorting(logits.astype(float), Sampling(**options)))


PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 2.0}


@pytest.mark.slow
def test_penalties_and_the_minimum_length_follow_their_definitions():
    target = tiny_target(dtype="float32")
    stop = plain(target, PROMPT, 1).tokens[0]
    sampling = Sampling(temperature=0, min_new_tokens=30, **PENALTIES)
    out = plain(target, PROMPT, 30, sampling=sampling, stop_ids=[stop])
    plan = make_plan(target, batch=1, max_context=64)
    for step, token in enumerate(out.tokens):
        raw = next_logits(plan, target, PROMPT + out.tokens[:step])
        logits = raw.copy()
        for seen in set(PROMPT + out.tokens[:step]):
            logits[seen] *= 1 / 1.3 if raw[seen] > 0 else 1.3
        for seen, count in collections.Counter(out.tokens[:step]).items():
            logits[seen] -= 2.0 * count - 1.5
        logits[stop] = -np.inf
        assert token == logits.argmax()
        assert out.logprobs[step] == pytest.approx(raw[token] - np.logaddexp.reduce(raw), abs=1e-4)
    assert len(set(out.tokens)) < len(out.tokens) == 30
    assert plain(target, PROMPT, 9, sampling=Sampling(temperature=0), stop_ids=[stop]).tokens == [
        stop
    ]


@pytest.mark.parametrize("shape", [slow("chain"), "tree"])
@pytest.mark.slow
def test_penalties_follow_each_nodes_own_path(shape):
    """E4: with an oracle and a wrong draft, and a stop token that the minimum length holds back."""
    target = tiny_target()
    free = Sampling(temperature=0, **PENALTIES)
    for least in (2, 3, 6):
        stop_ids = plain(target, PROMPT, 8, sampling=free).tokens[1:]
        sampling = Sampling(temperature=0, min_new_tokens=least, **PENALTIES)
        for options in ({"sampling": sampling, "stop_ids": stop_ids}, {"sampling": free}):
            texts = true_texts(target, [PROMPT], 40, **options)
            reference = plain(target, PROMPT, 40, **options)
            assert len(reference.tokens) > least
            for right in (True, False):
                draft, tree = scripted_chain(texts, 4, 4 * right), Tree(4)
                if shape == "tree":
                    draft, tree = (
                        ScriptedDraft(texts, [0, 0, 1, 2, 2, 5], [2, 5, 6] * right),
                        Tree(3, 2, 7),
                    )
                out = plain(target, PROMPT, 40, draft=draft, tree=tree, **options)
                assert bits(out) == bits(reference)
                assert (out.accepted_length > 1) == right


BUSY = Sampling(temperature=0.8, top_k=20, top_p=0.95, min_p=0.01, frequency_penalty=0.2)
KINDS = ("dspark", "dflash", "dflash2", "eagle3", "model")


@pytest.mark.parametrize(
    ("kind", "topk"),
    [
        ("dspark", 3),
        slow("ngram", 1),
        slow("eagle3", 3),
        *(exhaustive(kind, 3) for kind in KINDS if kind not in ("dspark", "eagle3")),
        *(exhaustive(kind, 1) for kind in KINDS),
    ],
)
def test_one_seed_gives_one_text(kind, topk):
    """E5: with any draft and tree, and wherever the prompt stands."""
    target, prompts = tiny_target(), [PROMPT, prompt(70), PROMPT]
    options = {
        "draft": any_draft(kind, target),
        "tree": Tree(4, topk),
        "sampling": BUSY,
        "trace": True,
    }
    out = generate(target, prompts, seed=[7, 7, 2**32 - 1], max_new_tokens=60, **options)
    for completion, ids, seed in zip(out, prompts, [7, 7, 2**32 - 1], strict=True):
        assert bits(completion) == bits(plain(target, ids, 60, sampling=BUSY, seed=seed))
    assert out[0].tokens != out[2].tokens
    assert sum(sum(completion.accepted_at) for completion in out) > 0
    turned = generate(target, prompts[::-1], seed=[2**32 - 1, 7, 7], max_new_tokens=60, **options)
    assert turned == out[::-1]


@pytest.mark.parametrize("rule", ["shared", slow("rejection")])
def test_a_perfect_draft_is_accepted_at_any_temperature(rule):
    target = tiny_target()
    sampling = Sampling(temperature=1.5, top_p=0.8, rule=rule)
    out = plain(
        target,
        PROMPT,
        41,
        draft=jaxspec.load_draft(target, target),
        tree=Tree(4),
        sampling=sampling,
    )
    assert out.accepted_length == 5
    assert out.tokens != plain(target, PROMPT, 41).tokens


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -0.1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"temperature": [1, 2]},
        {"top_k": -1},
        {"top_k": 2.5},
        {"top_k": True},
        {"top_p": 0},
        {"top_p": 1e-50},
        {"top_p": 1.1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": float("inf")},
        {"frequency_penalty": None},
        {"min_new_tokens": -1},
        {"rule": "typical"},
    ],
)
def test_nonsense_is_refused(setting):
    with pytest.raises(PlanError, match=f"{next(iter(setting))}=.*Pass "):
        Sampling(**setting)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling": Sampling(top_k=65)}, "top_k=65.*0 to 64"),
        ({"sampling": {"temperature": 1}}, "is not a Sampling"),
        ({"sampling": Sampling(min_new_tokens=9)}, "Pass min_new_tokens=8 or less"),
        ({"sampling": Sampling(rule="rejection"), "tree": Tree(2, 2)}, "needs a chain"),
        ({"seed": jax.random.key(7)}, "PRNG key"),
        ({"seed": jax.random.PRNGKey(7)}, "PRNG key"),
        ({"seed": -1}, "seed=-1"),
        ({"seed": 2**32}, "4,294,967,295"),
        ({"seed": [1, 2]}, "one for each of the 1 prompts"),
    ],
)
def test_requests_that_do_not_fit_are_refused(options, message):
    with pytest.raises(PlanError, match=message):
        plain(tiny_target(), PROMPT, 8, draft=ScriptedDraft([[0]], [0], []), **options)


@pytest.mark.slow
def test_traced_values_work_and_traced_nonsense_fails():
    target = tiny_target()
    plan = make_plan(target, batch=1, max_context=32)

    @jax.jit
    def first(temperature, top_k, seed, stop):
        options = {"sampling": Sampling(temperature=temperature, top_k=top_k), "seed": seed}
        return jaxspec.prefill(plan, target, None, *padded([PROMPT]), stop_ids=[stop], **options)

    good = {"temperature": 2.0, "top_k": 0, "seed": 0, "stop": 0}
    for seed in range(4):
        token = first(**good | {"seed": seed}).tokens[0, len(PROMPT)]
        assert [token] == plain(
            target, PROMPT, 1, sampling=Sampling(temperature=2), seed=seed
        ).tokens
    assert first(**good).finish_reasons() == [None]
    for bad in ({"temperature": -1.0}, {"top_k": 65}, {"seed": -1}, {"stop": 64}):
        assert first(**good | bad).finish_reasons() == ["error"]
    decode = jax.jit(jaxspec.decode, static_argnums=0)
    assert decode(plan, target, None, first(**good), -3).finish_reasons() == ["error"]
