"""Streamed output on standard output, coloured as in a notebook where that is a terminal."""

import collections
import re
from collections.abc import Iterable

from jaxspec.engine.streaming import Piece

STYLES = {True: "bright_blue", False: "dark_orange"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_pieces(pieces: Iterable[Piece], count: int, coloured: bool) -> bool:
    """Print each prompt's output in turn, as soon as it is due. Returns whether any ended in an error."""
    from rich.console import COLOR_SYSTEMS, Console
    from rich.style import Style

    console = Console()
    waiting: dict[int, collections.deque[Piece]] = collections.defaultdict(collections.deque)
    due, begun, failed = 0, False, False

    def write(text: str, style: str | None = None) -> None:
        if console.is_terminal:  # a model's text must not steer the terminal
            text = _CONTROLS.sub("\ufffd", text.replace("\r", ""))
            if style and coloured and console.color_system and not console.no_color:
                text = Style.parse(style).render(
                    text, color_system=COLOR_SYSTEMS[console.color_system]
                )
        print(text, end="", flush=True)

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
