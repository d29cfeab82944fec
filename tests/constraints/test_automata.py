"""Schemas and expressions as automata, against jsonschema and Python's own regular expressions."""

import functools
import itertools
import json
import pickle
import re
import warnings

import jsonschema
import numpy as np
import pytest

from jaxspec import Constraint, PlanError
from jaxspec.constraints import byte_automaton as compiler
from jaxspec.constraints import constraint as constraints
from jaxspec.constraints import patterns
from jaxspec.constraints.json_strings import FORMATS
from jaxspec.constraints.token_automaton import token_automaton
from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.tokenizer import Tokenizer
from tests import tokenizer_files as files
from tests.constraints.schemas import DIGIT, FLAG, SCHEMAS, array, record, string


def automaton_of(**arguments):
    return constraints.automaton_of(Constraint(**arguments))


def accepts(automaton, text):
    return automaton.accepting[automaton.after(text.encode())]


def random_match(transitions, accepting, state, rng):
    """Walk at random. Each next state is equally likely, so that strings and numbers end soon."""
    symbols = []
    while transitions[state].any() and not (accepting[state] and rng.random() < 0.3):
        following = rng.choice(np.setdiff1d(transitions[state], [0]))
        symbols.append(int(rng.choice(np.flatnonzero(transitions[state] == following))))
        state = following
    assert accepting[state]
    return symbols


def validate(text, schema):
    validator = jsonschema.Draft202012Validator
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_schemas_automaton_accepts_is_valid(name):
    automaton, rng = automaton_of(json_schema=SCHEMAS[name]), np.random.default_rng(0)
    walks = (
        random_match(automaton.transitions, automaton.accepting, automaton.start, rng)
        for _ in range(30)
    )
    for text in {bytes(walk).decode() for walk in walks}:
        validate(text, SCHEMAS[name])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("flat", [{"name": 'é\n"🙂', "age": -120, "alive": True}]),
        ("optional", [{}, {"b": 1}, {"a": True, "c": None}, {"a": False, "b": 0, "c": None}]),
        ("partly required", [{"b": 1}, {"a": True, "b": 2}, {"b": 3, "c": ""}]),
        ("tuple", [[True, 1, ""], [False, 2, "a", "b"]]),
        ("pattern", [{"code": "AB-12", "any": "xy!"}, {"code": "n/a", "any": "é& "}]),
        ("any object", [{}, {"a": [1.5e-7, {"b": [None, "c"]}], "d": {}}]),
    ],
)
def test_valid_values_are_accepted_with_or_without_spaces(name, values):
    automaton = automaton_of(json_schema=SCHEMAS[name])
    for value, separators in itertools.product(values, [(",", ":"), (", ", ": ")]):
        assert accepts(
            automaton, text := json.dumps(value, ensure_ascii=False, separators=separators)
        )
        assert not accepts(automaton, text + " ")


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (-5, 7), (9, 1001), (-1200, -99), (0.25, 3.1), (-0.5, 0)]
)
def test_a_range_holds_exactly_its_numbers(low, high):
    texts = [
        *map(str, range(-1300, 1300)),
        *(f"{x / 100:.2f}" for x in range(-400, 400)),
        "01",
        "-",
        "1.",
    ]
    closed, opened = (
        {"minimum": low, "maximum": high},
        {"exclusiveMinimum": low, "exclusiveMaximum": high},
    )
    for bounds, holds in ((closed, lambda x: low <= x <= high), (opened, lambda x: low < x < high)):
        pattern = re.compile(patterns.either(patterns.numbers_within(bounds, 2)))
        assert list(filter(pattern.fullmatch, texts)) == [x for x in texts[:-3] if holds(float(x))]


