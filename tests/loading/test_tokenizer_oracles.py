"""Tokenizer files, as they are found, give transformers' ids."""

import pytest

import jaxspec
from tests import tokenizer_files as files
from tests.support import HYBRID
from tests.targets.families import FAMILIES
from tests.targets.test_transformer import NO_IDS
from tests.tokenizer_files import added, byte_level, decoder_of, qwen2, sentencepiece

transformers = pytest.importorskip("transformers")

TEXTS = [
    "the tide comes in",
    " the tide's  in?\n\n12 1",
    "हिन्दी and e\u0301 日本",
    "a\n\n1. x  12",
    "in</s>the tide<s> comes </s> in<unk>",
    "<|im_start|>user <|im_end|> the <|endoftext|><tool> <pad> in <image>x<extra>",
    "",
]
SIZE, PIECES = len(byte_level()["model"]["vocab"]), len(sentencepiece()["model"]["vocab"])
SPECIALS = byte_level()["added_tokens"]
LISTED = {"added_tokens_decoder": decoder_of(SPECIALS + added(SIZE + 3, "<tool>", special=False))}
STRIPPING = {"added_tokens_decoder": decoder_of([x | {"lstrip": True} for x in SPECIALS])}
DIGITS = byte_level({"type": "Digits", "individual_digits": True})
QWEN = {"model_type": "qwen2"}
MISTRAL, PHI = {"model_type": "mistral"}, {"model_type": "phi3", **NO_IDS}
QWEN3_5 = {"model_type": "qwen3_5", "text_config": {"vocab_size": 384}}
MERGES = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in qwen2()["model"]["merges"])
SLOW_FILES = {"vocab.json": qwen2()["model"]["vocab"], "merges.txt": MERGES}
LLAMA_2 = {"added_tokens_decoder": decoder_of(sentencepiece()["added_tokens"])}


def named(name, **settings):
    return {"tokenizer_class": name, **settings}


