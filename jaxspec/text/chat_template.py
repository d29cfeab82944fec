"""Renders a conversation with a chat template, as transformers does, in Jinja's sandbox."""

import contextlib
import copy
import datetime
import functools
import inspect
import json
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxspec.text.messages import (
    REASONING,
    Message,
    checked_messages,
    plain,
    text_parts,
    with_string_content,
)
from jaxspec.text.tool_schemas import tool_schema

MAX_CHARACTERS = 8_000_000
"""The length of the longest prompt, whatever the model's context."""
_END_MARK = "83041752936470195"
"""Appended to a begun answer, to find where the template goes on to close its turn.

It is all digits, which filters such as `upper` and `tojson` leave alone.
"""


def choose_template(templates: Mapping[str, str], choice: Any, has_tools: bool) -> str:
    """Pick one of a checkpoint's named templates. `choice` is a name, a template's text or None."""
    if choice is None:
        choice = "tool_use" if has_tools and "tool_use" in templates else "default"
    if isinstance(choice, str) and (choice in templates or "{" in choice):
        return templates.get(choice, choice)
    if not templates:
        raise ValueError("This model has no chat template. Pass text or token ids.")
    raise ValueError(
        f"This model has no chat template named {choice!r:.80}. Pass one of {sorted(templates)} as "
        "chat_template."
    )


def render(template: str, messages: Any, variables: Mapping[str, Any]) -> str:
    """Render a conversation. The text ends with the generation prompt, unless `variables` differ.

    `continue_final_message` leaves the last message open for the model to continue. It is True, or
    the name of the field to continue.
    """
    messages, context = checked_messages(messages), _context(variables)
    if context["tools"] and "tools" not in template:
        warnings.warn("This chat template does not show tools to the model.", stacklevel=2)
    continued = context.pop("continue_final_message", False)
    if context.setdefault("add_generation_prompt", not continued) and continued:
        raise ValueError(
            "continue_final_message and add_generation_prompt are both set. Leave one of them out."
        )
    if not continued:
        return _render_any_content(template, messages, context)
    field = continued if isinstance(continued, str) else "content"
    _mark_end(messages[-1], field)
    text, found, rest = _render_any_content(template, messages, context).rpartition(_END_MARK)
    if not found:
        raise ValueError(
            f"The chat template does not show the last message's {field}, so the model cannot "
            "continue it. Leave out continue_final_message."
        )
    text = text.replace(_END_MARK + " ", "")  # if the template shows the field twice
    return text if rest.startswith(" ") else text.rstrip()  # the template trims messages


def _context(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the variables to plain data, and the tools that are functions to their schemas."""
    if "messages" in variables:
        raise ValueError("template_variables holds 'messages'. Pass the messages as the prompt.")
    context = {"tools": None, "documents": None} | plain(variables)
    if (tools := context["tools"]) is not None:
        listed: Any = tools if isinstance(tools, list | tuple) else [None]
        if not all(isinstance(tool, dict) or inspect.isroutine(tool) for tool in listed):
            raise ValueError(
                f"tools={tools!r:.80} is not usable. Pass a list of JSON schemas or functions."
            )
        context["tools"] = [x if isinstance(x, dict) else tool_schema(x) for x in listed]
    return context


def _mark_end(message: Message, field: str) -> None:
    """Append `_END_MARK` and a space to one field of a message, under each of the field's names."""
    begun = message.get(field)
    if field == "content" and text_parts(message):
        message["content"][-1]["text"] += _END_MARK + " "
    elif isinstance(begun, str):
        for name in REASONING if field in REASONING else [field]:
            if message.get(name) == begun:
                message[name] = begun + _END_MARK + " "
    else:
        raise ValueError(
            f"The last message has no {field} to continue. Begin it, or leave out "
            "continue_final_message."
        )


def _render_any_content(template: str, messages: list[Message], context: dict[str, Any]) -> str:
    """Render the messages as they are, or with string contents if the template knows only those.

    Given text parts or no content, such a template fails, prints the Python list or drops the text.
    """
    flat = [with_string_content(message) for message in messages]
    if flat != messages:
        with contextlib.suppress(ValueError):
            if _knows_parts(template, messages, context):
                return _render(template, messages, context)
    return _render(template, flat, context)


def _knows_parts(template: str, messages: list[Message], context: dict[str, Any]) -> bool:
    """Whether the template shows as much of the text parts as it would of their joined texts.

    For this trial, each part's text is a number that occurs nowhere else.
    """
    marks, trial, lists = list[str](), copy.deepcopy(messages), []
    for message in trial:
        if text_parts(message) is not None:
            lists.append(message["content"])
            for part in message["content"]:
                part["text"] = f"{len(marks):07}{_END_MARK}"
                marks.append(part["text"])
    text = _render(template, trial, context)
    lost = [mark for mark in marks if mark not in text]
    flat = _render(template, list(map(with_string_content, trial)), context) if lost else ""
    return not any(repr(x) in text for x in lists) and not any(mark in flat for mark in lost)


def _render(template: str, messages: list[Message], context: dict[str, Any]) -> str:
    pieces, length = [], 0
    try:
        for piece in _compile(template).generate(context, messages=messages):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CHARACTERS:
                raise ValueError(f"the text is beyond the limit of {MAX_CHARACTERS:,} characters")
    except Exception as error:  # a template can fail in any way that Python can
        raise ValueError(
            f"The chat template failed on these messages: {error}. Change the messages, or "
            "pass text with chat_template=False."
        ) from None
    return "".join(pieces)


def _reject(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    layout = {"indent": indent, "separators": separators}
    return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys, **layout)


class _DictMaker:
    """Stands in for the class `dict`, whose unbound methods the sandbox does not check."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    """Compile a chat template, with the tags, filters and functions that templates expect."""
    from jinja2 import ext, nodes, sandbox, utils

    class Generation(ext.Extension):
        """The block that marks the assistant's text for training. It renders its contents."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    class Namespace(utils.Namespace):
        """Refuses private names, with which a template could imitate Python's special methods."""

        def __init__(self, /, *pairs: Any, **values: Any) -> None:
            super().__init__()
            for name, value in dict(*pairs, **values).items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise sandbox.SecurityError(f"the name {name!r} in a namespace is unsafe")
            super().__setitem__(name, value)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"namespace": Namespace, "dict": _DictMaker()}
    environment.globals["raise_exception"] = _reject
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)
