"""Typed reading of a checkpoint's JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from jaxspec.errors import CheckpointError, is_integer

REQUIRED: Any = object()
"""Pass this as a `default` to make a missing key an error."""
REFETCH = "Download or copy the file again."


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {REFETCH}") from None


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
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}. {REFETCH}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} holds no JSON object. {REFETCH}")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refuse(self, key: str, problem: str) -> NoReturn:
        """Raise a `CheckpointError` that shows the file, the key and its value, then `problem`."""
        shown = f"={json.dumps(self.values[key])[:120]}" if key in self else ""
        raise CheckpointError(f"{self.origin}: {self._prefix}{key}{shown} {problem}")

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
        value: Any = self.values.get(key)
        valid = (is_integer(value) or isinstance(value, float)) and 0 < value < math.inf
        return self._get(key, default, valid, "a positive number")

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

    def strings(self, key: str) -> list[str]:
        value = self.values.get(key)
        valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return self._get(key, [], valid, "a list of strings")

    def section(self, key: str, default: Any = None) -> "Config":
        """Read a nested object. If it is absent and not `REQUIRED`, the result is empty."""
        values = self._get(key, default, isinstance(self.values.get(key), dict), "an object")
        return Config(values or {}, self.origin, f"{self._prefix}{key}.")
