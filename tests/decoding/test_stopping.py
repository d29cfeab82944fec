"""Stop tokens, budgets, the context limit, and sequences that end at different times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, Tree, generate, make_plan
from tests.support import (
    bits,
    checked_decode,
    exhaustive,
    padded,
    plain,
    prompt,
    scripted_chain,
    state_bits,
    tiny_target,
    true_texts,
)

PROMPT = prompt(9)


def with_chain(right, **options):
    draft = scripted_chain(true_texts(tiny_target(), [PROMPT]), 4, right)
    options = {"stop_ids": (), "trace": True} | options
    return generate(tiny_target(), [PROMPT], draft=draft, tree=Tree(4), **options)[0]


def test_a_stop_token_ends_the_output_inside_a_block():
    """F1."""
    tokens = plain(tiny_target(), PROMPT, 16).tokens
    for stop_ids in [*([token] for token in tokens[:8]), {tokens[7], tokens[3]}]:
        out = with_chain(4, stop_ids=stop_ids, max_new_tokens=16)
        end = min(map(tokens.index, stop_ids))
        assert (out.tokens, out.finish_reason) == (tokens[: end + 1], "stop")
        assert bits(out) == bits(plain(tiny_target(), PROMPT, 16, stop_ids=stop_ids))


def test_a_rejected_stop_token_stops_nothing():
    """F1."""
    free = with_chain(0, max_new_tokens=8)
    rejected = {token for round in free.rounds for token in round.tokens[1:]} - set(free.tokens)
    assert rejected
    assert bits(with_chain(0, stop_ids=rejected, max_new_tokens=8)) == bits(free)


def test_stop_ids_default_to_the_checkpoint():
    first = plain(tiny_target(), PROMPT, 1).tokens[0]
    target = tiny_target(eos_token_id=first)
    assert plain(target, PROMPT, 5, stop_ids=None).finish_reason == "stop"
    assert bits(plain(target, PROMPT, 0, stop_ids=None)) == ([], [], "length")
    assert len(plain(target, PROMPT, 5, stop_ids=()).tokens) == 5


def test_budgets_are_exact():
    """F2."""
    full = plain(tiny_target(), PROMPT, 11)
    for budget in range(12):
        out = with_chain(4, max_new_tokens=budget)
        assert bits(out) == (full.tokens[:budget], full.logprobs[:budget], "length")


def test_accepted_lengths_are_counted():
    """H6 and E6."""
    oracle, wrong = with_chain(4, max_new_tokens=16), with_chain(0, max_new_tokens=16)
    assert (oracle.accepted_length, oracle.num_rounds, oracle.accepted_at) == (5, 3, [3] * 4)
    assert (wrong.accepted_length, wrong.num_rounds, wrong.accepted_at) == (1, 15, [0] * 4)
    some = with_chain(2, max_new_tokens=8)
    assert [round.accepted for round in some.rounds] == [2, 2, 1]  # the budget cuts the last
    assert some.accepted_at == [3, 2, 0, 0]
    assert some.rounds[0].tokens[:3] == some.tokens[:3]
    assert some.rounds[0].parents == [-1, 0, 1, 2, 3]
    assert bits(some) == bits(plain(tiny_target(), PROMPT, 8))


@pytest.mark.parametrize("limit", [exhaustive(32), 57, 58])
@pytest.mark.slow
def test_the_context_limit_is_exact(limit):
    """F3 and J1. At 57 the headroom fills the buffers to their last slot; 58 needs a new chunk."""
    target, prompts = (
        tiny_target(),
        [prompt(limit - 5), prompt(limit - 1), prompt(limit), prompt(3)],
    )
    draft = scripted_chain(true_texts(target, prompts, 64), 6, 6)
    plan = make_plan(target, draft, Tree(6), batch=4, max_context=limit)
    state = checked_decode(plan, target, draft, prompts)
    for row, ids in enumerate(prompts):
        assert state_bits(state, row) == bits(plain(target, ids, limit - len(ids)))
    before = jaxspec.prefill(plan, target, draft, *padded(prompts))
    caches = [s.target["kv"][:, :, 0, :, : limit - 5] for s in (before, state)]
    np.testing.assert_array_equal(*caches)


def test_generate_refuses_a_budget_beyond_the_context():
    """F3."""
    target = tiny_target(max_position_embeddings=32)
    assert len(plain(target, prompt(27), 5).tokens) == 5
    assert len(plain(target, prompt(27), None).tokens) == 5
    with pytest.raises(
        PlanError, match=r"27 tokens.*max_new_tokens=6.*32.*max_new_tokens=5 or less"
    ):
        plain(target, prompt(27), 6)
    with pytest.raises(PlanError, match="Shorten the prompt"):
        plain(target, prompt(32), None)


@pytest.mark.slow
def test_ragged_rows_equal_their_solo_runs():
    """F5: the rows accept none, two and all; one stops early; the padding is the stop token."""
    target, prompts = tiny_target(), [prompt(1), prompt(5), prompt(17)]
    texts = true_texts(target, prompts)
    stop = next(t for t in texts[1][7:] if t not in texts[0][1:21] + texts[1][5:7])
    draft = scripted_chain(texts, 4, [0, 2, 4])
    plan = make_plan(target, draft, Tree(4), batch=3, max_context=64)
    state = jaxspec.prefill(plan, target, draft, *padded(prompts, stop), stop_ids=[stop])
    assert state.finish_reasons()[:2] == [None, None]
    state, info = jaxspec.step(plan, target, draft, state)
    assert info.committed.tolist()[:1] == [1]
    state = jaxspec.decode(plan, target, draft, state, 20)
    assert state.finish_reasons()[:2] == ["length", "stop"]
    for row, ids in enumerate(prompts):
        assert state_bits(state, row) == bits(plain(target, ids, 20, stop_ids=[stop]))
    frozen, info = jaxspec.step(plan, target, draft, state, 20)
    assert not info.committed.any()
    assert (info.tokens == -1).all()
    jax.tree.map(np.testing.assert_array_equal, frozen.to_host(), state.to_host())

    checked = checked_decode(plan, target, draft, prompts, 20)
    assert checked.accepted_at.sum(-1).tolist() == [0, 13, 16]
    resumed = jaxspec.decode(plan, target, draft, checked, [20, 25, 30])
    assert state_bits(resumed, 2) == bits(plain(target, prompts[2], 30))


@pytest.mark.slow
def test_a_non_finite_row_fails_alone():
    target = nnx.clone(tiny_target())
    good = plain(target, PROMPT, 12)
    other = next(ids for ids in map(prompt, range(2, 30)) if _fresh_token(target, ids, good))
    tokens = plain(target, other, 4).tokens
    target.embed_tokens[...] = target.embedding.at[tokens[3]].set(jnp.nan)
    prompts = [PROMPT, other, [tokens[3]]]
    draft = scripted_chain([PROMPT + good.tokens, other + tokens, [0]], 4, 4)
    out = generate(target, prompts, draft=draft, tree=Tree(4), max_new_tokens=12, stop_ids=())
    assert bits(out[0]) == bits(good)
    assert bits(out[1]) == bits(plain(target, other, 12))
    assert (out[1].tokens, out[1].finish_reason) == (tokens, "error")
    assert bits(out[2]) == ([], [], "error")


def _fresh_token(target, ids, good):
    """Whether the fourth new token occurs nowhere earlier, nor in the good row."""
    *earlier, token = plain(target, ids, 4).tokens
    return token not in ids + earlier + PROMPT + good.tokens
