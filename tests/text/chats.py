"""Chat templates, each with a feature that published ones rely on, and conversations for them."""

import dataclasses
import enum
from typing import Any, Literal


def turns(
    body, before="", after="{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
):
    return f"{before}{{% for m in messages %}}{body}{{% endfor %}}{after}"


TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
TEMPLATES = {
    "plain": turns(TURN),
    "concatenation": turns("{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + eos_token }}"),
    "trimming": turns("[{{ m.role | upper }}] {{ m.content | trim }} [end]"),
    "whitespace control": turns(
        "\n  {%- if m.role == 'user' %}\n    U: {{ m.content }}\n  {% else -%}\n\n"
        "  {{- m.content }}\n  {#- a comment #}\n  {%+ endif %}\n"
    )
    + "\n\n",
    "default system message": turns(
        TURN, "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.\n{% endif %}"
    ),
    "system message merged": (
        "{% if messages[0].role == 'system' %}{% set first = messages[0].content %}"
        "{% set messages = messages[1:] %}{% endif %}"
        + turns("{% if loop.first and first is defined %}{{ first }}: {% endif %}" + TURN)
    ),
    "alternation enforced": turns(
        "{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}" + TURN
    ),
    "special tokens": turns(TURN, "{{ bos_token }}{{ pad_token is defined }}{{ image_token }}"),
    "loop controls": turns(
        "{% if m.role == 'tool' %}{% continue %}{% endif %}"
        "{% if loop.index > 5 %}{% break %}{% endif %}" + TURN
    ),
    "namespace": turns(
        "{% if loop.index0 >= ns.last %}*{% endif %}" + TURN,
        "{% set ns = namespace(last=-1) %}{% for m in messages[::-1] %}"
        "{% if ns.last < 0 and m.role == 'user' %}{% set ns.last = loop.revindex0 %}{% endif %}"
        "{% endfor %}",
    ),
    "generation blocks": turns(
        "{% set seen = 1 %}{%- generation -%} {% set seen = 2 %}{{ m.content }} "
        "{%- endgeneration %}{{ seen }}{{ '{% generation %}' }}"
    ),
    "tools as JSON": turns(TURN, "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"),
    "JSON options": turns(
        TURN,
        "{{ tools | tojson(indent=2) }}{{ tools | tojson(sort_keys=true, separators=(',', ':')) }}"
        "{{ 'é<>&' | tojson }}{{ 'é' | tojson(ensure_ascii=true) }}",
    ),
    "recursive macro": turns(
        TURN,
        "{% macro show(x) %}{% if x is mapping %}{% for k, v in x | dictsort %}{{ k }}=("
        "{{ show(v) }}){% endfor %}{% elif x is iterable and x is not string %}"
        "{% for v in x %}{{ show(v) }};{% endfor %}{% else %}{{ x }}{% endif %}{% endmacro %}"
        "{{ show(tools) }}",
    ),
    "none and undefined": turns(
        TURN,
        "{{ tools is none }} {{ tools is defined }} {{ documents is not none }} "
        "{{ documents is defined }} {{ enable_thinking is defined }} "
        "{{ continue_final_message is defined }}",
    ),
    "documents": turns(
        TURN,
        "{% if documents is not none %}{{ documents | map(attribute='text') | join('|') }}"
        "{% else %}No documents.{% endif %}",
    ),
    "tool calls": turns(
        TURN + "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}"
        "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endif %}"
    ),
    "tool results as data": turns(
        "{% if m.role == 'tool' %}{{ m.content | tojson }}{% else %}" + TURN + "{% endif %}"
    ),
    "reasoning": turns(
        "{% if m.reasoning_content is string %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        + TURN
    ),
    "thinking": turns("{% if m.thinking %}({{ m.thinking }}){% endif %}" + TURN),
    "thinking switch": turns(TURN) + "{% if enable_thinking is false %}<think></think>{% endif %}",
    "content parts": turns(
        "{% if m.content is string %}{{ m.content }}{% elif m.content %}"
        "{% for part in m.content %}<{{ part.text }}>{% endfor %}{% endif %}/"
    ),
    "string methods": turns(
        "{{ m.content.split('</think>')[-1].lstrip('\n').replace('a', 'b') if m.content is string }}"
        "{{ m.role.startswith('a') }}{{ '%s.' | format(m.role) }}"
    ),
    "whole messages": "{# with their content #}{{ messages | tojson }}",
    "filters on lists": turns(
        TURN,
        "{{ messages | selectattr('role', 'equalto', 'user') | list | length }}"
        "{{ dict(a=1).items() | list }}{{ range(3) | sum }}",
    ),
    "date": turns(TURN, "{{ strftime_now('%Y')[:2] }}{{ today | default('no date') }}"),
    "line endings": turns(TURN).replace("\n", "\r\n"),
}


