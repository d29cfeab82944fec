"""The errors that jaxspec raises, and the checks that several arguments share."""

import numbers


class PlanError(ValueError):
    """A setting is out of bounds, or an array does not fit its plan."""


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or used."""


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """`value` as an `int`, or a `PlanError` that names the argument and its range."""
    if isinstance(value, numbers.Integral) and is_integer(value):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise PlanError(f"{name}={value!r} is out of bounds. Pass a whole number {span}.")
