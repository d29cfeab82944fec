"""Building blocks of regular expressions, in the syntax of Rust's regex crate."""

import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction

MAX_DIGITS, MAX_DECIMALS = 15, 6
"""The digits before the point where a range is open on that side, and the digits after it."""


def literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def either(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(options)})"


def repeated(pattern: str, least: int, most: int | None) -> str:
    return f"(?:{pattern}){{{least},{'' if most is None else most}}}"


def text_until(tag: str) -> str:
    """Match any text up to the end of the first `tag`, whose first character must occur in it only once."""
    first, rest = tag[0], tag[1:]
    begun = f"{first}(?:{either(rest[:n] for n in range(len(rest)))}{first})*"
    broken_off = either(f"{rest[:n]}[^{first}{rest[n]}]" for n in range(len(rest)))
    return f"(?:[^{first}]|{begun}{broken_off})*{begun}{rest}"


def _digit_runs(low: int, high: int, least_digits: int) -> Iterator[list[str]]:
    """Cut a range of natural numbers into runs like 1200 to 1599, and yield the pattern of each digit."""
    while low <= high:
        digits, free = str(low).zfill(least_digits), 0
        while (
            free + 1 < len(digits)
            and low % 10 ** (free + 1) == 0
            and low + 10 ** (free + 1) <= high + 1
        ):
            free += 1
        first = int(digits[-free - 1])
        count = min(10 - first, (high + 1 - low) // 10**free)
        yield [*digits[: -free - 1], f"[{first}-{first + count - 1}]", *["[0-9]"] * free]
        low += count * 10**free


def numbers_within(bounds: dict[str, float], decimals: int) -> list[str]:
    """List patterns for the numbers of up to `decimals` decimals that obey JSON Schema's `bounds`."""
    exact = {name: Fraction(str(x)) for name, x in bounds.items()}
    digits = max(MAX_DIGITS, *(len(str(abs(int(x)))) + 1 for x in exact.values()))
    options = []
    for places in range(decimals + 1):
        x = {name: value * 10**places for name, value in exact.items()}
        lows = [
            math.ceil(x[n]) if n == "minimum" else math.floor(x[n]) + 1 for n in x if "inimum" in n
        ]
        highs = [
            math.floor(x[n]) if n == "maximum" else math.ceil(x[n]) - 1 for n in x if "aximum" in n
        ]
        open_end = 10 ** (digits + places) - 1
        low, high = max(lows, default=-open_end), min(highs, default=open_end)
        for sign, least, most in (("", max(low, 0), high), ("-", max(-high, 1), -low)):
            for run in _digit_runs(least, most, places + 1):
                point = len(run) - places
                options.append("".join([sign, *run[:point], r"\." * bool(places), *run[point:]]))
    return options
