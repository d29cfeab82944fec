"""SmolLM2 itself. Run with `pytest -m hub`. SMOLLM2_135M may name a local copy."""

import itertools
import json
import os

import numpy as np
import pytest

import jaxspec
from jaxspec.bench.check import check
from jaxspec.cli import main
from jaxspec.engine.request import Request
from jaxspec.text.prompts import encode_prompts
from tests.kernels.conftest import ON_HOPPER
from tests.support import ScriptedDraft, bits, exhaustive, random_tree
from tests.targets.test_transformer import assert_matches_transformers

pytestmark = pytest.mark.hub

SMALL = os.environ.get("SMOLLM2_135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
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


@pytest.mark.parametrize(
    ("target", "draft", "least"),
    [exhaustive(LARGE, SMALL, 2.0), exhaustive(SMALL, "ngram", 1.2), (SMALL, "bundled", 1.8)],
)
def test_bfloat16_keeps_every_bit(target, draft, least):
    target = jaxspec.load_target(target, dtype="bfloat16")
    draft = jaxspec.load_draft(draft, target)
    request = Request(target, draft, encode_prompts(target, PROMPTS), 96, stop_ids=())
    result = check(request, jaxspec.Tree(4))
    assert result.passed
    assert result.tokens == 192
    assert result.accepted_length > least


def test_the_bundled_draft_is_the_default_for_its_own_target_only(capsys):
    for target, rows in (("HuggingFaceTB/SmolLM2-135M-Instruct", 7), (LARGE, 0)):
        assert main(["plan", "--target", target, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["sizes"]["draft_rows"]["value"] == rows
    widened = jaxspec.load_target(SMALL, dtype="float32")
    assert jaxspec.load_draft("bundled", widened).spec.block_size == 7


def differences(outputs, references):
    """For each prompt that differs: at how many positions, and the first few with both sides' bits."""
    found = {}
    for index, pair in enumerate(zip(outputs, references, strict=True)):
        steps = itertools.zip_longest(*(zip(c.tokens, c.logprobs, strict=True) for c in pair))
        if unequal := [(position, a, b) for position, (a, b) in enumerate(steps) if a != b]:
            found[index] = len(unequal), unequal[:3]
    return found


@pytest.mark.skipif(not ON_HOPPER, reason="only a GPU shows the order of its sums")
@pytest.mark.parametrize("backend", ["portable", "xla"])
def test_the_bundled_chain_keeps_every_bit_on_the_other_backends(backend):
    target = jaxspec.load_target(SMALL, dtype="bfloat16")
    prompts = [target.tokenizer.encode_chat([{"role": "user", "content": p}]) for p in PROMPTS]
    options = {"max_new_tokens": 160, "stop_ids": (), "backend": backend}
    draft = jaxspec.load_draft("bundled", target)
    drafted = jaxspec.generate(target, prompts, draft=draft, tree=jaxspec.Tree(7), **options)
    plain = [jaxspec.generate(target, [ids], **options)[0] for ids in prompts]
    assert list(map(bits, drafted)) == list(map(bits, plain)), differences(drafted, plain)
    assert sum(out.num_rounds for out in drafted) < 100 * len(prompts)


@pytest.mark.skipif(not ON_HOPPER, reason="runs through the Pallas kernels")
@pytest.mark.parametrize(
    "sampling", [None, jaxspec.Sampling(temperature=0.8, top_p=0.95, top_k=40)]
)
@pytest.mark.parametrize("nodes", [16, 32, 64])
@pytest.mark.parametrize("backend", ["pallas", "portable", "xla"])
def test_trees_keep_every_bit_on_the_gpu(backend, nodes, sampling):
    target = jaxspec.load_target(SMALL, dtype="bfloat16")
    prompts = [target.tokenizer.encode_chat([{"role": "user", "content": p}]) for p in PROMPTS]
    options = {"sampling": sampling, "max_new_tokens": 160, "stop_ids": (), "backend": backend}

    def run_plain():
        return [jaxspec.generate(target, [ids], **options)[0] for ids in prompts]

    def run_drafted():
        return jaxspec.generate(target, prompts, draft=draft, tree=tree, **options)

    def leaves_the_first_child(parents, path):
        return sum(parents.index(parents[node - 1]) != node - 1 for node in path) >= 2

    plain, rng = run_plain(), np.random.default_rng(nodes)
    trees = iter(lambda: random_tree(rng, 7, 4, nodes), None)
    parents, path = next(t for t in trees if len(t[1]) >= 4 and leaves_the_first_child(*t))
    texts = [ids + out.tokens for ids, out in zip(prompts, plain, strict=True)]
    draft, tree = ScriptedDraft(texts, parents, path), jaxspec.Tree(7, 4, nodes)
    drafted = run_drafted()
    # A side that differs from its own repeat points to a race, and not to how it was compiled.
    assert list(map(bits, drafted)) == list(map(bits, plain)), (
        f"Drafted against plain: {differences(drafted, plain)}\n"
        f"Plain against its repeat: {differences(plain, run_plain())}\n"
        f"Drafted against its repeat: {differences(drafted, run_drafted())}"
    )
    assert all(out.num_rounds == -(-159 // (len(path) + 1)) for out in drafted)
