"""Checks chat messages, and converts them to the plain data that chat templates expect."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from jaxspec.text.json_text import MAX_NESTING, NestingError

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
"""The names under which APIs and templates keep an assistant's reasoning."""
_TEXT = ("text", "input_text", "output_text")
_MEDIA = ("image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url", "file")


def plain(value: Any, depth: int = 0) -> Any:
    """Copy a value, with its arrays, enums, dataclasses and Pydantic models as built-in types."""
    if depth > MAX_NESTING:
        raise ValueError(f"A value {NestingError()}. Flatten it.")
    if type(value) is str or isinstance(value, type):
        return value
    if isinstance(value, enum.Enum):
        value = value.value
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def checked_messages(messages: Any) -> list[Message]:
    """Return a conversation as transformers passes it to a template, or raise `ValueError`.

    A field that is None is left out, and reasoning appears under the names that templates read.
    """
    return [_checked(message) for message in plain(list(messages))]


def is_message(value: Any) -> bool:
    has_role = isinstance(value, Mapping) and isinstance(value.get("role"), str)
    contents = ("content", "tool_calls", "function_call", *REASONING)
    return has_role and any(name in value for name in contents)


def _checked(given: Any) -> Message:
    if not is_message(given):
        raise ValueError(f"{given!r:.80} is no chat message. Give it a role and a content.")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "")
    if not isinstance(content, str) and not _is_tool_result(message):
        for part in content if isinstance(content, list | tuple) else [None]:
            if not _is_text_part(part):
                kind = part.get("type") if isinstance(part, dict) else None
                shown = f"a part of the type {kind!r:.40}" if kind else f"{content!r:.80}"
                raise ValueError(
                    f"A {message['role']} message holds {shown}, and jaxspec reads only text. Give "
                    'its content as a string, or as a list of {"type": "text", "text": ...}.'
                )
    for name in REASONING:
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type", "text") in _TEXT
    return is_text and isinstance(part.get("text"), str)


def _is_tool_result(message: Message) -> bool:
    """Whether a message holds a tool's result as data, which templates print as JSON."""
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else []
    has_media = any(isinstance(part, dict) and part.get("type") in _MEDIA for part in parts)
    return message["role"] in ("tool", "ipython", "function") and not has_media


def text_parts(message: Message) -> list[str] | None:
    """Return the texts of a message whose content is a list of text parts, and otherwise None."""
    content = message.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return [part["text"] for part in content]
    return None


def with_string_content(message: Message) -> Message:
    """Return the message with its text parts joined, or with an empty content if it has none."""
    parts = text_parts(message)
    return message | {"content": message.get("content", "") if parts is None else "".join(parts)}
