"""The smallest deterministic automaton that accepts the UTF-8 bytes of a regular expression's matches."""

import dataclasses
import functools
import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from jaxspec.errors import PlanError

MAX_STATES = 8192
MAX_SECONDS = 10
OPENED = "\x01"
"""Follows an opening bracket in a schema's expression. JSON itself never holds this character."""
_COMPILER_LIMITS = {"max_states": 8 * MAX_STATES, "max_bytes": 2**31}
"""The compiler's automaton has redundant states, so it may be larger."""
_PROBLEMS = {
    3: "The constraint's regular expression is invalid or unsupported. Check its syntax, and remove any "
    "lookaround, backreference or word boundary.",
    5: "No text matches the constraint. Check its patterns for an empty set or a misplaced anchor.",
}
"""By the exit status of `regex_process.py`."""


def too_large(measure: str) -> PlanError:
    return PlanError(
        f"The constraint is too large: {measure}. Lower or remove the longest counted repetitions, such as "
        "maxLength, maxItems or {0,500}, and give each of a schema's values a type."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ByteAutomaton:
    """State 0 is dead: it accepts nothing, and every byte leads back to it."""

    transitions: np.ndarray
    """`[states, 256]`: the next state."""
    accepting: np.ndarray
    start: int

    def after(self, text: bytes) -> int:
        return functools.reduce(
            lambda state, byte: int(self.transitions[state, byte]), text, self.start
        )


@functools.lru_cache(maxsize=64)
def byte_automaton(regex: str, prefix: str, is_schema: bool) -> ByteAutomaton:
    """Compile `prefix` followed by `regex`, or raise `PlanError` within about `MAX_SECONDS`."""
    if importlib.util.find_spec("outlines_core") is None:
        raise ImportError(
            'Constraints need outlines-core. In a clone of jaxspec: pip install ".[serve]"'
        )
    try:
        order = json.dumps(
            {"regex": regex, "prefix": prefix} | _COMPILER_LIMITS, ensure_ascii=False
        ).encode()
    except UnicodeEncodeError:
        raise PlanError(
            "The constraint holds text that is not valid Unicode. Pass it as UTF-8."
        ) from None
    command = [
        sys.executable,
        "-P",
        "-X",
        "utf8",
        str(Path(__file__).with_name("regex_process.py")),
    ]
    deadline = time.monotonic() + MAX_SECONDS
    try:
        done = subprocess.run(
            command, input=order, capture_output=True, timeout=MAX_SECONDS, check=False
        )
        if done.returncode in _PROBLEMS:
            raise PlanError(_PROBLEMS[done.returncode])
        if done.returncode == 1 and b"MemoryError" not in done.stderr:
            raise RuntimeError(f"The regular expression's compiler failed: {done.stderr.decode()}")
        if done.returncode:
            raise too_large(f"it has over {MAX_STATES:,} states")
        table = np.frombuffer(done.stdout, np.int32).reshape(-1, 257)
        return _minimised(_without_first_commas(table) if is_schema else table, deadline)
    except (subprocess.TimeoutExpired, TimeoutError):
        raise too_large(f"it takes over {MAX_SECONDS} seconds to compile") from None


def _without_first_commas(table: np.ndarray) -> np.ndarray:
    """Let each state after an opening bracket skip `OPENED`, and the comma and the space that may follow."""
    table, comma = table.copy(), ord(",")
    brackets = np.flatnonzero((table[:, ord(OPENED)] > 0) & (np.count_nonzero(table, axis=1) == 1))
    closing = table[table[brackets, ord(OPENED)]]
    table[brackets] = closing + table[closing[:, comma]]  # no byte both closes and begins a value
    table[brackets, comma] = table[brackets, ord(" ")] = 0
    return table


def _minimised(table: np.ndarray, deadline: float) -> ByteAutomaton:
    """Merge the states that accept the same continuations, by Moore's algorithm on hashes of the rows."""
    transitions, accepting = table[:, :256], table[:, 256] > 0
    distinct = np.stack(
        list({column.tobytes(): column for column in transitions.T}.values()), axis=1
    )
    weights = np.random.default_rng(0).integers(2**64, size=distinct.shape[1] + 1, dtype=np.uint64)
    blocks, count = accepting.astype(np.uint64), 0
    while True:
        hashes = blocks[distinct] @ weights[1:] + blocks * weights[0]
        _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        if len(firsts) > MAX_STATES:
            raise too_large(f"it has over {MAX_STATES:,} states")
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(firsts) == count:
            break
        blocks, count = inverse.astype(np.uint64), len(firsts)
    # Numbering the blocks by their first states keeps the dead state at 0.
    merged, kept = firsts.argsort().argsort()[inverse].astype(np.int16), np.sort(firsts)
    if not merged[1]:
        raise PlanError(_PROBLEMS[5])
    return ByteAutomaton(merged[transitions[kept]], accepting[kept], int(merged[1]))
