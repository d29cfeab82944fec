"""The noise that a sequence gets when the caller gives no seed."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxspec
from jaxspec import Sampling
from jaxspec.sampling.seeds import batch_seeds, prompt_seeds
from tests.support import padded, tiny_target

PROMPTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, max_size=8)
HOT = {"sampling": Sampling(temperature=100), "stop_ids": ()}


def sampled(prompts, **options):
    out = jaxspec.generate(tiny_target(), prompts, max_new_tokens=12, **HOT, **options)
    return [tuple(c.tokens) for c in out]


def test_sequences_are_independent_and_a_call_repeats():
    """E5. At this temperature the noise alone picks the tokens."""
    prompts = [[1, 2], [1, 3], [1, 2]]
    texts = sampled(prompts)
    assert len(set(texts)) == 3
    assert sampled(prompts) == texts
    assert sampled([[9], [1, 2], [1, 2]])[1:] == texts[::2]
    first, _, copy = sampled(prompts, seed=0)
    assert first == copy
    seeds = [c.seed for c in jaxspec.generate(tiny_target(), prompts, max_new_tokens=1, **HOT)]
    assert sampled(prompts[::-1], seed=seeds[::-1]) == texts[::-1]


def test_prefill_gives_the_seeds_of_generate_under_a_trace_too():
    prompts = [[1, 2], [1], [1, 2]]
    plan = jaxspec.make_plan(tiny_target(), batch=3, max_context=16)

    def seeds(*arrays):
        return jaxspec.prefill(plan, tiny_target(), None, *arrays, **HOT).sampler["seeds"]

    np.testing.assert_array_equal(jax.jit(seeds)(*padded(prompts, 7)), prompt_seeds(prompts))


@given(PROMPTS)
def test_seeds_differ_and_ignore_padding_and_other_prompts(prompts):
    seeds = prompt_seeds(prompts).tolist()
    assert len(set(seeds)) == len(prompts)
    assert batch_seeds(*padded(prompts, 5)).tolist() == seeds
    assert prompt_seeds([[7], *prompts]).tolist()[1:] == seeds


def test_the_seeds_never_change():
    """They decide what users sample."""
    assert prompt_seeds([[1, 2], [1, 2], [49151]]).tolist() == [522427499, 649534901, 2505014747]
