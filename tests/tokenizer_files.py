"""Small tokenizers of both kinds, written as the files that checkpoints hold."""

import itertools
import json

from tests.support import TINY

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = [" the", " tide", " comes", " in", "\n\n", "  ", "12", " 1", "हिन्दी", "'s", "?\n", "é"]
"""Each has one token, so that a text's ids show where it was split."""


def _bpe(alphabet, words):
    vocabulary, merges = list(alphabet), []
    for word in words:
        for piece, letter in zip(itertools.accumulate(word), word[1:], strict=False):
            if piece + letter not in vocabulary:
                vocabulary.append(piece + letter)
                merges.append([piece, letter])
    return {"type": "BPE", "vocab": {x: i for i, x in enumerate(vocabulary)}, "merges": merges}


def _byte_letters():
    """The letter that stands for each byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    return {b: chr(b) for b in visible} | {b: chr(256 + i) for i, b in enumerate(others)}


def added(first_id, *contents, special=True):
    numbered = enumerate(contents, first_id)
    return [{"id": i, "content": x, **FLAGS, "special": special} for i, x in numbered]


def byte_level(*first_steps):
    """A GPT-2 kind of tokenizer. `first_steps` are pre-tokenizers that run before its own."""
    letters = _byte_letters()
    model = _bpe(letters.values(), ["".join(map(letters.get, word.encode())) for word in WORDS])
    own = BYTE_LEVEL | {"use_regex": not any(step["type"] == "Split" for step in first_steps)}
    return {
        "version": "1.0",
        "added_tokens": added(len(model["vocab"]), "<|endoftext|>", "<|im_start|>", "<|im_end|>"),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*first_steps, own]},
        "decoder": own,
        "model": model,
    }


def qwen2():
    pattern = {"Regex": QWEN2_PATTERN}
    return byte_level(
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    )


def sentencepiece():
    """As Llama 2 has it: a normaliser puts a space before every stretch of text."""
    specials, letters = ["<unk>", "<s>", "</s>"], "▁abcdefghijklmnopqrstuvwxyz"
    alphabet = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    model = _bpe(alphabet, [word.replace(" ", "▁") for word in WORDS[:4]])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        *({"type": kind} for kind in ("ByteFallback", "Fuse")),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    return {
        "version": "1.0",
        "added_tokens": added(0, *specials),
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
    }


def decoder_of(tokens):
    """`added_tokens_decoder`, for a list of `added` tokens."""
    return {str(x["id"]): {key: x[key] for key in x if key != "id"} for x in tokens}


def write(folder, definition, settings, model=(), files=()):
    """Write a checkpoint without weights. `files` are further ones, as JSON values or as text."""
    config = TINY | {"model_type": "llama", "vocab_size": 384} | dict(model)
    files = {"config.json": config, "tokenizer_config.json": settings} | dict(files)
    for name, content in ({"tokenizer.json": definition} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, encoding="utf-8")
    return folder