@pytest.mark.parametrize(
    "pattern",
    [
        r"[\d\s-]",
        r"[+-]",
        r"[a\-z]",
        r"[^\s@]",
        r"[^\W]",
        r"[^\D1]",
        r"\S",
        r"\W",
        r"[[&~^]",
        r"[\x41-\u0043]",
        "]",
        ".",
    ],
)
def test_a_pattern_allows_the_plain_characters_that_it_matches(pattern):
    automaton = automaton_of(json_schema=string(pattern=f"^{pattern}$"))
    with warnings.catch_warnings(action="ignore"):
        unicode, ascii = re.compile(pattern), re.compile(pattern, re.ASCII)
    for x in map(chr, range(32, 127)):
        assert accepts(automaton, f'"{x}"') == (x not in '"\\' and bool(ascii.fullmatch(x)))
    for x in "é\xa0²٣":
        assert not accepts(automaton, f'"{x}"') or (unicode.fullmatch(x) and ascii.fullmatch(x))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (string(pattern=r"^[\s-_\w-.]+$"), "a-_ .", "<"),
        (string(pattern="^https://"), "https://a", "http://a"),
        ({"type": "integer", "format": "int32"}, -(2**31), 2**31),
        (
            {"oneOf": [record([], k={"const": 1})], "discriminator": {"propertyName": "k"}},
            {"k": 1},
            {},
        ),
        (
            record([], **{f"p{i}": FLAG for i in range(200)}),
            {"p7": True, "p199": False},
            {"p200": True},
        ),
        (
            functools.reduce(lambda x, _: record([], a=FLAG, b=array(x)), range(12), FLAG),
            {"b": [{}, {"b": []}]},
            {"b": [1]},
        ),
        ({"anyOf": [{"const": {"a": [1]}}, record(a=array(FLAG))]}, {"a": [1]}, {"a": [1, True]}),
    ],
)
def test_the_corners_of_schemas(schema, valid, invalid):
    automaton = automaton_of(json_schema=schema)
    assert accepts(automaton, json.dumps(valid))
    assert not accepts(automaton, json.dumps(invalid))


def test_dates_follow_the_calendar():
    years = ("1900", "2000", "2023", "2024")
    days = [f"{y}-{m:02}-{d:02}" for y in years for m in range(14) for d in range(33)]
    assert len(list(filter(re.compile(FORMATS["date"]).fullmatch, days))) == 2 * (365 + 366)


@pytest.mark.parametrize(
    "regex",
    [
        "a|ab",
        "^a$|^b$",
        "(?i)^é$",
        "^a*?b?$",
        "(a|b){2,3}c?",
        "",
        "[^a]{0,2}",
        "(?i)é+",
        "a.{0,60}",
    ],
)
def test_an_expression_accepts_what_pythons_does(regex):
    automaton = automaton_of(regex=regex)
    for text in ("".join(x) for n in range(5) for x in itertools.product("abcÉ\0", repeat=n)):
        assert accepts(automaton, text) == bool(re.fullmatch(regex, text))


def test_reasoning_ends_at_the_first_closing_tag():
    pattern = re.compile(patterns.text_until("</t>"))
    for text in ("".join(x) for n in range(8) for x in itertools.product("</t>", repeat=n)):
        assert bool(pattern.fullmatch(text)) == (text.find("</t>") == len(text) - 4 >= 0)


def test_choices_are_plain_text():
    choices = ["a.c", "(x|y)", "a.c d", "^$", "\\", ""]
    automaton = automaton_of(choices=np.array(choices))
    assert [x for x in [*choices, "abc", "x"] if accepts(automaton, x)] == choices
    constraint = Constraint(choices=choices)
    assert pickle.loads(pickle.dumps(constraint)) == constraint == Constraint(choices=choices[::-1])


def test_a_pydantic_model_is_a_schema():
    pydantic = pytest.importorskip("pydantic")

    class Port(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=4, description="Its name")
        depth: float | None = pydantic.Field(None, ge=0, le=20)

    class Tide(pydantic.BaseModel):
        ports: list[Port] = pydantic.Field(max_length=2)
        pair: tuple[bool, int]

    automaton, rng = automaton_of(json_schema=Tide), np.random.default_rng(0)
    for _ in range(20):
        Tide.model_validate_json(
            bytes(random_match(automaton.transitions, automaton.accepting, automaton.start, rng))
        )