CASES = {
    "no class": (DIGITS, {}),
    "the generic class": (DIGITS, named("PreTrainedTokenizerFast", eos_token="<|im_end|>")),
    "a token that only the config lists": (byte_level(), named("TokenizersBackend", **LISTED)),
    "flags that only the config has": (byte_level(), named("TokenizersBackend", **STRIPPING)),
    "new special tokens": (
        byte_level(),
        named("TokenizersBackend", pad_token="<pad>", additional_special_tokens=["<extra>"]),
    ),
    "named extra tokens": (
        byte_level(),
        named("TokenizersBackend", extra_special_tokens={"image_token": "<image>"}),
    ),
    "the older files": (
        byte_level(),
        named("TokenizersBackend", eos_token="<|endoftext|>"),
        {},
        {
            "special_tokens_map.json": {
                "eos_token": {"content": "<|im_end|>"},
                "pad_token": "<pad>",
            },
            "added_tokens.json": {"<tool>": SIZE + 3},
        },
    ),
    "a stale map of special tokens": (
        byte_level(),
        named("TokenizersBackend", eos_token="<|im_end|>", **LISTED),
        {},
        {"special_tokens_map.json": {"eos_token": "<|endoftext|>", "pad_token": "<pad>"}},
    ),
    "older files without a config": (
        qwen2(),
        None,
        QWEN,
        {"added_tokens.json": {"<tool>": SIZE + 3}},
    ),
    "slow files without a config": (None, None, QWEN, SLOW_FILES),
    "a map with other extra tokens": (
        qwen2(),
        named("Qwen2Tokenizer", additional_special_tokens=["<extra>"]),
        QWEN,
        {"special_tokens_map.json": {"additional_special_tokens": ["<tool>"]}},
    ),
    "tokens of the model's own": (
        qwen2(),
        named("TokenizersBackend", model_specific_special_tokens={"image_token": "<image>"}),
    ),
    "an end token that the file calls ordinary": (
        byte_level() | {"added_tokens": SPECIALS + added(SIZE + 3, "<tool>", special=False)},
        named("TokenizersBackend", eos_token="<tool>"),
    ),
    "split special tokens": (byte_level(), named("TokenizersBackend", split_special_tokens=True)),
    "GPT-2's class": (DIGITS, named("GPT2Tokenizer", **LISTED)),
    "GPT-2's class with a space": (DIGITS, named("GPT2TokenizerFast", add_prefix_space=True)),
    "GPT-NeoX's class": (DIGITS, named("GPTNeoXTokenizerFast")),
    "a class in config.json": (DIGITS, {}, {"tokenizer_class": "GPT2Tokenizer"}),
    "Qwen2": (qwen2(), named("Qwen2Tokenizer", **STRIPPING), QWEN),
    "Qwen2 under Llama's class": (DIGITS, named("LlamaTokenizerFast"), QWEN),
    "Qwen2's slow files": (None, named("Qwen2Tokenizer", **LISTED), QWEN, SLOW_FILES),
    "slow files that add BOS": (None, named("GPT2Tokenizer", add_bos_token=True), {}, SLOW_FILES),
    "Qwen3 with no class": (DIGITS, {}, {"model_type": "qwen3"}),
    "Qwen3 under the generic class": (DIGITS, named("TokenizersBackend"), {"model_type": "qwen3"}),
    "Qwen3.5 saved through Qwen2's class": (qwen2(), named("Qwen2Tokenizer", **LISTED), QWEN3_5),
    "Qwen3.5's text model": (qwen2(), named("Qwen2Tokenizer"), HYBRID),
    "Llama's class on bytes": (DIGITS, named("LlamaTokenizerFast")),
    "Llama 2": (sentencepiece(), named("LlamaTokenizer", legacy=False, **LLAMA_2)),
    "Llama 2, legacy": (sentencepiece(), named("LlamaTokenizer", legacy=True, **LLAMA_2)),
    "Llama 2, unstated": (sentencepiece(), named("LlamaTokenizerFast", add_bos_token=False)),
    "Llama 2, no space": (sentencepiece(), named("LlamaTokenizer", add_prefix_space=False)),
    "Llama 2, with a pad token": (sentencepiece(), named("LlamaTokenizer", pad_token="<pad>")),
    "Llama 2 under the generic class": (sentencepiece(), named("PreTrainedTokenizerFast")),
    "Mistral": (sentencepiece(), named("LlamaTokenizer", legacy=False, **LLAMA_2), MISTRAL),
    "Mistral on bytes": (DIGITS, named("LlamaTokenizerFast"), MISTRAL),
    "Phi-3": (sentencepiece(), named("LlamaTokenizer", legacy=False, **LLAMA_2), PHI),
    "Phi-4": (DIGITS, named("GPT2Tokenizer", **LISTED), PHI),
    "SmolLM3": (DIGITS, named("PreTrainedTokenizerFast"), {"model_type": "smollm3", **NO_IDS}),
    "Gemma 3": (sentencepiece(), named("GemmaTokenizer", **LLAMA_2), {"model_type": "gemma3_text"}),
    "Gemma 3 with no class": (sentencepiece(), {}, {"model_type": "gemma3_text"}),
    "Gemma 4": (sentencepiece(), named("GemmaTokenizer", **LLAMA_2), FAMILIES["gemma4"]),
    "gpt-oss": (DIGITS, named("PreTrainedTokenizerFast"), FAMILIES["gpt_oss"]),
    "Qwen3.5 with experts": (qwen2(), named("Qwen2Tokenizer"), FAMILIES["qwen3_5_moe"]),
    "Code Llama": (sentencepiece(), named("CodeLlamaTokenizer", legacy=True, **LLAMA_2)),
}


@pytest.mark.filterwarnings("error:.*may differ from transformers")
@pytest.mark.parametrize("case", CASES)
def test_ids_and_text_equal_transformers(tmp_path, case):
    files.write(tmp_path, *CASES[case])
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(files.write(tmp_path / "again", None, None, *CASES[case][2:3]))
    for folder in (tmp_path, tmp_path / "again"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ours = jaxspec.load_target(folder, weights="abstract").tokenizer
        assert (ours.end_id, ours.special) == (theirs.eos_token_id, theirs.special_tokens_map)
        for text in TEXTS:
            assert ours.encode(text) == (ids := theirs.encode(text)), text
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text


@pytest.mark.hub
def test_smollm2_has_transformers_ids():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = jaxspec.load_target(name, weights="abstract").tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert list(map(ours.encode, TEXTS)) == list(map(theirs.encode, TEXTS))
