"""Describes a Python function as a tool, in the JSON schema that transformers gives to templates.

The schema comes from the function's type hints and its Google-style docstring. Its keys are in
transformers' order, because templates print them.
"""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

Schema = dict[str, Any]

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_CONTAINERS = {list: "array", tuple: "array", dict: "object"}
_ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\s*\(choices:\s*(.*)\)$", re.IGNORECASE)


def tool_schema(function: Callable[..., Any]) -> Schema:
    """Return the tool's schema, or raise a `ValueError` that says what the function lacks."""
    try:
        return {"type": "function", "function": _describe(function)}
    except (ValueError, NameError) as error:  # a hint in quotes may name nothing
        raise ValueError(
            f"The tool {function.__name__} cannot be described: {error}. Fix that, or pass its JSON "
            "schema in place of the function."
        ) from None


def _describe(function: Callable[..., Any]) -> Schema:
    if not (docstring := inspect.getdoc(function)):
        raise ValueError("it has no docstring")
    summary, *rest = re.split(r"(Args|Returns|Raises):", docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    meanings = _argument_meanings(sections.get("Args", ""))
    hints, properties, required = typing.get_type_hints(function), {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ("self", "cls") and name not in hints:
            continue
        if name not in hints or name not in meanings:
            raise ValueError(f"its argument {name} needs a type hint, and a line under Args:")
        schema, meaning = _schema(hints[name]), meanings[name]
        if choices := _CHOICES.search(meaning):
            values = json.loads(choices[1])
            schema["enum"] = [x.strip() if isinstance(x, str) else x for x in values]
        properties[name] = schema | {"description": _CHOICES.sub("", meaning)}
        required += [name] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties} | _if_any("required", required)
    described = {"name": function.__name__, "description": summary.strip()}
    result = sections.get("Returns", "")  # transformers reads it only below its heading
    return described | {"parameters": parameters} | _result(hints, result * result.startswith("\n"))


def _if_any(key: str, value: Any) -> Schema:
    return {key: value} if value else {}


def _result(hints: dict[str, Any], meaning: str) -> Schema:
    """Describe the return value. It is left out if it has no hint that JSON can express."""
    try:
        return {"return": _schema(hints["return"]) | _if_any("description", meaning.strip())}
    except (KeyError, ValueError):
        return {}


def _argument_meanings(section: str) -> dict[str, str]:
    """Read a docstring's `Args:` section. A line that is indented further continues an entry."""
    entries: dict[str, list[str]] = {}
    lines, indent = list[str](), None
    for line in section.splitlines():
        start = _ARGUMENT.match(line)
        if start and (indent is None or len(start[1]) <= indent):
            indent, lines = len(start[1]), [start[3]]
            entries[start[2]] = lines
        else:
            lines.append(line)
    return {name: " ".join(filter(None, map(str.strip, text))) for name, text in entries.items()}


def _one_or_all(names: Iterable[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct if len(distinct) > 1 else distinct[0]


def _union(members: tuple[Any, ...]) -> Schema:
    options = [_schema(member) for member in members if member is not type(None)]
    schema: Schema = options[0] if len(options) == 1 else {"anyOf": options}
    if all(list(option) == ["type"] for option in options):
        schema = {"type": _one_or_all(sorted(option["type"] for option in options))}
    return schema | _if_any("nullable", len(options) < len(members))


def _schema(hint: Any) -> Schema:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(hint, enum.EnumMeta):
        members: Iterable[enum.Enum] = hint
        kind, arguments = typing.Literal, tuple(member.value for member in members)
    if kind is Any:
        return {}
    if kind in (typing.Union, types.UnionType):
        return _union(arguments)
    if kind is typing.Literal and arguments and all(type(x) in _SCALARS for x in arguments):
        return {"type": _one_or_all(_SCALARS[type(x)] for x in arguments), "enum": list(arguments)}
    if not (name := (_SCALARS | _CONTAINERS).get(kind)):
        raise ValueError(f"JSON has no type for the hint {hint!r}")
    schema: Schema = {"type": name}
    if kind is list and arguments:
        schema["items"] = _schema(arguments[0])
    if kind is tuple and arguments:
        schema["prefixItems"] = list(map(_schema, arguments))
    if kind is dict and arguments:
        schema["additionalProperties"] = _schema(arguments[-1])
    return schema
