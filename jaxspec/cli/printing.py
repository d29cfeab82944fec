"""Streamed output on standard output, coloured as in a notebook where that is a terminal."""

import collections
import re
from collections.abc import Iterable

from jaxspec.streaming import Piece

STYLES = {True: "bright_blue", False: "dark_orange"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_pieces(pieces: Iterable[Piece], count: int, coloured: bool) -> bool:
    """Print each prompt's output in turn, as soon as it is due. Returns whether any ended in an error."""
    from rich.console import Console

    console = Console()
    waiting: dict[int, collections.deque[Piece]] = collections.defaultdict(collections.deque)
    due, begun, failed = 0, False, False

    def write(text: str, style: str | None = None) -> None:
        if not console.is_terminal:
            print(text, end="", flush=True)
            return
        shown = _CONTROLS.sub("\ufffd", text)  # a model's text must not steer the terminal
        console.out(shown, end="", style=style if coloured else None, highlight=False)

    for arrived in pieces:
        waiting[arrived.index].append(arrived)
        while waiting[due]:
            piece = waiting[due].popleft()
            if count > 1 and not begun:
                write("\n" * (due > 0) + f"--- prompt {due} ---\n")
            begun = True
            for text, drafted in piece.spans:
                write(text, STYLES[drafted])
            if piece.completion is not None:
                broken = piece.completion.finish_reason == "error"
                write("\n[ended early: the logits turned non-finite]" * broken + "\n")
                due, begun, failed = due + 1, False, failed or broken
    return failed
