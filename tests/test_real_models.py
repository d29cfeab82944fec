"""SmolLM2 itself. Run with `pytest -m hub`."""

import pytest

import jaxspec
from jaxspec.verification import check
from tests.targets.test_transformer import assert_matches_transformers

pytestmark = pytest.mark.hub

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PROMPTS = [
    "Write a Python function that returns the n-th Fibonacci number.",
    "Repeat this three times, word for word: the café opens at nine and closes at five. " * 3,
]


def test_float32_matches_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    target = jaxspec.load_target(SMALL, dtype="float32")
    messages = [{"role": "user", "content": PROMPTS[1]}]
    ids = target.tokenizer.encode_chat(messages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    assert_matches_transformers(reference, target, ids, 5e-4)


@pytest.mark.parametrize(("target", "draft", "least"), [(LARGE, SMALL, 2.0), (SMALL, "ngram", 1.2)])
def test_bfloat16_keeps_every_bit(target, draft, least):
    target = jaxspec.load_target(target, dtype="bfloat16")
    draft = jaxspec.load_draft(draft, target)
    result = check(
        target, PROMPTS, draft=draft, tree=jaxspec.Tree(4), max_new_tokens=96, stop_ids=()
    )
    assert result.passed
    assert result.tokens == 192
    assert result.accepted_length > least
