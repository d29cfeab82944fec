"""Converts the turns of a conversation, as data sets store them, to chat messages."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.text.messages import Message

_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model"), "assistant"
)


def is_chat(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(turn, dict) for turn in value)


def is_sharegpt(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" not in turn and {"from", "value"} <= turn.keys()


def as_message(turn: dict[str, Any]) -> Message:
    """Convert a turn in ShareGPT's spelling, `from` and `value`. Any other stays as it is."""
    if not is_sharegpt(turn):
        return turn
    role = _SPEAKERS.get(speaker := str(turn["from"]).strip().lower(), speaker)
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError(
            f"a turn is from {reprlib.repr(turn['from'])}, which is no known speaker. Use human, "
            "gpt, system or tool."
        )
    return {"role": role, "content": turn["value"]}


def history_messages(turns: Any) -> list[Message]:
    """Read earlier turns, which some instruction sets list as pairs of question and answer."""
    if is_chat(turns):
        return list(map(as_message, turns))
    pairs: Any = turns if isinstance(turns, list | tuple) else [None]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history is not a list of [question, answer] pairs. Make it one.")
    roles = ("user", "assistant")
    return [{"role": roles[i], "content": pair[i]} for pair in pairs for i in (0, 1)]


def joined(system: Any, history: list[Message], messages: list[Message]) -> list[Message]:
    """Put the system prompt first, and then the history and the messages. Each may bring one."""
    openings = [] if system is None else [{"role": "system", "content": system}]
    turns: list[Message] = []
    for part in (history, messages):
        opening = int(bool(part) and part[0].get("role") == "system")
        openings, turns = openings + part[:opening], turns + part[opening:]
    if any(other.get("content") != openings[0].get("content") for other in openings):
        raise ValueError("its system differs from its first message. Remove one of them.")
    return openings[-1:] + turns


def without_answer(messages: Sequence[Any]) -> list[Any]:
    """Drop the assistant's messages from the end of a conversation, so that it is a prompt."""
    kept = list(messages)
    while len(kept) > 1 and isinstance(kept[-1], Mapping) and kept[-1].get("role") == "assistant":
        kept.pop()
    return kept
