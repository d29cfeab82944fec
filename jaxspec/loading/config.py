"""Typed reading of a checkpoint's JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from jaxspec.errors import CheckpointError, is_integer
from jaxspec.text.json_text import NestingError, check_nesting, parse_json

REQUIRED: Any = object()
"""Pass this as a `default` to make a missing key an error."""
REFETCH = "Download or copy the file again."
MAX_BYTES = 500 * 10**6
"""The size of the largest config or tokenizer file."""


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CheckpointError(f"{path} is beyond the limit of {MAX_BYTES:,} bytes. {REFETCH}")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {REFETCH}") from None


def _is_positive(value: Any) -> bool:
    return (is_integer(value) or isinstance(value, float)) and 0 < value < math.inf


class Config:
    """A JSON object with typed getters, which raise `CheckpointError` for a missing or bad value.

    A null value counts as absent. Error messages name the file (`origin`) and the key, with
    `prefix` giving the path to a nested object.
    """

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.as_given = values
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin, self._prefix = origin, prefix

    @classmethod
    def of(cls, values: Mapping[str, Any], origin: str) -> "Config":
        """Wrap a config that the user gave as a dict."""
        try:
            check_nesting(dict(values))
        except NestingError as error:
            raise CheckpointError(f"{origin} {error}. Flatten it.") from None
        return cls(values, origin)

    @classmethod
    def read(cls, path: Path) -> "Config":
        if (text := read_text(path)).startswith("version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        try:
            values = parse_json(text)
        except NestingError as error:
            raise CheckpointError(f"{path} {error}. {REFETCH}") from None
        except ValueError as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}. {REFETCH}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} holds no JSON object. {REFETCH}")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fill in the keys that are absent. One that is null stays so, as in transformers."""
        return Config({**defaults, **self.as_given}, self.origin, self._prefix)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return Config({**self.as_given, **values}, self.origin, self._prefix)

    def describe(self, key: str) -> str:
        """Show the file, the key and its value, to begin a message."""
        shown = f"={json.dumps(self.values[key], default=str)[:120]}" if key in self else ""
        return f"{self.origin}: {self._prefix}{key}{shown}"

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.describe(key)} {problem}")

    def _get(self, key: str, default: Any, valid: bool, wanted: str) -> Any:
        if key not in self:
            if default is REQUIRED:
                self.refuse(key, f"is missing. Add it, as {wanted}.")
            return default
        if not valid:
            self.refuse(key, f"is not supported. It must be {wanted}.")
        return self.values[key]

    def integer(
        self, key: str, default: Any = REQUIRED, least: int = 1, most: float = math.inf
    ) -> int:
        value: Any = self.values.get(key)
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        valid = is_integer(value) and least <= value <= most
        return self._get(key, default, valid, f"a whole number {span}")

    def number(self, key: str, default: Any = REQUIRED) -> float:
        return self._get(key, default, _is_positive(self.values.get(key)), "a positive number")

    def numbers(self, key: str) -> list[float]:
        value = self.values.get(key)
        valid = isinstance(value, list) and all(map(_is_positive, value))
        return self._get(key, REQUIRED, valid, "a list of positive numbers")

    def flag(self, key: str, default: Any = False) -> bool:
        return self._get(key, default, isinstance(self.values.get(key), bool), "true or false")

    def choice(self, key: str, options: tuple[Any, ...], default: Any = REQUIRED) -> Any:
        wanted = " or ".join(map(json.dumps, options))
        return self._get(key, default, self.values.get(key) in options, wanted)

    def integers(self, key: str, default: Any = REQUIRED) -> list[int]:
        """Read a list of whole numbers. A single number counts as a list of one."""
        value = self.values.get(key)
        if is_integer(value):
            return [self.values[key]]
        valid = isinstance(value, list) and all(map(is_integer, value))
        return self._get(key, default, valid, "a list of whole numbers")

    def string(self, key: str, default: Any = REQUIRED) -> Any:
        return self._get(key, default, isinstance(self.values.get(key), str), "a string")

    def strings(self, key: str) -> list[str]:
        value = self.values.get(key)
        valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return self._get(key, [], valid, "a list of strings")

    def section(self, key: str, default: Any = None) -> "Config":
        """Read a nested object. If it is absent and not `REQUIRED`, the result is empty."""
        values = self._get(key, default, isinstance(self.values.get(key), dict), "an object")
        return Config(values or {}, self.origin, f"{self._prefix}{key}.")
