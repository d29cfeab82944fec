"""Translates a JSON schema to a regular expression, all of whose matches are valid under the schema.

The expression may leave out some valid values, as docs/constraints.md lists. A keyword that it could not
enforce is refused. outlines-core has a translation too, but that ignores such keywords.

In the expression, every member and item has a comma before it, the first included, and `OPENED` follows each
opening bracket. `byte_automaton.py` removes both from the automaton. Without that, each level of nesting
would have to spell its contents twice, with a comma and without.
"""

import json
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote

from jaxspec.constraints.byte_automaton import MAX_STATES, OPENED
from jaxspec.constraints.json_strings import CHARACTER, FORMATS, inside_a_string
from jaxspec.constraints.patterns import MAX_DECIMALS, either, literal, numbers_within, repeated
from jaxspec.errors import PlanError
from jaxspec.text.json_text import parse_json

FREE_DEPTH = 3
"""How deeply arrays and objects may nest in a value that the schema says nothing about."""
MAX_NESTING, MAX_WORK = 48, 2**24
"""The most schemas inside each other, and the most characters in the expressions for all of them."""

_COMMA, _COLON = ", ?", ": ?"
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?"
_STRING = f'"{CHARACTER}*"'

_ANNOTATIONS = (
    *("$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated"),
    *("description", "discriminator", "examples", "readOnly", "title", "writeOnly"),
)
_WITHOUT_EFFECT = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
}
_PYTHON_TYPES: dict[str, Any] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
}


def schema_regex(schema: Any) -> str:
    return _Translator(schema).value(schema, "#", ())


def _refuse(place: str, problem: str, fix: str) -> NoReturn:
    raise PlanError(f"The schema at {place:.200} {problem}. {fix}.")


def _object(members: str) -> str:
    return rf"\{{{OPENED}{members}\}}"


def _array(items: str) -> str:
    return rf"\[{OPENED}{items}\]"


def _member(name: str, value: str) -> str:
    return f"(?:{_COMMA}{name}{_COLON}{value})"


def _free(depth: int) -> str:
    options = [_STRING, _NUMBER, "true", "false", "null"]
    if depth:
        inner = _free(depth - 1)
        options += [_array(f"(?:{_COMMA}{inner})*"), _object(_member(_STRING, inner) + "*")]
    return either(options)


def _exactly(value: Any) -> str:
    if isinstance(value, dict):
        return _object("".join(_member(_exactly(name), _exactly(x)) for name, x in value.items()))
    if isinstance(value, list):
        return _array("".join(_COMMA + _exactly(x) for x in value))
    return literal(json.dumps(value, ensure_ascii=False))


def _field(schema: Mapping[str, Any], name: str, kind: Any, place: str, default: Any = None) -> Any:
    """Return a keyword's value, after checking its type. An integer must not be negative."""
    if name not in schema:
        return default
    value = schema[name]
    is_valid = isinstance(value, kind) and not isinstance(value, bool)
    if is_valid and kind is numbers.Real:
        is_valid = -1e30 < value < 1e30
    if not is_valid or (kind is int and value < 0):
        _refuse(place, f"has an unusable {name}, {value!r:.60}", "Correct it")
    return value


def _range(schema: Mapping[str, Any], unit: str, place: str) -> tuple[int, int | None]:
    least, most = (
        _field(schema, f"min{unit}", int, place, 0),
        _field(schema, f"max{unit}", int, place),
    )
    if most is not None and least > most:
        _refuse(place, f"has a min{unit} above its max{unit}", "Correct one of them")
    if max(least, most or 0) > MAX_STATES:
        _refuse(place, f"has a min{unit} or max{unit} above {MAX_STATES:,}", "Lower or remove it")
    return least, most


def _only(schema: Mapping[str, Any], allowed: Iterable[str], place: str, beside: str = "") -> None:
    for name in sorted(schema.keys() - set(allowed), key=str):
        _refuse(place, f"has the keyword {name!r:.60}, which is not supported{beside}", "Remove it")


