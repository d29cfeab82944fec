"""Reads a record, one row of a data set: its prompt, what else the model sees, and the rest."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.text.json_text import parse_json
from jaxspec.text.messages import Message, plain

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_PREFERRED = ("prompt", "turns", *_CHATS)
_OTHERS = ("instruction", "question", "problem", "query", "text", "input")
_IDS = ("input_ids", "prompt_token_ids")
PROMPT_FIELDS = (*_PREFERRED, *_OTHERS, *_IDS)
"""The fields that may hold a record's prompt. Any of `_PREFERRED` wins over all the others."""
_JSON_FIELDS = (*_CHATS, *_IDS, "turns", "history", "tools", "documents", "chat_template_kwargs")
"""The fields whose lists and objects may be stored as JSON text, as in a cell of a table."""
_BACKGROUND = ("input", "context", "passage", "choices", "options")
"""The fields without which a question may make no sense."""
_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model"), "assistant"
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


def field_name(key: Any) -> str:
    """Spell a key or a column's header as `PROMPT_FIELDS` does."""
    return str(key).strip().lower()


def read_record(place: str, record: Mapping[Any, Any], field: str | None = None) -> LabelledPrompt:
    """Read a record's prompt from `field`, by default the one that is usual for its kind.

    Raises:
        ValueError: The record has no prompt, or is ambiguous. The message begins with `place`.
    """
    try:
        return _Record(record).read(place, field)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


class _Record:
    """A record from which fields are taken as they are used. An empty field counts as absent."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self._left, self._all = dict(record), list(record)
        # The exact spelling comes last, so that it wins over one in other capitals.
        keys = sorted(record, key=lambda key: key == field_name(key))
        self._keys = {field_name(key): key for key in keys if not _is_empty(record[key])}

    def _get(self, name: str) -> Any:
        value = plain(self._left[self._keys[name]])
        if name in _JSON_FIELDS and isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
            try:
                return parse_json(value)
            except ValueError:
                raise ValueError(f"its {name} is not valid JSON. Write it as JSON.") from None
        return value

    def _take(self, name: str) -> Any:
        if name not in self._keys:
            return None
        value = self._get(name)
        del self._left[self._keys.pop(name)]
        return value

    def read(self, place: str, field: str | None) -> LabelledPrompt:
        name = self._usual_field() if field is None else field_name(field)
        if name not in self._keys:
            raise ValueError(
                f"the record's {field or name!r} is missing or empty. It has {self._all!r:.200}."
            )
        prompt, needs_template = self._prompt(name), None
        earlier = {"history": self._history(), "system": self._system(prompt)}
        for source, messages in earlier.items():
            if messages and isinstance(prompt, str):
                prompt, needs_template = [{"role": "user", "content": prompt}], source
            if messages and not _is_chat(prompt):
                raise ValueError(f"its {source} cannot be added to token ids. Remove one of them.")
            prompt = messages + prompt if messages else prompt
        return LabelledPrompt(place, prompt, self._variables(), self._left, needs_template)

    def _usual_field(self) -> str:
        found = [name for name in _PREFERRED if name in self._keys]
        if len(found) == 2 and found[0] == "prompt" and self._repeats_a_turn(found[1]):
            return found[1]
        found = found or [name for name in _OTHERS if name in self._keys]
        found = found or [name for name in _IDS if name in self._keys]
        if found and found[0] == "instruction":
            found = [name for name in found if name not in ("input", "text")]  # as in Alpaca
        elif found and found[0] in _OTHERS:
            found += [name for name in _BACKGROUND if name in self._keys and name not in found]
        if len(found) > 1:
            raise ValueError(f"the record has both {found[0]!r} and {found[1]!r}. {_CHOOSE}")
        empty = [name for name in map(field_name, self._all) if name in PROMPT_FIELDS]
        if not found and not empty:
            raise ValueError(
                f"the record has the keys {self._all!r:.200}, and none is a usual one for a prompt, "
                f"such as 'prompt' or 'messages'. {_CHOOSE}"
            )
        return (found or empty)[0]

    def _repeats_a_turn(self, name: str) -> bool:
        """Whether `prompt` only repeats a turn of the conversation in `name`, as in UltraChat."""
        prompt, chat = self._get("prompt"), self._get(name)
        if not isinstance(prompt, str) or not _is_chat(chat):
            return False
        texts = (str(_message(turn).get("content")) for turn in chat)
        return any(text.strip().casefold() == prompt.strip().casefold() for text in texts)

    def _prompt(self, name: str) -> Any:
        value = self._take(name)
        if name == "turns" and isinstance(value, list) and not _is_chat(value):
            return value[0]
        if name == "instruction" and isinstance(value, str):
            background = (self._take("input"), self._take("context"))
            return "\n\n".join([value, *(str(x) for x in background if x is not None)])
        if not _is_chat(value):
            return value
        messages = list(map(_message, value))
        is_example = name in ("conversations", "conversation") or "prompt" in self._keys
        return without_answer(messages) if is_example else messages

    def _system(self, prompt: Any) -> list[Message]:
        text = self._take("system") or self._take("system_prompt")
        if text is None:
            return []
        if _is_chat(prompt) and prompt[0].get("role") == "system":
            if prompt[0].get("content") == text:
                return []
            raise ValueError("its system differs from its first message. Remove one of them.")
        return [{"role": "system", "content": text}]

    def _history(self) -> list[Message]:
        """Read earlier turns, which some instruction sets list as pairs of question and answer."""
        turns = self._take("history") or []
        if _is_chat(turns):
            return list(map(_message, turns))
        if not isinstance(turns, list) or any(type(x) is not list or len(x) != 2 for x in turns):
            raise ValueError("its history is not a list of [question, answer] pairs. Make it one.")
        roles = ("user", "assistant")
        return [{"role": roles[i], "content": pair[i]} for pair in turns for i in (0, 1)]

    def _variables(self) -> dict[str, Any]:
        variables = self._take("chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise ValueError("its chat_template_kwargs is not an object. Make it one.")
        names = ["tools", "continue_final_message", "add_generation_prompt"]
        if "documents" in self._keys and _is_chat(self._get("documents")):
            names.append("documents")  # anything else under that name is the user's own data
        return variables | {name: self._take(name) for name in names if name in self._keys}


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _message(turn: dict[str, Any]) -> Message:
    """Convert a turn in ShareGPT's spelling, `from` and `value`. Any other stays as it is."""
    if "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    role = _SPEAKERS.get(speaker := field_name(turn["from"]), speaker)
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError(
            f"a turn is from {reprlib.repr(turn['from'])}, which is no known speaker. Use human, "
            "gpt, system or tool."
        )
    return {"role": role, "content": turn["value"]}


def without_answer(messages: Sequence[Any]) -> list[Any]:
    """Drop the assistant's messages from the end of a conversation, so that it is a prompt."""
    kept = list(messages)
    while len(kept) > 1 and isinstance(kept[-1], Mapping) and kept[-1].get("role") == "assistant":
        kept.pop()
    return kept
