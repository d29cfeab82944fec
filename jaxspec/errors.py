"""The errors that jaxspec raises, and the checks that several arguments share."""

import numbers
import reprlib
from typing import Any

import numpy as np
from jax.core import Tracer


class PlanError(ValueError):
    """A setting is out of bounds, or an array does not fit its plan."""


class TrainingError(PlanError):
    """A training run cannot finish: its loss or logits became non-finite, or its time ran out."""


class EngineError(PlanError, RuntimeError):
    """An `Engine` cannot serve a request: it is closed, it has failed, or its queue is full."""


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or used."""


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Return `value` as an `int`, or raise a `PlanError` that names the argument and its range."""
    is_scalar_array = getattr(value, "shape", None) == () and not isinstance(value, Tracer)
    number: Any = np.asarray(value).item() if is_scalar_array else value
    if is_integer(number) and number >= least and (most is None or number <= most):
        return int(number)
    bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise PlanError(f"{name}={value!r} is out of bounds. Pass a whole number {bounds}.")


def check_prompt(place: str, ids: list[int], vocab_size: int) -> None:
    if not ids:
        raise PlanError(f"{place} is empty. Give it at least one token.")
    check_token_ids(place, ids, vocab_size)


def check_token_ids(owner: str, ids: list[Any], vocab_size: int) -> None:
    if ids and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return  # a long prompt's first token would wait milliseconds for the loop
    for token in ids:
        if isinstance(token, list | tuple):
            raise PlanError(
                f"{owner} holds the list {reprlib.repr(token)} in place of an id. Pass a flat list of "
                "ids, without the outer list."
            )
        if not is_integer(token) or not 0 <= token < vocab_size:
            raise PlanError(
                f"{owner} holds the id {reprlib.repr(token)}, which is outside the target's vocabulary. "
                f"Pass whole numbers from 0 to {vocab_size - 1}."
            )


def listed_problems(*groups: list[str], shown: int = 4) -> str:
    """Join the first few problems of each group, so that a long group cannot hide another."""
    listed = []
    for group in groups:
        listed += group[:shown] + [f"and {len(group) - shown} more"] * (len(group) > shown)
    return "; ".join(listed)
