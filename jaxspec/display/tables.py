"""Byte counts and tables as plain text."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:.0f} B"


def format_table(rows: Sequence[Sequence[object]], align: str) -> str:
    """Lay out rows as plain text. `align` has a `<` (left) or a `>` (right) for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in cells)
