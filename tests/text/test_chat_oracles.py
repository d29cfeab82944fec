"""Every template, on every conversation, gives transformers' ids."""

import pytest

import jaxspec
from jaxspec import PlanError
from jaxspec.text.prompts import encode_prompts
from tests import tokenizer_files as files
from tests.text.chats import ASKED, CHATS, SCHEMA, TEMPLATES

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:This chat template does not show tools")

SETTINGS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "image_token": "<image>"}
KNOW_PARTS = ("content parts", "whole messages")


def load(folder, template, more_files=()):
    files.write(folder, files.qwen2(), SETTINGS | {"chat_template": template}, files=more_files)
    target = jaxspec.load_target(folder, weights="abstract")
    return target, transformers.AutoTokenizer.from_pretrained(folder)


def their_ids(tokenizer, messages, variables):
    """None if transformers refuses."""
    options = {"add_generation_prompt": "continue_final_message" not in variables} | variables
    try:
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)
    except Exception:
        return None


def our_ids(target, messages, variables, chat_template=True):
    try:
        return encode_prompts(target, [messages], chat_template, variables)[0]
    except PlanError:
        return None


def as_strings(messages):
    return [
        m | {"content": "".join(x["text"] for x in m["content"] or ())}
        if not isinstance(m["content"], str)
        else m
        for m in messages
    ]


@pytest.mark.parametrize("template", TEMPLATES)
def test_chats_render_as_in_transformers(tmp_path, template):
    """Where transformers prints a list of parts or fails on a null, the oracle gets their text."""
    target, theirs = load(tmp_path, TEMPLATES[template])
    rendered = 0
    for chat, (messages, variables) in CHATS.items():
        expected = their_ids(theirs, messages, variables)
        if (template, chat) == ("whole messages", "begun reasoning"):
            continue  # transformers refuses, because the template's text lacks the field's name
        needs_text = "parts" in chat and template not in KNOW_PARTS
        if needs_text or (chat == "no content" and expected is None):
            expected = their_ids(theirs, as_strings(messages), variables)
        assert our_ids(target, messages, variables) == expected, chat
        rendered += expected is not None
    assert rendered >= len(CHATS) - 6


NAMED = {"default": "A {{ messages[0].content }}", "tool_use": "B {{ tools }}", "rag": "C"}
IN_FILES = {f"additional_chat_templates/{name}.jinja": NAMED[name] for name in ("tool_use", "rag")}


@pytest.mark.parametrize(
    ("stored", "more_files"),
    [
        ([{"name": name, "template": text} for name, text in NAMED.items()], {}),
        (NAMED, {}),
        ("stale", IN_FILES | {"chat_template.jinja": NAMED["default"]}),
        ("stale", IN_FILES),
    ],
)
def test_named_templates_are_chosen_as_in_transformers(tmp_path, stored, more_files):
    target, theirs = load(tmp_path, stored, more_files)
    seen = []
    for variables in ({}, {"tools": [SCHEMA]}, {"tools": []}):
        for choice in (None, "rag", "D {{ messages | length }}"):
            seen.append(their_ids(theirs, ASKED, variables | {"chat_template": choice}))
            assert our_ids(target, ASKED, variables, choice or True) == seen[-1]
    assert len(set(map(str, seen))) == 5
