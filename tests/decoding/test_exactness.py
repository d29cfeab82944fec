"""A row's bits depend on nothing else in the call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import PlanError, Tree, generate, make_plan
from tests.support import (
    any_draft,
    bits,
    block_draft,
    exhaustive,
    padded,
    plain,
    prompt,
    scripted_chain,
    slow,
    state_bits,
    tiny_target,
    true_texts,
)


def drafted(target, ids, depth, right, count):
    draft = scripted_chain(true_texts(target, [ids], count), depth, right)
    return generate(
        target, [ids], draft=draft, tree=Tree(depth), max_new_tokens=count, stop_ids=()
    )[0]


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32")])
@pytest.mark.slow
def test_wide_models_sum_in_one_order(dtype):
    """D1: one position among 1, 4 and 8 rows."""
    shape = {"hidden_size": 2048, "intermediate_size": 576, "head_dim": 64, "num_hidden_layers": 1}
    target, ids = tiny_target(dtype=dtype, **shape), prompt(60)
    for depth in (3, 7):
        out = drafted(target, ids, depth, depth, 17)
        assert out.accepted_length == depth + 1
        assert bits(out) == bits(plain(target, ids, 17))


@pytest.mark.parametrize("nudge", [0, slow(2**-9)])
def test_ties_break_alike(nudge):
    """D2: each row of the head's upper half copies one of the lower half, or nearly."""
    target, ids = nnx.clone(tiny_target(max_position_embeddings=512)), prompt(5)
    lower = target.head[:32]
    target.lm_head[...] = jnp.concatenate([lower, lower.at[:, 0].add(nudge)])
    reference = plain(target, ids, 256)
    assert (max(reference.tokens) < 32) == (nudge == 0)
    assert bits(drafted(target, ids, 5, 4, 256)) == bits(reference)


@pytest.mark.parametrize("kind", ["dspark", "model", exhaustive("ngram")])
@pytest.mark.slow
def test_a_row_and_its_proposals_ignore_the_batch(kind):
    """D3 and F5, with prompts of one to three chunks."""
    target = tiny_target()
    draft = any_draft(kind, target)
    ids, options = prompt(70), {"draft": draft, "max_new_tokens": 40, "stop_ids": (), "trace": True}
    (alone,) = generate(target, [ids], **options)
    batch = generate(target, [ids, prompt(1), prompt(64), prompt(150), ids], **options)
    assert bits(alone) == bits(plain(target, ids, 40))
    assert batch[0] == alone == batch[4]


@pytest.mark.slow
def test_rejected_rows_leave_a_sliding_window_alone():
    """G2."""
    target = tiny_target(use_sliding_window=True, sliding_window=8, max_window_layers=1)
    reference = plain(target, prompt(6), 24)
    assert reference.logprobs[:3] == plain(tiny_target(), prompt(6), 3).logprobs
    assert reference.logprobs[3] != plain(tiny_target(), prompt(6), 4).logprobs[3]
    for right in (0, 4):
        assert bits(drafted(target, prompt(6), 4, right, 24)) == bits(reference)


@pytest.mark.slow
def test_dead_slots_never_leak():
    """G3."""
    target, draft = tiny_target(), block_draft(tiny_target())
    plan = make_plan(target, draft, batch=1, max_context=100, trace=True)
    clean = jaxspec.prefill(plan, target, draft, *padded([prompt(50)]), stop_ids=())
    poisoned = jax.tree.map(lambda x: x.at[..., 50:, :].set(jnp.nan), (clean.target, clean.draft))
    dirty = clean.replace(target=poisoned[0], draft=poisoned[1])
    clean, dirty = (jaxspec.decode(plan, target, draft, state, 30) for state in (clean, dirty))
    assert state_bits(dirty, 0) == bits(plain(target, prompt(50), 30))
    np.testing.assert_array_equal(dirty.traced_tokens, clean.traced_tokens)


def test_traced_bad_prompts_fail_alone():
    """J1: known values raise; traced ones cannot, so their rows end with an error."""
    target = tiny_target()
    plan = make_plan(target, batch=5, max_context=64)
    tokens, lengths = padded([prompt(4), [1, 64], [-1], [5], [5]], filler=-7)
    lengths[3:] = 0, 5
    with pytest.raises(PlanError, match=r"Prompt 1 holds the id 64.*0 to 63"):
        jaxspec.prefill(plan, target, None, tokens, lengths)
    state = jax.jit(jaxspec.prefill, static_argnums=0)(plan, target, None, tokens, lengths)
    state = jaxspec.decode(plan, target, None, state, 6)
    assert state_bits(state, 0) == bits(plain(target, prompt(4), 6))
    assert [state_bits(state, row) for row in range(1, 5)] == [([], [], "error")] * 4


@pytest.mark.parametrize(
    ("tokens", "lengths", "message"),
    [
        ([[1, 2]], [0], "Prompt 0 is empty"),
        ([[1, 2]], [3], r"lengths\[0\]=3.*0 to 2"),
        ([[1.0]], [1], "Pass integers"),
        ([[1], [2]], [1, 1], r"needs \[1, time\]"),
        ([[1] * 9], [1], "max_context=8"),
    ],
)
def test_prefill_refuses_bad_arrays(tokens, lengths, message):
    plan = make_plan(tiny_target(), batch=1, max_context=8)
    with pytest.raises(PlanError, match=message):
        jaxspec.prefill(plan, tiny_target(), None, tokens, lengths)
