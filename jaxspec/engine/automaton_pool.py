"""Decides which constraints' automata the store holds. Sequences with the same one share it."""

import collections
from collections.abc import Callable

from jaxspec.constraints.token_automaton import TokenAutomaton


class AutomatonPool:
    """An automaton stays in the store after its last user, until its room is needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.indices: dict[TokenAutomaton, int] = {}
        """The automata in the store, the least recently taken first."""
        self._users = collections.Counter[TokenAutomaton]()

    def take(self, automaton: TokenAutomaton, write: Callable[[int, TokenAutomaton], None]) -> bool:
        """Count one more user of an automaton, or return False if others' automata fill the store.

        If it is not in the store yet, `write` copies it to an index there.
        """
        if (index := self.indices.pop(automaton, None)) is None:
            if (index := len(self.indices)) == self._size:
                if (unused := next((x for x in self.indices if not self._users[x]), None)) is None:
                    return False
                index = self.indices.pop(unused)
                del self._users[unused]
            write(index, automaton)
        self.indices[automaton] = index
        self._users[automaton] += 1
        return True

    def release(self, automaton: TokenAutomaton) -> None:
        self._users[automaton] -= 1
