"""`score`, `top_logprobs`, `sampling_logprobs` and `logit_bias`, against generation and float64."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, Sampling, Tree, generate, score
from jaxspec.engine.scoring import scoring_settings
from pallas_kernels import XLA
from tests.support import (
    any_draft,
    bits,
    exhaustive,
    padded,
    plain,
    prompt,
    state_bits,
    tiny_hybrid,
    tiny_target,
    word_target,
)

PROMPTS = [prompt(70), prompt(70), prompt(1)]


@pytest.mark.parametrize(
    ("family", "kind"), [(tiny_target, "ngram"), exhaustive(tiny_hybrid, "model")]
)
def test_a_generated_continuation_gets_its_very_log_probabilities(family, kind):
    target, samplings = family(), [None, Sampling(top_p=0.8), Sampling(temperature=2)]
    options = {"max_new_tokens": [70, 33, 1], "stop_ids": (), "top_logprobs": 5}
    out = generate(
        target, PROMPTS, draft=any_draft(kind, target), tree=Tree(2), sampling=samplings, **options
    )
    scores = score(target, PROMPTS, [c.tokens for c in out], top_logprobs=5)
    for ours, c in zip(scores, out, strict=True):
        assert (ours.tokens, ours.logprobs, ours.top_logprobs) == (
            c.tokens,
            c.logprobs,
            c.top_logprobs,
        )
    assert [x.greedy for x in scores[:2]] == [True, False]
    assert [next(iter(top.items())) for top in out[0].top_logprobs] == list(
        zip(*bits(out[0])[:2], strict=True)
    )
    assert score(target, PROMPTS, [[], [5], np.array([5])])[0] == jaxspec.Score([], [], None, True)


def test_the_log_probabilities_follow_their_definitions():
    target, ids = tiny_target(), prompt(9)
    bias = {3: 2.5, 9: -math.inf}
    sampling = Sampling(temperature=0.5, top_k=6, logit_bias=bias)
    out = plain(target, ids, 8, sampling=sampling, seed=0, top_logprobs=20)
    hidden = target.read(XLA, jnp.array([ids + out.tokens])).hidden[0, len(ids) - 1 : -1]
    for index, logits in enumerate(np.asarray(target.logits(XLA, hidden), float)):
        raw = logits - np.logaddexp.reduce(logits)
        top = out.top_logprobs[index]
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert list(top.values()) == pytest.approx(np.sort(raw)[:-21:-1], abs=0.03)
        assert list(top.values()) == pytest.approx(raw[list(top)], abs=0.03)
        logits[list(bias)] += list(bias.values())
        wanted = logits[out.tokens[index]] / 0.5 - np.logaddexp.reduce(np.sort(logits)[-6:] / 0.5)
        assert out.sampling_logprobs[index] == pytest.approx(wanted, abs=0.08)
    assert plain(target, ids, 8).sampling_logprobs == [0.0] * 8


@pytest.mark.slow
def test_a_bias_is_a_traced_value_in_the_core_too():
    target, ids = tiny_target(), prompt(9)
    plan, traces = jaxspec.make_plan(target, batch=1, max_context=32), []

    @jax.jit
    def run(target, sampling):
        traces.append(sampling)
        state = jaxspec.prefill(
            plan, target, None, *padded([ids]), sampling=sampling, seed=0, stop_ids=()
        )
        return jaxspec.decode(plan, target, None, state, 8)

    for bias in ({0: 3.0}, dict.fromkeys(range(50), -math.inf)):
        sampling = Sampling(logit_bias=bias)
        assert state_bits(run(target, sampling), 0) == bits(
            plain(target, ids, 8, sampling=sampling, seed=0)
        )
    assert run(target, Sampling(logit_bias={64: 1})).finish_reasons() == ["error"]
    assert len(traces) == 1


def test_a_bias_is_a_value():
    given = {7: 0.1, 2: -math.inf}
    sampling = Sampling(logit_bias=given)
    given[7] = 5
    assert sampling.logit_bias == {2: -math.inf, 7: 0.1}
    assert (
        len({sampling, pickle.loads(pickle.dumps(sampling)), Sampling(logit_bias={}), Sampling()})
        == 2
    )
    for bad, message in [
        ({"7": 1}, "key '7'"),
        ({7: math.inf}, "out of bounds"),
        ({7: math.nan}, "nan"),
        ([7], "a dict"),
    ]:
        with pytest.raises(PlanError, match=message):
            Sampling(logit_bias=bad)


def test_text_is_tokenised_as_a_continuation(tmp_path):
    target = word_target(tmp_path)
    (settings,) = scoring_settings(target, "w7", "w8 w9", None, 99, True, None)
    assert (settings.prompt, settings.forced) == ([1, 3, 7, 4], [8, 9])


def test_tokens_that_cannot_be_scored_get_nan():
    target = nnx.clone(tiny_target())
    target.embed_tokens[...] = target.embedding.at[63].set(jnp.nan)
    spoiled, clean, _ = score(target, PROMPTS[2:] * 3, [[5, 63, 7], [5], [5]])
    assert (np.isnan(spoiled.logprobs).tolist(), spoiled.greedy) == ([False, False, True], False)
    assert spoiled.logprobs[:1] == clean.logprobs


@pytest.mark.parametrize(
    ("continuations", "message"),
    [
        ([[1], [2]], "for each of the 1 prompts"),
        ([7], "inside another list"),
        ([[64]], "Continuation 0 holds the id 64"),
        (["text"], "Continuation 0: .*no tokenizer"),
        ([[1] * 256], "beyond the context of 256"),
    ],
)
def test_bad_continuations_are_refused(continuations, message):
    with pytest.raises(PlanError, match=message):
        score(tiny_target(), [[1]], continuations)
