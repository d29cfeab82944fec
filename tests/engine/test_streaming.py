import inspect
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxspec
from jaxspec import Sampling, Tree, generate, stream
from jaxspec.engine import scheduler
from jaxspec.engine.runner import Runner
from jaxspec.text.detokenizer import Detokenizer, OutputDecoder
from jaxspec.text.tokenizer import Tokenizer
from tests.support import (
    add_tokenizer,
    bits,
    golden_copy,
    plain,
    prompt,
    scripted_chain,
    tiny_target,
)
from tests.text.test_stop_strings import IDS, SPREAD


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = golden_copy(tmp_path_factory.mktemp("words"), "target", num_hidden_layers=1)
    return jaxspec.load_target(add_tokenizer(folder), weights="random")


def assert_join(pieces, completions):
    for index, completion in enumerate(completions):
        own = [piece for piece in pieces if piece.index == index]
        assert [token for piece in own for token in piece.tokens] == completion.tokens
        assert [x for piece in own for x in piece.logprobs] == completion.logprobs
        assert "".join(piece.text or "" for piece in own) == (completion.text or "")
        assert [piece.completion for piece in own[:-1]] == [None] * (len(own) - 1)
        assert own[-1].completion == completion


def test_it_takes_the_arguments_of_generate():
    ours, theirs = (dict(inspect.signature(f).parameters) for f in (stream, generate))
    del theirs["progress"]
    assert ours == theirs


def test_each_round_is_a_piece_and_no_part_of_a_stop_string_leaks(target):
    full = plain(target, IDS, 50, sampling=SPREAD)
    options = {"draft": scripted_chain([IDS + full.tokens], 4, 4), "tree": Tree(4), "trace": True}
    options |= {"sampling": SPREAD, "max_new_tokens": 50, "stop_ids": ()}
    pieces = list(stream(target, [IDS], **options))
    assert [len(piece.tokens) for piece in pieces] == [1, *[5] * 9, 4]
    assert [span.drafted for span in pieces[1].spans] == [True, False]
    assert_join(pieces, generate(target, [IDS], **options))
    assert bits(pieces[-1].completion) == bits(full)
    false_start = target.tokenizer.decode(full.tokens[:6]) + " never"
    for end in (2, 6, 7, 13, 50):
        strings = [target.tokenizer.decode(full.tokens[max(end - 3, 0) : end])[1:], false_start]
        out = generate(target, [IDS], stop_strings=strings, **options)
        assert len(out[0].tokens) == end
        assert_join(list(stream(target, [IDS], stop_strings=strings, **options)), out)


@pytest.mark.slow
def test_many_prompts_stream_through_few_slots(target):
    prompts = ["w7 w8", "w9", "w10 w11 w12", "w13", "w14"]
    options = {
        "draft": jaxspec.load_draft("ngram", target),
        "sampling": Sampling(),
        "seed": range(5),
    }
    options |= {"max_new_tokens": 30, "stop_ids": range(20, 26), "stop_strings": "w3"}
    assert_join(
        list(stream(target, prompts, batch=2, **options)), generate(target, prompts, **options)
    )


def test_a_stream_can_be_dropped_or_interleaved():
    target, ids = tiny_target(), prompt(9)
    reference, options = plain(target, ids, 12), {"max_new_tokens": 12}
    dropped, paused = (stream(target, [ids], **options) for _ in range(2))
    first = [next(paused), next(paused), next(dropped)][:2]
    with pytest.raises(KeyboardInterrupt):
        dropped.throw(KeyboardInterrupt)
    assert plain(target, ids, 12) == reference
    assert_join([*first, *paused], [reference])
    assert first[0].text is None
    assert not list(stream(target, []))
    assert [piece.tokens for piece in stream(target, [ids], max_new_tokens=0)] == [[]]


def test_the_next_stretch_is_sent_before_a_piece_is_given(monkeypatch):
    sent, real = [], Runner.stretch
    monkeypatch.setattr(scheduler, "_steps", lambda *_: 1)
    monkeypatch.setattr(Runner, "stretch", lambda *call: sent.append(1) or real(*call))
    calls = [len(sent) for _ in stream(tiny_target(), [prompt(9)], max_new_tokens=12)]
    assert calls == [2, *range(2, 12), 11]  # no round is sent beyond the budget


def test_a_round_stays_one_piece_while_slots_are_refilled():
    target, prompts = tiny_target(), [prompt(length) for length in (9, 2, 30, 5, 12, 3)]
    options = {"max_new_tokens": 12, "stop_ids": range(0, 64, 4)}
    solo = [generate(target, [ids], **options)[0] for ids in prompts]
    assert len({len(c.tokens) for c in solo}) > 2
    pieces = list(stream(target, prompts, batch=2, **options))
    assert_join(pieces, solo)
    assert {len(piece.tokens) for piece in pieces} == {1}


def tokenizer_of(tokens, *decoders):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True} | flags],
        "model": {
            "type": "BPE",
            "vocab": {t: i for i, t in enumerate(["<s>", *tokens])},
            "merges": [],
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    return Tokenizer(json.dumps(definition), None, {})


# Each has a space, a letter, and the bytes of two wide characters, whole or in part.
BYTE_LEVEL = tokenizer_of(
    ["\u0120", "a", "\u0120a", "\u00c3", "\u00a9", "\u00e2\u0124", "\u00ac", "\u00aca\u00c3"],
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
)
BYTE_FALLBACK = tokenizer_of(
    ["\u2581", "a", "\u2581a", "<0xC3>", "<0xA9>", "<0xE2>", "<0x82>", "<0xAC>"],
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
)


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, BYTE_FALLBACK], ids=["byte-level", "fallback"])
@given(st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=3), max_size=12))
def test_settled_text_never_changes_and_never_lags_without_cause(tokenizer, rounds):
    assert tokenizer.decode([2, 4, 5]) == "a\u00e9"
    text, tokens = (
        Detokenizer(OutputDecoder(tokenizer)),
        [token for round in rounds for token in round],
    )
    for round in rounds:
        text.add(round, [False] * len(round))
        assert tokenizer.decode(tokens).startswith(text.text)
    text.add([2], [True])
    assert text.text == tokenizer.decode([*tokens, 2])
    assert "".join(span.text for span in text.spans()) == text.text
