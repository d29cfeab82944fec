"""A program that compiles a regular expression to a deterministic automaton over bytes.

outlines-core's compiler has no limit on time or memory, and cannot be interrupted. So it runs in a process
of its own, which `byte_automaton.py` starts. The input is JSON. The output is 32-bit integers, a row for
each state: the next state after each byte, and then whether the state accepts. State 0 is dead, and
state 1 is the start. This file imports nothing of jaxspec, so that it starts quickly.
"""

import array
import json
import sys

import outlines_core

INVALID, TOO_LARGE, EMPTY = 3, 4, 5
"""Exit statuses."""
_END, _BEGIN = 256, 257


def main(regex: str, prefix: str, max_states: int, max_bytes: int) -> int:
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(
            resource.RLIMIT_DATA, (max_bytes if hard < 0 else min(max_bytes, hard), hard)
        )
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokens = {bytes([byte]): [byte] for byte in range(256)} | {b"\n\n": [_BEGIN]}
    vocabulary = outlines_core.Vocabulary(_END, tokens)
    try:  # This only checks the syntax, since the group below could hide unbalanced brackets.
        outlines_core.Index(f"\\x00|\\x00{regex}|", vocabulary)
    except ValueError as error:
        if "build DFA" in str(error):
            return INVALID
    try:
        # `\z` keeps an early match from hiding a longer one. The empty alternative keeps the compiler from
        # also searching at every later position, which takes exponential time. The two line breaks lead
        # past that alternative's match, to a place where `^` holds.
        index = outlines_core.Index(f"(?m)\\n\\n{prefix}(?:{regex})\\z|", vocabulary)
    except ValueError as error:
        return INVALID if "build DFA" in str(error) else EMPTY
    moves, accepting = index.get_transitions(), index.get_final_states()
    if len(moves) > max_states:
        return TOO_LARGE
    if (start := moves.get(index.get_initial_state(), {}).get(_BEGIN)) not in moves:
        return EMPTY
    numbers = {state: number for number, state in enumerate(dict.fromkeys([start, *moves]), 1)}
    table = array.array("i", [0]) * (257 * (len(numbers) + 1))
    for state, number in numbers.items():
        for byte, following in moves[state].items():
            if byte < _END:
                table[257 * number + byte] = numbers.get(following, 0)
        table[257 * number + _END] = state in accepting
    sys.stdout.buffer.write(table.tobytes())
    return 0


if __name__ == "__main__":
    sys.exit(main(**json.load(sys.stdin)))
