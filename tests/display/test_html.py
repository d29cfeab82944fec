import copy
import dataclasses
import json
import pickle
import xml.etree.ElementTree as xml

import pytest

from jaxspec import Tree, make_plan
from jaxspec.cli.printing import print_pieces
from jaxspec.display.html import _places
from jaxspec.engine.completion import Completion, Round, Timings
from jaxspec.engine.streaming import Piece
from jaxspec.text.detokenizer import OutputDecoder, Span
from tests.engine.test_streaming import tokenizer_of
from tests.support import ScriptedDraft, plain, prompt, tiny_target, true_texts

WORDS = ["<script>", "&amp;", '"\x07', " a very long token"]
HOSTILE = OutputDecoder(tokenizer_of(WORDS, {"type": "Fuse"}))


def parsed(picture):
    return xml.fromstring(picture._repr_html_().replace("&ensp;", " ").replace("<br>", " "))


@pytest.mark.slow
def test_a_traced_run_knows_what_was_drafted_and_each_accepted_path():
    target, ids = tiny_target(), prompt(9)
    draft = ScriptedDraft(true_texts(target, [ids], 12), [0, 0, 2, 2, 4], [2, 4])
    out = plain(target, ids, 9, draft=draft, tree=Tree(3, 2, 6), trace=True)
    assert out.drafted == [False, *[True, True, False] * 2, True, True]
    assert [round.path for round in out.rounds] == [[0, 2, 4]] * 3
    assert not any(plain(target, ids, 9).drafted)
    assert json.loads(json.dumps(dataclasses.asdict(out)))["rounds"][0]["accepted"] == 2


def test_a_completion_shows_its_escaped_text_in_two_colours():
    values = (
        [1, 2, 4],
        "<script>&amp; a very",
        [0.0] * 3,
        [False, True, False],
        "stop",
        2.0,
        1,
        [1],
    )
    completion = Completion(*values, Timings(0, 0, 0), _tokenizer=HOSTILE)
    for kept in (
        completion,
        dataclasses.replace(completion, num_rounds=2),
        copy.deepcopy(completion),
    ):
        spans = list(parsed(kept)[0])
        assert [span.text for span in spans] == ["<script>", "&amp;", " a very"]
        assert spans[0].attrib == spans[2].attrib != spans[1].attrib
    assert pickle.loads(pickle.dumps(completion)) == completion


def test_a_round_draws_every_node_apart_and_marks_the_path():
    parents = [-1, 0, 0, 1, 2, 1, 4]
    picture = parsed(Round([4, 1, 2, 3, 1, 2, 0], parents, 2, [0, 2, 4], _tokenizer=HOSTILE))
    assert [t.text for t in picture.iter("text")][:4] == [
        "\u00b7a\u00b7very\u00b7lo\u2026",
        "<script>",
        "&amp;",
        '"\ufffd',
    ]
    assert [r.get("stroke-width") for r in picture.iter("rect")] == list("2121211")
    assert _places(parents) == [(0, 0), (1, 0), (1, 2), (2, 0), (2, 2), (2, 1), (3, 2)]


def test_a_plan_lists_its_buffers_largest_first():
    draft = ScriptedDraft([[1]], [0], [1])
    draft.spec = dataclasses.replace(draft.spec, name="<mine>")
    plan = make_plan(tiny_target(), draft, batch=2, max_context=200)
    picture = parsed(plan)
    assert "<mine>" in picture.find(".//b").text
    sizes = [plan.buffers[row[0].text].bytes for row in picture.find(".//table")[1:]]
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) == plan.buffer_bytes


@pytest.mark.parametrize("terminal", [False, True])
def test_the_command_prints_prompts_in_turn_and_colours_only_a_terminal(
    terminal, monkeypatch, capsys
):
    for name in ("NO_COLOR", "FORCE_COLOR", "COLORTERM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm-256color")
    end = Completion([], "", [], [], "length", 1.0, 0, [], Timings(0, 0, 0))
    arrivals = [(1, "c\x1b[2J", False, end), (0, "a", True, None), (0, "[b]", False, end)]
    pieces = (Piece(i, [], text, [Span(text, flag)], last) for i, text, flag, last in arrivals)
    assert not print_pieces(pieces, 2, coloured=True)
    out = capsys.readouterr().out
    if terminal:
        assert "\x1b[94ma\x1b[0m\x1b[38;5;208m[b]" in out
        assert "\x1b[2J" not in out
    else:
        assert out == "--- prompt 0 ---\na[b]\n\n--- prompt 1 ---\nc\x1b[2J\n"
