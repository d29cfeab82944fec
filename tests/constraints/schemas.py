"""Twenty schemas that use every supported keyword between them."""


def record(required=None, **properties):
    names = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


def string(**limits):
    return {"type": "string", **limits}


FLAG, SHORT = {"type": "boolean"}, string(maxLength=6)
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "flat": record(name=SHORT, age={"type": "integer"}, alive=FLAG),
    "optional": record([], a=FLAG, b=DIGIT, c={"type": "null"}),
    "partly required": record(["b"], a=FLAG, b=DIGIT, c=SHORT),
    "odd names": record(**{'a"b': FLAG, "é.*\\": DIGIT, "": FLAG, "\n": FLAG}),
    "nested": record(inner=record(list=array(record(x=DIGIT), maxItems=2))),
    "enum": {"enum": ["a", "ab", 'q"é', 1, 12, 1.5, None, True, {"k": [1]}]},
    "typed enum": {"type": "integer", "enum": [1, "one", True, 2.5]},
    "integer range": {"type": "integer", "minimum": -37, "exclusiveMaximum": 1204},
    "open range": array({"type": "integer", "exclusiveMinimum": 99}, minItems=1, maxItems=2),
    "probability": record(p={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    "numbers": array({"type": "number"}, minItems=2, maxItems=3),
    "tuple": {
        "type": "array",
        "prefixItems": [FLAG, DIGIT],
        "items": SHORT,
        "minItems": 3,
        "maxItems": 4,
    },
    "lengths": string(minLength=2, maxLength=5),
    "pattern": record(
        code=string(pattern=r"^[A-Z]{2}-\d{1,3}$|^n/a$"), any=string(pattern=r"^.[^a]\W$")
    ),
    "dates": record(
        day=string(format="date"), at=string(format="date-time"), time=string(format="time")
    ),
    "addresses": record(
        [], **{name: string(format=name) for name in ("uuid", "ipv4", "email", "uri")}
    ),
    "union": {
        "anyOf": [FLAG, array(DIGIT, maxItems=2), {"type": ["string", "null"], "maxLength": 3}]
    },
    "references": {
        "$defs": {
            "cat": record(kind={"const": "cat"}),
            "dog": record(kind={"const": "dog"}, age=DIGIT),
        },
        "oneOf": [{"$ref": "#/$defs/cat"}, {"allOf": [{"$ref": "#/$defs/dog"}], "title": "Dog"}],
        "discriminator": {"propertyName": "kind"},
    },
    "mapping": {"type": "object", "additionalProperties": DIGIT},
    "any object": {"type": "object"},
}
