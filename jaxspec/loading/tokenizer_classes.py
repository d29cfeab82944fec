"""What transformers' tokenizer classes make of a `tokenizer.json`.

A class such as `Qwen2Tokenizer` keeps only the file's vocabulary, merges and post-processor. It
supplies its own normaliser, pre-tokenizer and decoder, and defaults for the special tokens. To get
the same ids, jaxspec rewrites those parts of the definition in the same way.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxspec.loading.config import Config

Parts = dict[str, Any]


class TokenizerClass(NamedTuple):
    """One of transformers' classes for byte-pair encoding."""

    pipeline: Callable[[Config], Parts]
    """Gives the definition's normaliser, pre-tokenizer and decoder, from `tokenizer_config.json`."""
    special: Mapping[str, str]
    """The special tokens that the config does not have to name."""
    byte_level: bool = True
    """Whether the tokens are made of bytes. If not, they are SentencePiece's."""
    adds_bos: bool | None = None
    """If set, the class replaces the file's post-processor: by one that adds BOS, or by none."""
    resets_special: bool = False
    """Whether special tokens lose their flags, such as `lstrip`."""


def _byte_level(config: Config, use_regex: bool = True) -> Parts:
    settings = {"add_prefix_space": config.flag("add_prefix_space"), "trim_offsets": True}
    step = {"type": "ByteLevel", **settings, "use_regex": use_regex}
    return {"normalizer": None, "pre_tokenizer": step, "decoder": step}


def _normalised(config: Config) -> Parts:
    return _byte_level(config) | {"normalizer": {"type": "NFC"}}


def _qwen(letters: str) -> Callable[[Config], Parts]:
    """Qwen's pipeline, in which the character classes `letters` make up a word."""
    alternatives = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+" if "M" in letters else r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+|\s+(?!\S)|\s+",
    )
    pattern = {"Regex": "|".join(alternatives)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}

    def pipeline(config: Config) -> Parts:
        steps = [split, _byte_level(config, use_regex=False)["pre_tokenizer"]]
        return _normalised(config) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    return pipeline


def _sentencepiece(config: Config, has_legacy: bool = True) -> Parts:
    """A legacy Llama tokenizer puts a space after every special token, and not only first."""
    prefixed, legacy = config.flag("add_prefix_space", True), has_legacy and config.flag("legacy")
    scheme = ("always" if legacy else "first") if prefixed else "never"
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme}
    decoders: list[Parts] = [
        {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefixed or not has_legacy:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": spaces | {"split": False}, "decoder": decoder}


def _gemma(config: Config) -> Parts:
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    decoder = _sentencepiece(config.with_values({"add_prefix_space": False}))["decoder"]
    return {"normalizer": spaces, "pre_tokenizer": None, "decoder": decoder}


def _end_of_text(*roles: str) -> dict[str, str]:
    return {f"{role}_token": "<|endoftext|>" for role in roles}


_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING = {"prefix": "\u2581<PRE>", "middle": "\u2581<MID>", "suffix": "\u2581<SUF>"}
_INFILLING |= {"eot": "\u2581<EOT>", "fill": "<FILL_ME>"}
_GPT2, _QWEN = _end_of_text("bos", "eos", "unk"), _end_of_text("eos", "unk", "pad")
_GEMMA = {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}

CLASSES = {
    "GemmaTokenizer": TokenizerClass(_gemma, _GEMMA, byte_level=False),
    "GPT2Tokenizer": TokenizerClass(_byte_level, _GPT2),
    "GPTNeoXTokenizer": TokenizerClass(
        _normalised, _GPT2 | {"pad_token": "<|padding|>"}, adds_bos=False
    ),
    "Qwen2Tokenizer": TokenizerClass(_qwen(r"\p{L}"), _QWEN, resets_special=True),
    "Qwen3_5Tokenizer": TokenizerClass(_qwen(r"\p{L}\p{M}"), _QWEN),
    "LlamaTokenizer": TokenizerClass(_sentencepiece, _LLAMA, byte_level=False),
    "CodeLlamaTokenizer": TokenizerClass(
        lambda config: _sentencepiece(config, has_legacy=False),
        _LLAMA | {f"{role}_token": token for role, token in _INFILLING.items()},
        byte_level=False,
        adds_bos=True,
    ),
}
GENERIC = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend", "BloomTokenizer")
"""The classes that use `tokenizer.json` as it is."""
