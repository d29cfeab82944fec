import pytest

import jaxspec
from jaxspec import CheckpointError, Tree, generate, make_plan
from tests.support import (
    add_tokenizer,
    bits,
    checked_decode,
    exhaustive,
    golden_copy,
    plain,
    prompt,
    similar_model,
    slow,
    state_bits,
    tiny_target,
)


@pytest.mark.slow
def test_each_proposal_is_the_draft_models_own_continuation():
    target, ids = tiny_target(), prompt(62)
    model = similar_model(target)
    draft = jaxspec.load_draft(model, target)
    (out,) = generate(target, [ids], draft=draft, tree=Tree(3), max_new_tokens=40, trace=True)
    assert bits(out) == bits(plain(target, ids, 40))
    assert {round.accepted for round in out.rounds} == {0, 1, 2, 3}
    known = 1
    for round in out.rounds:
        assert round.tokens[1:] == plain(model, ids + out.tokens[:known], 3).tokens
        known += round.accepted + 1


@pytest.mark.slow
def test_a_target_drafting_for_itself_is_always_right():
    target, prompts = tiny_target(), [prompt(1), prompt(47)]
    draft = jaxspec.load_draft(target, target)
    state = checked_decode(
        make_plan(target, draft, Tree(5), batch=2, max_context=60), target, draft, prompts
    )
    assert state.rounds.tolist() == [10, 2]
    assert state_bits(state, 1) == bits(plain(target, prompts[1], 13))


@pytest.mark.slow
def test_a_search_deeper_than_its_nodes_stays_inside_the_cache():
    """B2: the draft runs 12 levels ahead, although a path holds only 4 rows."""
    target = tiny_target(num_hidden_layers=1)
    draft = jaxspec.load_draft(target, target)
    plan = make_plan(target, draft, Tree(12, 2, 4), batch=1, max_context=59)
    assert checked_decode(plan, target, draft, [prompt(55)]).generated.item() == 4


def with_words(tmp_path, name, vocab_size, stem="w"):
    folder = golden_copy(tmp_path / name, "target", vocab_size=vocab_size, num_hidden_layers=1)
    return jaxspec.load_target(add_tokenizer(folder, 56, stem), weights="random")


@pytest.mark.parametrize(("ours", "theirs"), [slow(60, 96), exhaustive(96, 60)])
def test_vocabularies_may_be_padded_differently(tmp_path, ours, theirs):
    """H1."""
    target, ids = with_words(tmp_path, "target", theirs), [5, theirs - 1, 9]
    draft = jaxspec.load_draft(with_words(tmp_path, "draft", ours), target)
    state = checked_decode(make_plan(target, draft, batch=1, max_context=40), target, draft, [ids])
    assert state_bits(state, 0) == bits(plain(target, ids, 37))
    assert not state.malformed.any()


def test_other_tokens_are_refused(tmp_path):
    """H1."""
    with pytest.raises(CheckpointError, match="its id 5 is 'x5', and the target's is 'w5'"):
        jaxspec.load_draft(with_words(tmp_path, "a", 64, "x"), with_words(tmp_path, "b", 64))
    with pytest.raises(CheckpointError, match="vocab_size=60 and the target 64"):
        jaxspec.load_draft(tiny_target(vocab_size=60), tiny_target())