@pytest.mark.parametrize("definition", [files.byte_level, files.sentencepiece])
def test_tokens_spell_only_matches_and_stop_only_after_one(definition):
    tokenizer, regex = (
        Tokenizer(json.dumps(definition()), None, {}),
        "( the| tide|हिन्दी|[é-ë]){2,4}",
    )
    stop, rng = (
        tokenizer.encode("<|im_end|>" if definition is files.byte_level else "</s>")[-1],
        np.random.default_rng(0),
    )
    source, decoder = automaton_of(regex=regex), OutputDecoder(tokenizer, tokenizer.encode("a"))
    automaton = token_automaton(source, tokenizer, 400, frozenset([stop]), frozenset())
    transitions = automaton.transitions[:, automaton.classes]
    assert ((transitions[:, stop] > 0) == source.accepting).all()
    transitions[:, stop] = 0
    walks = [random_match(transitions, source.accepting, source.start, rng) for _ in range(60)]
    assert all(re.fullmatch(regex, decoder.decode(walk, False)) for walk in walks)
    assert any(tokenizer.encode(" tide", False)[-1] in walk for walk in walks)
    assert any("हिन्दी" in decoder.decode(walk) for walk in walks)


def doubling(levels):
    return record(a=(inner := doubling(levels - 1)), b=inner) if levels else FLAG


def nested(levels):
    return array(nested(levels - 1)) if levels else FLAG


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choices": ["a"]}, "exactly one of"),
        ({"choices": "ab"}, "a list of one or more strings"),
        ({"choices": ["\ud800"]}, "not valid Unicode"),
        ({"regex": re.compile("a")}, "is not a string"),
        ({"regex": "a)(b"}, "invalid or unsupported"),
        ({"regex": "(?=a)a"}, "lookaround"),
        ({"regex": "a^b"}, "No text matches"),
        ({"regex": "[ab]*a[ab]{13}"}, "over 8,192 states"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": dict}, "is not a schema"),
        (
            {"json_schema": record(n=DIGIT | {"multipleOf": 2})},
            "#/properties/n has the keyword 'multipleOf'",
        ),
        ({"json_schema": array(FLAG, uniqueItems=True)}, "'uniqueItems'"),
        ({"json_schema": record(next={"$ref": "#"})}, "at # is recursive"),
        ({"json_schema": {"$ref": "other.json"}}, "'other.json', which is not in it"),
        ({"json_schema": {"oneOf": [FLAG, FLAG]}}, "oneOf with 2 schemas"),
        (
            {"json_schema": {"enum": ["a", "bb"], "maxLength": 1}},
            "'maxLength', which is not supported beside enum",
        ),
        ({"json_schema": string(pattern="a+", maxLength=3)}, "beside pattern"),
        ({"json_schema": string(pattern=r"(a)\1")}, "has a pattern with"),
        ({"json_schema": string(pattern="a)|(b")}, "has a pattern with"),
        ({"json_schema": string(format="color")}, "the format 'color'"),
        ({"json_schema": string(maxLength="3")}, "unusable maxLength"),
        ({"json_schema": {"type": "float"}}, "the type 'float'"),
        ({"json_schema": DIGIT | {"minimum": 10}}, "no integer"),
        ({"json_schema": record(["b"], a=FLAG)}, "requires 'b'"),
        ({"json_schema": string(maxLength=2**32)}, "above 8,192"),
        ({"json_schema": string(pattern=r"C:\\a")}, "a character that JSON escapes"),
        ({"json_schema": record(a={"$id": "a.json"})}, "id of its own"),
        ({"json_schema": {"const": {1, 2}}}, "not usable as JSON"),
        ({"json_schema": doubling(40)}, "too large"),
        ({"json_schema": nested(400)}, "nested too deeply"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(arguments, message):
    with pytest.raises(PlanError, match=message):
        Constraint(**arguments)


def test_an_expression_that_explodes_is_given_up(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_SECONDS", 0.3)
    with pytest.raises(PlanError, match="too large"):
        Constraint(regex="[ab]*a[ab]{40}")
