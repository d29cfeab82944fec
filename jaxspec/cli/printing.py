"""Printing streamed output. On a terminal, accepted draft tokens have their own colour."""

import collections
import re
from collections.abc import Iterable

from jaxspec.engine.streaming import Piece

STYLES = {True: "bright_blue", False: "dark_orange"}
"""The colour of a span of text, by whether the draft proposed it. Notebooks use the same hues."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_pieces(pieces: Iterable[Piece], count: int, coloured: bool) -> bool:
    """Print the outputs of `count` prompts in order, and return whether any ended in an error.

    The current prompt's pieces are printed as they arrive, and those of later prompts are buffered.
    """
    from rich.console import COLOR_SYSTEMS, Console
    from rich.style import Style

    console = Console()
    waiting: dict[int, collections.deque[Piece]] = collections.defaultdict(collections.deque)
    current, begun, failed = 0, False, False

    def write(text: str, style: str | None = None) -> None:
        if console.is_terminal:  # keep a model's control characters from reaching the terminal
            text = _CONTROLS.sub("\ufffd", text.replace("\r", ""))
            if style and coloured and console.color_system and not console.no_color:
                color_system = COLOR_SYSTEMS[console.color_system]
                text = Style.parse(style).render(text, color_system=color_system)
        print(text, end="", flush=True)

    for arrived in pieces:
        waiting[arrived.index].append(arrived)
        while waiting[current]:
            piece = waiting[current].popleft()
            if count > 1 and not begun:
                write("\n" * (current > 0) + f"--- prompt {current} ---\n")
            begun = True
            for text, drafted in piece.spans:
                write(text, STYLES[drafted])
            if piece.completion is not None:
                broken = piece.completion.finish_reason == "error"
                write("\n[ended early: the logits turned non-finite]" * broken + "\n")
                current, begun, failed = current + 1, False, failed or broken
    return failed
