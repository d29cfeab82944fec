"""Reads a record, one row of a data set: its prompt, what else the model sees, and the rest."""

import dataclasses
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxspec.text import turns
from jaxspec.text.json_text import parse_json
from jaxspec.text.messages import Message, is_message, plain

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_PREFERRED = ("prompt", "turns", *_CHATS)
_OTHERS = ("instruction", "question", "problem", "query", "text", "input")
_IDS = ("input_ids", "prompt_token_ids")
PROMPT_FIELDS = (*_PREFERRED, *_OTHERS, *_IDS)
"""The fields that may hold a record's prompt. Any of `_PREFERRED` wins over all the others."""
_BACKGROUND = ("input", "context", "passage", "article", "choices", "options", "b")
"""The fields without which a question may make no sense. Choices may be columns A, B and so on."""
_SYSTEM = ("system", "system_prompt", "system_message")
_FLAGS = ("continue_final_message", "add_generation_prompt")
_FOR_TEMPLATE = ("history", "tools", "functions", "documents", "chat_template_kwargs")
_JSON_FIELDS = (*_CHATS, *_IDS, *_FOR_TEMPLATE, "turns", "attention_mask")
"""The fields whose lists and objects may be stored as JSON text, as in a cell of a table."""
_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:.*\}\s*\]\s*""", re.S
)
_CHOOSE = "Name the field that holds the prompt with --prompt-field (prompt_field)."


@dataclasses.dataclass(frozen=True)
class LabelledPrompt:
    """A prompt, with the label by which error messages refer to it, such as its file and line."""

    place: str
    prompt: Any
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The prompt's own variables for the chat template, such as `tools`."""
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of its record that the model does not see, such as `id`."""
    needs_template: str | None = None
    """The field, such as `system`, that turned the record's text into a conversation."""
    answer: Sequence[Message] = ()
    """A recorded answer that was dropped from the end. `continue_final_message` needs it."""

    def __iter__(self) -> Iterator[Any]:
        """Unpack as `place, prompt`, as the results of `read_prompts` always have."""
        return iter((self.place, self.prompt))


def field_name(key: Any) -> str:
    """Spell a key or a column's header as `PROMPT_FIELDS` does."""
    return str(key).strip().lower().replace(" ", "_")


def read_item(place: str, item: Any, field: str | None = None) -> LabelledPrompt:
    """Label one item of a list of prompts. A record's prompt is in `field`, or else in a usual one.

    Raises:
        ValueError: A record has no prompt, or is ambiguous. The message begins with `place`.
    """
    if hasattr(item, "notna") and any(name in item for name in PROMPT_FIELDS):  # a row in pandas
        item = dict(item)
    is_list = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
    if is_list and len(item) and turns.is_sharegpt(item[0]):
        item, field = {"conversations": item}, None
    if not isinstance(item, Mapping) or (is_message(item) and not _names_a_prompt(item, field)):
        return LabelledPrompt(place, item)
    try:
        return _Record(item).read(place, field)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _names_a_prompt(record: Mapping[Any, Any], field: str | None) -> bool:
    return field is not None or not set(map(field_name, record)).isdisjoint(PROMPT_FIELDS)


