"""A plan's sizes and buffers, as text and as a notebook table."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from jaxspec.display.html import BLUE, NOTE_STYLE, html_block
from jaxspec.display.tables import format_bytes, format_table

Sizes = Mapping[str, tuple[int, str]]
"""Each size's value and formula."""
Buffers = Mapping[str, Any]
"""Each buffer, with the attributes `shape`, `dtype`, `bytes` and `formula`."""


def _buffer_rows(buffers: Buffers) -> list[tuple[str, str, str, str]]:
    return [
        (name, f"{b.dtype}{list(b.shape)}", format_bytes(b.bytes), b.formula)
        for name, b in buffers.items()
        if b.bytes
    ]


def plan_text(title: str, sizes: Sizes, buffers: Buffers, totals: str) -> str:
    size_rows = [("size", "value", "formula"), *((name, *size) for name, size in sizes.items())]
    buffer_rows = [("buffer", "shape", "bytes", "formula"), *_buffer_rows(buffers)]
    tables = format_table(size_rows, "<><"), format_table(buffer_rows, "<<><")
    return "\n\n".join([title, *tables, totals])


def _table(rows: Sequence[Sequence[str]], numeric: int) -> str:
    """Build a table from cells of HTML. Row 0 is the header, and column `numeric` aligns right."""

    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("right" if index == numeric else "left" for index in range(len(row)))
        tags = (f'<{tag} style="text-align:{side};padding:1px 8px">' for side in sides)
        cells = (f"{opening}{cell}</{tag}>" for opening, cell in zip(tags, row, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    body = line("th", rows[0]) + "".join(line("td", row) for row in rows[1:])
    style = "font:12px monospace;color:inherit;border-collapse:collapse;white-space:nowrap"
    return f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>'


def plan_html(title: str, sizes: Sizes, buffers: Buffers, totals: str) -> str:
    """Render the buffers as a table with size bars, largest first, above a foldout of the sizes."""
    ordered = sorted(_buffer_rows(buffers), key=lambda row: -buffers[row[0]].bytes)
    rows, largest = [("buffer", "shape", "bytes", "", "formula")], buffers[ordered[0][0]].bytes
    for name, shape, size, formula in ordered:
        width = max(1, round(120 * buffers[name].bytes / largest))
        bar = f'<div style="width:{width}px;height:10px;background:rgb({BLUE})"></div>'
        rows.append((escape(name), shape, size, bar, escape(formula)))
    size_rows = [(name, f"{value:,}", escape(formula)) for name, (value, formula) in sizes.items()]
    return html_block(
        f'<div style="{NOTE_STYLE}"><b>{escape(title)}</b><br>{totals}</div>',
        _table(rows, numeric=2),
        f'<details><summary style="{NOTE_STYLE}">Sizes</summary>',
        _table([("size", "value", "formula"), *size_rows], numeric=1),
        "</details>",
    )
