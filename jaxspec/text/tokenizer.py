"""A checkpoint's tokenizer and chat templates, without a dependency on transformers."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.text.chat_template import choose_template, render
from jaxspec.text.messages import plain


class Tokenizer:
    """A checkpoint's tokenizer and chat templates. Equal files make equal tokenizers.

    Args:
        definition: The text of a `tokenizer.json`.
        templates: The chat templates by name. Most checkpoints have only `"default"`.
        special: The special tokens by name, such as `"eos_token"`, which templates can read.
        split_special: Whether the text of a special token is tokenised like any other text.
        sanitises: Whether transformers would escape added tokens inside messages. jaxspec cannot,
            so it refuses such messages.
    """

    def __init__(
        self,
        definition: str,
        templates: Mapping[str, str] | None,
        special: Mapping[str, str],
        split_special: bool = False,
        sanitises: bool = False,
    ) -> None:
        import tokenizers

        self.templates, self.special = dict(templates or {}), dict(special)
        backend: Any = tokenizers.Tokenizer.from_str(definition)
        self._options = {}
        if hasattr(backend, "compile"):  # tokenizers 1.0
            backend.truncation = backend.padding = None
            backend, self._options = backend.compile(), {"encode_special_tokens": split_special}
        else:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = split_special
        self._backend, self._has_bytes = backend, '"ByteFallback"' in definition
        added = backend.get_added_tokens_decoder().values() if sanitises else ()
        self._forbidden = [token.content for token in added]
        settings = [self.templates, self.special, split_special, sanitises]
        self._digest = hashlib.sha256(json.dumps([definition, *settings]).encode()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __deepcopy__(self, memo: Any) -> "Tokenizer":
        return self

    @property
    def template(self) -> str | None:
        """The default chat template, if there is one."""
        return self.templates.get("default")

    def has_template(self, variables: Mapping[str, Any]) -> bool:
        """Whether the checkpoint or the template `variables` give a chat template."""
        return bool(self.templates) or "chat_template" in variables

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The text is not valid Unicode at character {error.start}. Pass it as UTF-8."
            ) from None
        return self._ids(text, add_special_tokens)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        options = self._options | {"add_special_tokens": add_special_tokens}
        return list(self._backend.encode(text, **options).ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    @property
    def end_id(self) -> int | None:
        """The id of `eos_token`, if there is one."""
        token = self.special.get("eos_token")
        return None if token is None else self._backend.token_to_id(token)

    @functools.cached_property
    def byte_ids(self) -> frozenset[int]:
        """The ids of the byte-fallback tokens, such as `<0x0A>`."""
        tokens = self.tokens() if self._has_bytes else {}
        return frozenset(i for i, token in tokens.items() if re.fullmatch("<0x[0-9A-F]{2}>", token))

    def tokens(self) -> dict[int, str]:
        """Return the vocabulary, as a map from id to token."""
        return {index: token for token, index in self._backend.get_vocab().items()}

    def encode_chat(self, messages: Sequence[Any], /, **variables: Any) -> list[int]:
        """Apply the chat template to a conversation, and tokenise the result."""
        return self.encode(self.render_chat(messages, **variables), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Any], /, **variables: Any) -> str:
        """Apply a chat template. By default the text ends with the generation prompt.

        The variable `chat_template` picks a template by name, or gives the text of one.
        """
        choice, has_tools = variables.pop("chat_template", None), variables.get("tools") is not None
        template = choose_template(self.templates, choice, has_tools)
        given = str(plain([messages, variables])) if self._forbidden else ""
        if found := next((token for token in self._forbidden if token in given), None):
            raise ValueError(
                f"A message holds {found}, and the tokenizer's sanitize_control_tokens is not "
                "supported. Remove that token from the message."
            )
        return render(template, messages, self.special | variables)