class Unit(enum.Enum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


def weather(city: str, unit: Unit = Unit.CELSIUS, days: int | None = None) -> float:
    """Look up the temperature.

    It is measured in the shade.

    Args:
        city (str): The name of the city,
            note: in English.
        unit: The scale.
        days: How far ahead.

    Returns:
        The temperature.

    Raises:
        KeyError: The city is unknown.
    """


def plot(
    points: list[tuple[float, float]],
    style: Literal["line", "dots"],
    labels: dict[str, list[int]],
    size: int | str,
    anything: Any,
    colour: str = "red",
    limit: list[int] | float | None = None,
):
    """Draw some points.

    Args:
        points: Where they are.
        style: How to join them.
        labels: Their groups.
        size: The width.
        anything: A note.
        colour: The ink. (choices: ["red", " blue"])
        limit: The range.
    """


def now() -> Unit | complex:
    """Tell the time."""


@dataclasses.dataclass
class Turn:
    role: str
    content: str


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SCHEMA = {"type": "function", "function": {"name": "météo", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
ASKED, BEGUN = [user("the tide?")], {"continue_final_message": True}
CHATS = {
    "one turn": (ASKED, {}),
    "system": ([{"role": "system", "content": "Speak French"}, user(" Hi \n")], {}),
    "several turns": ([user("a"), assistant("<think>b</think>\nc"), user("हिन्दी")] * 3, {}),
    "no generation prompt": ([*ASKED, assistant("in")], {"add_generation_prompt": False}),
    "begun answer": ([*ASKED, assistant("the tide")], BEGUN),
    "begun answer with a space": ([*ASKED, assistant("the tide ")], BEGUN),
    "empty begun answer": ([*ASKED, assistant("")], BEGUN),
    "begun reasoning": (
        [*ASKED, assistant("", reasoning="It comes")],
        {"continue_final_message": "reasoning_content"},
    ),
    "schemas": (ASKED, {"tools": [SCHEMA]}),
    "functions": (ASKED, {"tools": [weather, plot, now]}),
    "no tools": (ASKED, {"tools": []}),
    "documents": (ASKED, {"documents": [{"title": "A", "text": "b"}, {"title": "C", "text": "d"}]}),
    "tool use": (
        [*ASKED, assistant("", tool_calls=[CALL]), {"role": "tool", "content": {"degrees": 3}}],
        {"tools": [SCHEMA]},
    ),
    "no content": ([*ASKED, assistant(None, tool_calls=[CALL]), user("go on")], {}),
    "null fields": ([*ASKED, assistant("in", tool_calls=None, name=None), user("so")], {}),
    "reasoning": ([*ASKED, assistant("in", reasoning="hm"), user("so")], {}),
    "reasoning content": ([*ASKED, assistant("in", reasoning_content="hm"), user("so")], {}),
    "text parts": ([user(parts("the ", "tide"))], {}),
    "begun text parts": ([*ASKED, assistant(parts("the ", "tide"))], BEGUN),
    "dataclasses": ([Turn("user", "the tide")], {}),
    "variables": (ASKED, {"enable_thinking": False, "today": "Monday", "eos_token": "!"}),
}
