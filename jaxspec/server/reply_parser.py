"""Splits a chat reply into its reasoning, its content and its tool calls, in Qwen's format.

The parser reads text in pieces. What it returns, once joined, does not depend on where they were cut.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from jaxspec.text.json_text import parse_json
from jaxspec.text.reasoning import END_THINK, THINK

CALL, END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


Part = tuple[Literal["reasoning_content", "content"], str] | ToolCall


class ReplyParser:
    """Drops the whitespace around the tags. A malformed or unfinished tool call stays content.

    Args:
        tools: The tools that the model was offered. Without any, a tool call is ordinary text.
        is_thinking: Whether the prompt has already opened the reasoning.
    """

    def __init__(self, tools: list[dict[str, Any]], is_thinking: bool) -> None:
        self._functions = [tool["function"] for tool in tools]
        self._state, self._text = "reasoning" if is_thinking else "start", ""
        self._follows_tag = is_thinking

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        self._text += text
        if self._state == "start":
            begun = self._text.lstrip()
            if begun.startswith(THINK):
                self._state, self._text, self._follows_tag = "reasoning", begun[len(THINK) :], True
            elif is_last or not THINK.startswith(begun):
                self._state = "content"
        if self._state == "reasoning":
            reasoning, found = self._take_until(END_THINK, is_last)
            yield "reasoning_content", reasoning
            if found:
                self._state, self._text, self._follows_tag = (
                    "content",
                    self._text.lstrip()[len(END_THINK) :],
                    True,
                )
        if self._state == "content":
            yield from self._content(is_last)

    def _take_until(self, tag: str | None, is_last: bool) -> tuple[str, bool]:
        """Take the text that surely comes before `tag` and its whitespace. Also say if the tag is next."""
        text = self._text.lstrip() if self._follows_tag else self._text
        self._follows_tag &= not text
        end = -1 if tag is None else text.find(tag)
        if not (found := end >= 0):
            if is_last or tag is None:
                self._text = ""
                return text, False
            end = len(text) - max(n for n in range(len(tag)) if text.endswith(tag[:n]))
        taken = text[:end].rstrip()
        self._text = text[len(taken) :]
        return taken, found

    def _content(self, is_last: bool) -> Iterator[Part]:
        while True:
            content, found = self._take_until(CALL if self._functions else None, is_last)
            yield "content", content
            block, closed, rest = self._text.partition(END_CALL)
            if not found or not (closed or is_last):
                return
            call = self._call(block.lstrip()[len(CALL) :]) if closed else None
            yield call or ("content", block + closed)
            self._text, self._follows_tag = rest, call is not None

    def _call(self, text: str) -> ToolCall | None:
        """Read a call as JSON, as Qwen3 writes it, or as the tags of Qwen3.5."""
        if function := _FUNCTION.fullmatch(text):
            name, body = function.groups()
            if _PARAMETER.sub("", body).strip():
                return None
            call: Any = {"name": name}
            call["arguments"] = {k: self._typed(name, k, v) for k, v in _PARAMETER.findall(body)}
        else:
            call = _json_or_text(text)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        arguments = call.get("arguments", {})
        return (
            ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False))
            if isinstance(arguments, dict)
            else None
        )

    def _typed(self, name: str, parameter: str, text: str) -> Any:
        """Read a parameter's text as JSON, unless the tool's schema allows a string there."""
        schema: Any = next((x for x in self._functions if x.get("name") == name), None)
        for key in ("parameters", "properties", parameter):
            schema = schema.get(key) if isinstance(schema, dict) else None
        types = _types(schema)
        if text in ("null", "None") and "null" in types:
            return None
        if "string" in types or not types:
            return text
        return _json_or_text(text.lower() if text in ("True", "False") else text)


def _types(schema: Any) -> list[Any]:
    """List the types that a JSON schema allows. A reference counts as an object."""
    if not isinstance(schema, dict):
        return []
    if isinstance(options := schema.get("anyOf"), list):
        return [kind for option in options for kind in _types(option)]
    kind = schema.get("type", "object" if "$ref" in schema else [])
    return kind if isinstance(kind, list) else [kind]


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text
