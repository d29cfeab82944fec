"""Parses JSON from users' files, within a limit on nesting."""

import json
from typing import Any

MAX_NESTING = 100
"""The most levels of lists and objects, in a JSON file or in a Python value that stands for one."""


class NestingError(ValueError):
    """A value has too many levels. The message reads on from the value's name."""

    def __init__(self) -> None:
        super().__init__(f"is nested beyond the limit of {MAX_NESTING} levels")


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = {id(x): x for x in level if isinstance(x, dict | list | tuple)}.values()
        if not containers:
            return
        level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
    raise NestingError


def parse_json(text: str | bytes) -> Any:
    """Like `json.loads`, but raise `NestingError` for a value that is nested too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise NestingError from None
    check_nesting(value)
    return value
