"""A constraint's automaton over a model's tokens, in the form that the device reads.

A table with a column for every token would take gigabytes. But most tokens move the automaton alike, as
all short words do inside a string. Such tokens form a class, and the table has a column for each class.
"""

import dataclasses
import functools

import numpy as np

from jaxspec.cache_plan import MAX_TRANSITIONS
from jaxspec.constraints.byte_automaton import ByteAutomaton, too_large
from jaxspec.constraints.token_bytes import TokenBytes, token_bytes
from jaxspec.errors import PlanError
from jaxspec.text.tokenizer import Tokenizer

_NEVER, _STOP = 0, 1
"""The classes of the tokens that no state allows, and of the stop tokens."""


@dataclasses.dataclass(frozen=True, eq=False)
class TokenAutomaton:
    """A state allows the tokens that do not lead to state 0. After any of them, a match can still end."""

    classes: np.ndarray
    """`[vocab]`: each token's column."""
    transitions: np.ndarray
    """`[states, classes]`: the next state."""
    source: ByteAutomaton
    """The automaton over bytes, which has the same states."""


@functools.lru_cache(maxsize=32)
def token_automaton(
    automaton: ByteAutomaton,
    tokenizer: Tokenizer,
    vocab_size: int,
    stops: frozenset[int],
    banned: frozenset[int],
) -> TokenAutomaton:
    """Build the automaton in which `stops` may only follow a whole match, and `banned` never occur."""
    ends, effects = _token_effects(automaton, token_bytes(tokenizer, vocab_size))
    ends[list(stops)], ends[list(banned)] = _STOP, _NEVER
    used, classes = np.unique(ends, return_inverse=True)
    if (states := len(automaton.accepting)) * len(used) > MAX_TRANSITIONS:
        raise _too_many(states)
    effects[_STOP] = (np.arange(states) * automaton.accepting).astype(np.int16).tobytes()
    transitions = np.stack([np.frombuffer(effects[i], np.int16) for i in used], axis=1)
    can_end = _can_reach(automaton.accepting, transitions)
    return TokenAutomaton(classes.astype(np.int32), transitions * can_end[transitions], automaton)


def _too_many(states: int) -> PlanError:
    return too_large(
        f"its {states:,} states need over {MAX_TRANSITIONS:,} transitions for this vocabulary"
    )


def _token_effects(automaton: ByteAutomaton, tokens: TokenBytes) -> tuple[np.ndarray, list[bytes]]:
    """Return each token's index in a list of effects, each of which gives the next state for every state.

    All tokens are read together, a byte at a time. Those with the same effect so far share the work.
    """
    by_byte, states = np.ascontiguousarray(automaton.transitions.T), len(automaton.accepting)
    firsts: dict[bytes, int] = {}
    alike = np.array([firsts.setdefault(row.tobytes(), byte) for byte, row in enumerate(by_byte)])
    effects = [bytes(2 * states), b"", np.arange(states, dtype=np.int16).tobytes()]
    indices = {effect: index for index, effect in enumerate(effects)}

    @functools.cache
    def extended(pair: int) -> int:
        effect = by_byte[pair % 256].take(np.frombuffer(effects[pair // 256], np.int16)).tobytes()
        if effect not in indices:
            indices[effect] = len(effects)
            effects.append(effect)
            # This allows more than the table holds, since some effects are those of tokens' beginnings.
            if len(effects) * states > 4 * MAX_TRANSITIONS:
                raise _too_many(states)
        return indices[effect]

    ends = np.where(tokens.lengths > 0, 2, _NEVER)
    reading, position = np.flatnonzero(ends), 0
    while len(reading):
        following = alike[tokens.joined[tokens.starts[reading] + position]]
        pairs, inverse = np.unique(ends[reading] * 256 + following, return_inverse=True)
        ends[reading] = np.array([extended(pair) for pair in pairs.tolist()])[inverse]
        position += 1
        reading = reading[(tokens.lengths[reading] > position) & (ends[reading] != _NEVER)]
    return ends, effects


def _can_reach(goals: np.ndarray, transitions: np.ndarray) -> np.ndarray:
    """Mark the states from which some tokens lead to one of the `goals`."""
    leads_to = np.zeros((len(goals), len(goals)), bool)
    leads_to[transitions, np.arange(len(goals))[:, None]] = True
    reached = new = goals
    while new.any():
        new = leads_to[new].any(0) & ~reached
        reached = reached | new
    return reached
