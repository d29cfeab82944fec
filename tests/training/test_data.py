"""The conversations: how they begin, how the target writes them, and how they are stored."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxspec
from jaxspec import PlanError, Sampling
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import labelled
from jaxspec.training.data.corpus import Corpus, read_texts, shuffled
from jaxspec.training.data.generation import Continuation, plan_slots, run_scripts
from jaxspec.training.data.prompts import (
    AnswerSettings,
    Conversation,
    GivenPrompts,
    InventedPrompts,
)
from jaxspec.training.data.seed_prompts import draw_seed_prompt
from tests.support import add_tokenizer, golden_copy, plain, prompt, slow, tiny_target

SETTINGS = AnswerSettings(
    length=40, temperature=0.7, seed=0, chat_template=True, template_variables={}
)


def written(target, scripts, slots, sampling=None):
    plan = plan_slots(target, SETTINGS.length, slots, "auto")
    stretches = run_scripts(plan, target, sampling or Sampling(), iter(scripts))
    return [result for results, _ in stretches for result in results]


def one_request(*request):
    return (yield Continuation(*request))


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = golden_copy(tmp_path_factory.mktemp("chatty"), "target", num_hidden_layers=1)
    template = (
        "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
        "assistant {{ mood }}"
    )
    return jaxspec.load_target(add_tokenizer(folder, template=template), weights="random")


@pytest.mark.parametrize("sampling", [None, slow(Sampling(temperature=0.9, top_k=9, top_p=0.9))])
def test_reused_slots_write_what_generate_does(sampling):
    target = tiny_target(dtype="float32", eos_token_id=35)
    prompts = [prompt(length) for length in (1, 30, 7, 19, 2, 38, 11)]
    temperature = 0 if sampling is None else sampling.temperature
    scripts = [one_request(np.array(p), 40, temperature, i) for i, p in enumerate(prompts)]
    texts = written(target, scripts, 3, sampling)
    for seed, (ids, text) in enumerate(zip(prompts, texts, strict=True)):
        options = {"sampling": sampling, "seed": seed, "stop_ids": None}
        assert text.tolist() == ids + plain(target, ids, 40 - len(ids), **options).tokens
    assert {len(text) == 40 for text in texts} == {True, False}


@pytest.mark.slow
def test_invented_prompts_fill_the_template_and_do_not_depend_on_the_slots(chatty):
    answer_settings = SETTINGS._replace(template_variables={"mood": "w9"})
    source = InventedPrompts(chatty, answer_settings, held_out=2)
    texts = written(chatty, map(source.script, range(24)), 5)
    prompts = [chatty.tokenizer.decode(c.tokens[: c.answer_start].tolist(), False) for c in texts]
    for text in prompts:
        assert re.fullmatch(r"<s> user ((?!</s>).)+ </s> assistant w9", text)
    assert len(set(prompts)) > 12
    for index in (0, 1, 2):
        tokens, start = texts[index]
        greedy = plain(chatty, tokens[:start].tolist(), 40 - start, stop_ids=None).tokens
        assert (tokens[start:].tolist() == greedy) == (index < 2)
    later = written(chatty, map(source.script, range(17, 24)), 2)
    assert [c.tokens.tolist() for c in later] == [c.tokens.tolist() for c in texts[17:]]


def test_seed_prompts_cover_chat_code_and_arithmetic():
    drawn = [draw_seed_prompt(np.random.default_rng(seed)) for seed in range(2000)]
    assert not [text for text in drawn if re.search(r"[<>|\\]|\s$|^$", text.removesuffix("\n"))]
    assert len(set(drawn)) > 700
    assert sum("```python" in text for text in drawn) > 50
    assert sum(bool(re.search(r"\d", text)) for text in drawn) > 300


def test_held_out_prompts_are_never_trained_on():
    prompts = labelled([[i % 30, 1] for i in range(90)])
    source = GivenPrompts(tiny_target(), prompts, SETTINGS, held_out=32)
    requests = [next(source.script(index)) for index in range(300)]
    held, rest = ({tuple(r.tokens) for r in part} for part in (requests[:3], requests[3:]))
    assert (source.held_out, source.natural_count, len(held), len(rest)) == (3, 81, 3, 27)
    assert not held & rest
    assert [r.temperature for r in requests[2:4]] == [0, 0.7]
    assert len({r.seed for r in requests}) == 300


def test_a_recorded_answer_is_left_out(chatty):
    chats = [[{"role": "user", "content": word}] for word in ("w7", "w8")]
    answered = [[*chat, {"role": "assistant", "content": "w20"}] for chat in chats]
    turns = [{"from": "human", "value": "w7"}, {"from": "gpt", "value": "w20"}]
    records = [{"id": 0, "conversations": turns}, {"id": 1, "conversations": answered[1]}]
    sources = (GivenPrompts(chatty, labelled(p), SETTINGS, 1) for p in (chats, answered, records))
    assert len({source.identity for source in sources}) == 1


def test_a_prompt_that_is_too_long_is_named_by_its_line(tmp_path):
    (tmp_path / "a.jsonl").write_text(f"[1]\n\n{[1] * 45}\n{[1] * 39}\n{[1] * 38}")
    with pytest.raises(PlanError, match=r"2 of the prompts .*length=40.*line 3, has 45 tokens"):
        GivenPrompts(tiny_target(), read_prompts(tmp_path / "a.jsonl"), SETTINGS, 1)


@pytest.mark.parametrize("tail", [b"\x07" * 13, b"\0" * 40, b"\xff" * 100])
def test_the_corpus_drops_a_torn_end(tmp_path, tail):
    path = tmp_path / "conversations.bin"
    Corpus(path, 8, 10).append([Conversation(np.array(t), 2) for t in ([1, 2, 3], [4, 5, 6, 6, 9])])
    path.write_bytes(path.read_bytes() + tail)
    Corpus(path, 8, 10).append([Conversation(np.arange(8), 7)])
    corpus = Corpus(path, 8, 10)
    tokens, answer = read_texts(corpus, [2, 1])
    assert corpus.count == 3
    assert tokens[answer].tolist() == [7, 6, 6, 9]
    assert corpus.answer_counts(1).tolist() == [0, 0, 0, 0, 0, 0, 2, 1, 0, 1]


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 5))
def test_each_epoch_visits_every_conversation_once(count, size, seed):
    order = [i for start in range(0, 3 * count, size) for i in shuffled(seed, count, start, size)]
    for epoch in range(3):
        assert sorted(order[epoch * count :][:count]) == list(range(count))


def test_without_a_template_no_held_out_seed_prompt_is_trained_on(chatty, monkeypatch):
    monkeypatch.setattr(
        "jaxspec.training.data.prompts.draw_seed_prompt",
        lambda random: f"w{random.integers(5, 15)}",
    )
    source = InventedPrompts(chatty, SETTINGS._replace(chat_template=False), held_out=4)
    prompts = [tuple(next(source.script(index)).tokens) for index in range(100)]
    assert len(set(prompts)) == 10
    assert not set(prompts[:4]) & set(prompts[4:])