def _as_json(value: Any, place: str) -> Any:
    try:
        return parse_json(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        _refuse(place, f"holds {reprlib.repr(value)}, which is not usable as JSON", "Correct it")


class _Translator:
    """Each method takes a schema, its place as a JSON pointer, and the places of those that enclose it."""

    def __init__(self, root: Any) -> None:
        self._root, self._work = root, 0

    def value(
        self, schema: Any, place: str, outer: tuple[str, ...], tags: tuple[str, ...] = ()
    ) -> str:
        """`tags` are the properties by which the enclosing unions tell their options apart."""
        if place in outer:
            _refuse(
                place, "is recursive, which is not supported", "Write out the levels that you need"
            )
        if len(outer) > MAX_NESTING:
            _refuse(place, "is nested too deeply", "Flatten it")
        if schema is not True and not isinstance(schema, Mapping):
            _refuse(place, f"is {schema!r:.60}", "Pass an object there")
        pattern = self._translate({} if schema is True else schema, place, (*outer, place), tags)
        self._work += len(pattern)
        if self._work > MAX_WORK:
            _refuse(
                "#", "is too large", "Use fewer properties or levels, and give each value a type"
            )
        return pattern

    def _translate(
        self, given: Mapping[str, Any], place: str, outer: tuple[str, ...], tags: tuple[str, ...]
    ) -> str:
        schema = {
            k: v for k, v in given.items() if k not in _ANNOTATIONS and not str(k).startswith("x-")
        }
        schema = {k: v for k, v in schema.items() if (k, v) not in _WITHOUT_EFFECT}
        if "$id" in given and place != "#":
            _refuse(place, "has an $id of its own, which is not supported", "Remove it")
        if tag := _field(given, "discriminator", Mapping, place, {}).get("propertyName"):
            tags = (*tags, tag)
        if not schema:
            return _free(FREE_DEPTH)
        if "$ref" in schema:
            _only(schema, ["$ref"], place, " beside $ref")
            return self.value(
                *self._resolve(_field(schema, "$ref", str, place), place), outer, tags
            )
        for name in ("anyOf", "oneOf", "allOf"):
            if name in schema:
                _only(schema, [name], place, f" beside {name}")
                options = _field(schema, name, list | tuple, place)
                is_union = name == "anyOf" or (name == "oneOf" and bool(tag))
                if not options or (len(options) > 1 and not is_union):
                    problem = f"has {name} with {len(options)} schemas, which is not supported"
                    _refuse(place, problem, "Use anyOf, or merge them into one")
                return either(
                    self.value(x, f"{place}/{name}/{i}", outer, tags) for i, x in enumerate(options)
                )
        kinds = self._kinds(schema, place)
        if "const" in schema or "enum" in schema:
            return self._listed(schema, "const" if "const" in schema else "enum", kinds, place)
        _only(schema, ["type", *(word for words in _KEYWORDS.values() for word in words)], place)
        if tags:  # which Pydantic leaves optional if they have defaults
            schema["required"] = [*_field(schema, "required", list | tuple, place, []), *tags]
        return either(self._typed(kind, schema, place, outer) for kind in kinds)

    def _resolve(self, reference: str, place: str) -> tuple[Any, str]:
        found, (head, *steps) = self._root, unquote(reference).split("/")
        for step in steps:
            listed = {str(i): x for i, x in enumerate(found)} if isinstance(found, list) else found
            key = step.replace("~1", "/").replace("~0", "~")
            found = listed.get(key) if isinstance(listed, Mapping) else None
        if head != "#" or found is None:
            _refuse(
                place, f"refers to {reference!r:.200}, which is not in it", "Put that under $defs"
            )
        return found, reference

    def _kinds(self, schema: Mapping[str, Any], place: str) -> list[str]:
        """Return the schema's types. Without `type`, they are those that its keywords speak of."""
        implied = [kind for kind, words in _KEYWORDS.items() if schema.keys() & words]
        kinds = _field(schema, "type", str | list | tuple, place, implied or list(_KEYWORDS))
        kinds = [kinds] if isinstance(kinds, str) else list(kinds)
        if not kinds or any(str(kind) not in _KEYWORDS for kind in kinds):
            _refuse(
                place, f"has the type {schema['type']!r:.60}", f"Use one of {', '.join(_KEYWORDS)}"
            )
        return kinds

    def _listed(self, schema: Mapping[str, Any], name: str, kinds: list[str], place: str) -> str:
        values = [schema[name]] if name == "const" else _field(schema, name, list | tuple, place)
        # Older versions of Pydantic write a constant both ways.
        _only(
            schema,
            ["type", name, *["enum"] * (schema.get("enum") == values)],
            place,
            f" beside {name}",
        )
        types = [python for kind in kinds for python in _PYTHON_TYPES[kind]]
        if not (values := [x for x in _as_json(values, place) if type(x) in types]):
            _refuse(place, f"has no value of its type in its {name}", "Add one")
        return either(map(_exactly, values))

    def _typed(
        self, kind: str, schema: Mapping[str, Any], place: str, outer: tuple[str, ...]
    ) -> str:
        if kind == "object":
            return _object(self._members(schema, place, outer))
        if kind == "array":
            return _array(self._items(schema, place, outer))
        if kind == "string":
            return f'"{_characters(schema, place)}"'
        if kind in ("number", "integer"):
            return _number(kind, schema, place)
        return "true|false" if kind == "boolean" else "null"

    def _members(self, schema: Mapping[str, Any], place: str, outer: tuple[str, ...]) -> str:
        properties = _field(schema, "properties", Mapping, place, {})
        required = _field(schema, "required", list | tuple, place, [])
        if not all(isinstance(name, str) for name in (*properties, *required)):
            _refuse(place, "has a property whose name is not a string", "Correct it")
        other = schema.get("additionalProperties", True), f"{place}/additionalProperties"
        if not properties and not required:
            return "" if other[0] is False else _member(_STRING, self.value(*other, outer)) + "*"
        members, required = [], dict.fromkeys(required)
        for name in dict.fromkeys([*properties, *required]):
            if name not in properties and other[0] is False:
                _refuse(
                    place, f"requires {name!r:.60}, which it does not allow", "Add it to properties"
                )
            own = (properties[name], f"{place}/properties/{name}") if name in properties else other
            members.append(
                _member(_exactly(name), self.value(*own, outer)) + "?" * (name not in required)
            )
        return "".join(members)

    def _items(self, schema: Mapping[str, Any], place: str, outer: tuple[str, ...]) -> str:
        least, most = _range(schema, "Items", place)
        prefix = _field(schema, "prefixItems", list | tuple, place, [])[:most]
        first = "".join(
            _COMMA + self.value(x, f"{place}/prefixItems/{i}", outer) for i, x in enumerate(prefix)
        )
        items = schema.get("items", not prefix or least > len(prefix))
        if items is False and least <= len(prefix):
            return first
        rest = max(least - len(prefix), 0), None if most is None else most - len(prefix)
        return first + repeated(_COMMA + self.value(items, f"{place}/items", outer), *rest)


def _characters(schema: Mapping[str, Any], place: str) -> str:
    least, most = _range(schema, "Length", place)
    name = next((name for name in ("pattern", "format") if name in schema), None)
    if name is None:
        return repeated(CHARACTER, least, most)
    # Every format has at least one character, which Pydantic states for a URL.
    implied = ["minLength"] * (name == "format" and least <= 1)
    _only(
        {k: 0 for k in _KEYWORDS["string"] if k in schema},
        [name, *implied],
        place,
        f" beside {name}",
    )
    text = _field(schema, name, str, place)
    if name == "format":
        if text not in FORMATS:
            _refuse(
                place,
                f"has the format {text!r:.60}",
                f"Remove it, or use one of {', '.join(FORMATS)}",
            )
        return FORMATS[text]
    try:
        return inside_a_string(text)
    except ValueError as error:
        _refuse(place, f"has a pattern with {error}, which is not supported", "Rewrite the pattern")


def _number(kind: str, schema: Mapping[str, Any], place: str) -> str:
    bounds = {name: _field(schema, name, numbers.Real, place) for name in _BOUNDS if name in schema}
    if bits := {"int32": 31, "int64": 63}.get(str(schema.get("format"))):
        bounds["minimum"] = max(bounds.get("minimum", -(2**bits)), -(2**bits))
        bounds["maximum"] = min(bounds.get("maximum", 2**bits), 2**bits - 1)
    if not bounds:
        return _INTEGER if kind == "integer" else _NUMBER
    if not (options := numbers_within(bounds, MAX_DECIMALS if kind == "number" else 0)):
        _refuse(
            place, f"has no {kind} of up to {MAX_DECIMALS} decimals within its bounds", "Widen them"
        )
    return either(options)
