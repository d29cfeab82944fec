import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxspec.server.reply_parser import ReplyParser, ToolCall

PROPERTIES = {
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "high": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [{"function": {"name": "tide", "parameters": {"properties": PROPERTIES}}}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"days": 2}}\n</tool_call>'
TIDE = ToolCall("tide", '{"days": 2}')
VALUES = {"code": "007", "days": "2", "high": "True", "note": "None", "other": "1"}
TAGGED = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in VALUES.items())
TYPED = {"code": "007", "days": 2, "high": True, "note": None, "other": "1"}


def parsed(pieces, tools=TOOLS, is_thinking=False):
    parser, texts, calls = (
        ReplyParser(tools, is_thinking),
        {"reasoning_content": "", "content": ""},
        [],
    )
    for index, piece in enumerate(pieces, 1):
        for part in parser.feed(piece, index == len(pieces)):
            if isinstance(part, ToolCall):
                calls.append(part)
            else:
                texts[part[0]] += part[1]
    return *texts.values(), calls


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (" plain <think> text <tool \n", ("", " plain <think> text <tool \n", [])),
        ("<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        (f"<think>{CALL} cut sh", (f"{CALL} cut sh", "", [])),
        (f"Wait.\n{CALL}\n{CALL}\n", ("", "Wait.", [TIDE, TIDE])),
        (f"Wait. {CALL[:-3]}", ("", f"Wait. {CALL[:-3]}", [])),
        (f"<tool_call>[1]</tool_call> {CALL}", ("", "<tool_call>[1]</tool_call>", [TIDE])),
        (
            f"<tool_call>\n<function=tide>\n{TAGGED}</function>\n</tool_call>",
            ("", "", [ToolCall("tide", json.dumps(TYPED))]),
        ),
    ],
)
def test_a_reply_is_split(text, wanted):
    assert parsed([text]) == parsed(text) == wanted


def test_the_prompt_may_open_the_reasoning_and_a_call_needs_tools():
    assert parsed([f"Hm.</think>{CALL}"], [], is_thinking=True) == ("Hm.", CALL, [])


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "<", "<t", "a", " ", "\n"]


@given(st.lists(st.sampled_from(FRAGMENTS)), st.lists(st.integers(0, 120)), st.booleans())
def test_the_parts_ignore_where_the_text_is_cut(fragments, cuts, is_thinking):
    text = "".join(fragments)
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    assert parsed(pieces, TOOLS, is_thinking) == parsed([text], TOOLS, is_thinking)
