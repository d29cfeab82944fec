"""Turns a tokenizer object from transformers or tokenizers into a `Tokenizer`.

The objects are recognised by their attributes, so that transformers is never imported.
"""

import copy
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from jaxspec.errors import PlanError
from jaxspec.text.tokenizer import Tokenizer


def as_tokenizer(given: Any) -> Tokenizer:
    """Copy a tokenizer with its chat templates, but without its padding and its truncation."""
    if isinstance(given, Tokenizer):
        return given
    if hasattr(given, "to_str"):
        return Tokenizer(given.to_str(), None, {})
    if not all(hasattr(given, name) for name in ("special_tokens_map", "chat_template")):
        raise PlanError(
            f"tokenizer={given!r:.60} is not a tokenizer. Pass a tokenizers.Tokenizer, or the result "
            "of transformers.AutoTokenizer.from_pretrained."
        )
    if not hasattr(given, "backend_tokenizer"):
        return _PythonTokenizer(given)
    return Tokenizer(
        given.backend_tokenizer.to_str(),
        _templates(given),
        given.special_tokens_map,
        bool(given.split_special_tokens),
        bool(given.init_kwargs.get("sanitize_control_tokens")),
    )


def _templates(given: Any) -> dict[str, str]:
    templates = given.chat_template or {}
    return {"default": templates} if isinstance(templates, str) else dict(templates)


class _PythonTokenizer(Tokenizer):
    """Wraps a tokenizer of transformers that is written in Python, and so has no `tokenizer.json`."""

    def __init__(self, given: Any) -> None:
        self._given, self._has_bytes, self._forbidden = copy.deepcopy(given), True, []
        self.templates, self.special = _templates(given), dict(given.special_tokens_map)
        identity = type(given).__qualname__, repr(given.init_kwargs), sorted(self.tokens().items())
        self._digest = hashlib.sha256(
            json.dumps([identity, self.templates, self.special]).encode()
        ).digest()

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._given.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        size = len(self._given)  # a model's vocabulary may be padded beyond the tokenizer's
        options = {
            "skip_special_tokens": skip_special_tokens,
            "clean_up_tokenization_spaces": False,
        }
        return self._given.decode([token for token in ids if token < size], **options)

    @property
    def end_id(self) -> int | None:
        return self._given.eos_token_id

    def tokens(self) -> dict[int, str]:
        return {index: token for token, index in self._given.get_vocab().items()}