def _is_missing(value: Any) -> bool:
    """Whether a value is one of the ways in which JSON and pandas mark a missing one."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _is_empty(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip() or (name in _JSON_FIELDS and value.strip() == "[]")
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return _is_missing(value) or (is_list and not len(value))


class _Record:
    """A record from which fields are taken as they are used. An empty field counts as absent."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self._left = {key: None if _is_missing(x) else x for key, x in record.items()}
        self._all = list(record)
        # The exact spelling comes last, so that it wins over one in other capitals.
        keys = sorted(record, key=lambda key: key == field_name(key))
        named = ((field_name(key), key) for key in keys)
        self._keys = {name: key for name, key in named if not _is_empty(name, record[key])}

    def _get(self, name: str) -> Any:
        value = plain(self._left[self._keys[name]])
        if not isinstance(value, str):
            return list(value) if isinstance(value, tuple) else value
        if (name in _JSON_FIELDS and value.lstrip()[0] in "[{") or _CHAT_AS_TEXT.fullmatch(value):
            try:
                return parse_json(value)
            except ValueError:
                raise ValueError(f"its {name} is not valid JSON. Write it as JSON.") from None
        return value

    def _take(self, *names: str) -> Any:
        """Use up the first of these fields that the record has."""
        if (name := next((name for name in names if name in self._keys), None)) is None:
            return None
        value = self._get(name)
        del self._left[self._keys.pop(name)]
        return value

    def _present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._keys]

    def read(self, place: str, field: str | None) -> LabelledPrompt:
        name = self._usual_field() if field is None else field_name(field)
        if name not in self._keys:
            raise ValueError(
                f"the record's {field or name!r} is missing or empty. It has {self._all!r:.200}."
            )
        prompt, answer, needs_template = self._prompt(name), [], None
        if field is None and name == "prompt" and isinstance(prompt, str):
            self._warn_of_unseen(prompt)
        if turns.is_chat(prompt) and (name in _CHATS[1:] or "prompt" in self._keys):
            asked = turns.without_answer(prompt)
            prompt, answer = asked, prompt[len(asked) :]
        system, history = self._take(*_SYSTEM), turns.history_messages(self._take("history") or [])
        if source := "system" if system is not None else "history" if history else None:
            if isinstance(prompt, str):
                prompt, needs_template = [{"role": "user", "content": prompt}], source
            if not turns.is_chat(prompt):
                raise ValueError(f"its {source} cannot be added to token ids. Remove one of them.")
            prompt = turns.joined(system, history, prompt)
        return LabelledPrompt(place, prompt, self._variables(), self._left, needs_template, answer)

    def _usual_field(self) -> str:
        found = self._present(_PREFERRED)
        if len(found) == 2 and found[0] == "prompt" and self._repeats_a_turn(found[1]):
            return found[1]
        found = found or self._present(_OTHERS) or self._present(_IDS)
        if found and found[0] in _OTHERS:
            used = ("input", "context", "text") * (found[0] == "instruction")  # as in Alpaca
            found = [x for x in dict.fromkeys(found + self._present(_BACKGROUND)) if x not in used]
        if len(found) > 1:
            raise ValueError(f"the record has both {found[0]!r} and {found[1]!r}. {_CHOOSE}")
        empty = [name for name in map(field_name, self._all) if name in PROMPT_FIELDS]
        if not found and not empty:
            raise ValueError(
                f"the record has the keys {self._all!r:.200}, and none is a usual one for a prompt, "
                f"such as 'prompt' or 'messages'. {_CHOOSE}"
            )
        return (found or empty)[0]

    def _warn_of_unseen(self, prompt: str) -> None:
        for name in self._present((*_BACKGROUND, "question")):
            value = plain(self._left[self._keys[name]])
            if not all(str(x) in prompt for x in (value if isinstance(value, list) else [value])):
                warnings.warn(
                    f"The model sees a record's 'prompt', but not its {name!r}. If it needs that, "
                    "put it in the prompt. If not, pass the column alone or --prompt-field prompt.",
                    stacklevel=2,
                )

    def _repeats_a_turn(self, name: str) -> bool:
        """Whether `prompt` only repeats a turn of the conversation in `name`, as in UltraChat."""
        prompt, chat = self._get("prompt"), self._get(name)
        if not isinstance(prompt, str) or not turns.is_chat(chat):
            return False
        texts = (str(turns.as_message(turn).get("content")) for turn in chat)
        return any(text.strip().casefold() == prompt.strip().casefold() for text in texts)

    def _prompt(self, name: str) -> Any:
        value = self._get(name)
        if name == "turns" and isinstance(value, list) and value and not _has_speaker(value[0]):
            # The later questions stay among the record's other fields.
            return value[0].get("content") if isinstance(value[0], dict) else value[0]
        self._take(name)
        if name == "instruction" and isinstance(value, str):
            background = (self._take("input"), self._take("context"))
            return "\n\n".join([value, *(str(x) for x in background if x is not None)])
        if name in _IDS and (mask := self._take("attention_mask")) is not None:
            if not (isinstance(mask, list) and isinstance(value, list)) or len(mask) != len(value):
                raise ValueError(f"its attention_mask does not match its {name}. Remove it.")
            return [token for token, is_real in zip(value, mask, strict=True) if is_real]
        return list(map(turns.as_message, value)) if turns.is_chat(value) else value

    def _flag(self, name: str) -> Any:
        """Read a flag, which a table stores as text. Other text names a field to continue."""
        value = self._take(name)
        return {"true": True, "1": True, "false": False, "0": False}.get(field_name(value), value)

    def _variables(self) -> dict[str, Any]:
        given = self._take("chat_template_kwargs") or {}
        if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
            raise ValueError("its chat_template_kwargs is not an object. Make it one.")
        variables = {name: self._flag(name) for name in _FLAGS} | {"tools": self._take("tools")}
        if "functions" in self._keys and turns.is_chat(self._get("functions")):
            older = [{"type": "function", "function": x} for x in self._take("functions")]
            variables["tools"] = variables["tools"] or older
        # Anything but a list of objects under this name is the user's own data.
        if "documents" in self._keys and turns.is_chat(self._get("documents")):
            variables["documents"] = self._take("documents")
        # A data set fills in None for the variables that only other rows have.
        return {k: x for part in (given, variables) for k, x in part.items() if x is not None}


def _has_speaker(turn: Any) -> bool:
    return isinstance(turn, dict) and not turn.keys().isdisjoint(("role", "from"))
