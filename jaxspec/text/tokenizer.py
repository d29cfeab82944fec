"""A checkpoint's tokenizer and chat template, without a dependency on transformers."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.text.chat_template import compile_template


class Tokenizer:
    """A checkpoint's `tokenizer.json` and chat template. Equal files make equal tokenizers."""

    def __init__(self, definition: str, template: str | None, special: Mapping[str, str]) -> None:
        import tokenizers

        self.template, self._special = template, dict(special)
        backend: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(backend, "compile"):  # tokenizers 1.0
            backend.truncation = backend.padding = None
            backend = backend.compile()
        else:
            backend.no_truncation()
            backend.no_padding()
        self._backend, self._has_bytes = backend, '"ByteFallback"' in definition
        identity = json.dumps([definition, template, self._special])
        self._digest = hashlib.sha256(identity.encode()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __deepcopy__(self, memo: Any) -> "Tokenizer":
        return self

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The text is not valid Unicode at character {error.start}. Pass it as UTF-8."
            ) from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    @property
    def end_ids(self) -> list[int]:
        """A list that holds the id of `eos_token`, or is empty if that is not exactly one token."""
        ids = self.encode(self._special.get("eos_token", ""), add_special_tokens=False)
        return ids if len(ids) == 1 else []

    def ends_in_bytes(self, ids: Sequence[int]) -> bool:
        """Return whether the text of `ids` ends in byte-fallback tokens.

        Such text is not final, because one more byte can make the whole run of bytes invalid UTF-8.
        """
        if not self._has_bytes:
            return False
        byte_ids = self._byte_ids
        visible = (token for token in reversed(ids) if token in byte_ids or self.decode([token]))
        return next(visible, None) in byte_ids

    @functools.cached_property
    def _byte_ids(self) -> set[int]:
        return {i for i, token in self.tokens().items() if re.fullmatch("<0x[0-9A-F]{2}>", token)}

    def tokens(self) -> dict[int, str]:
        """Return the vocabulary, as a map from id to token."""
        return {index: token for token, index in self._backend.get_vocab().items()}

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Apply the chat template to a conversation, and tokenise the result."""
        return self.encode(self.render_chat(messages, **variables), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """Apply the chat template. By default the text ends with the generation prompt."""
        if self.template is None:
            raise ValueError("This model has no chat template. Pass text or token ids.")
        context = {"add_generation_prompt": True, "tools": None, **self._special} | variables
        try:
            return compile_template(self.template).render(context, messages=list(messages))
        except Exception as error:  # a template can fail in any way that Python can
            raise ValueError(
                f"The chat template failed on these messages: {error}. Change the messages, or "
                "pass text with chat_template=False."
            ) from None
