"""How a completion, a round and a plan look in a notebook.

Text takes the page's colour and fills are translucent, so one picture suits light and dark themes.
Everything that comes from a model or a user is escaped.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from jaxspec.display import format_bytes, plan_title, plan_totals

if TYPE_CHECKING:
    from jaxspec.completion import Completion, Round
    from jaxspec.plan import Plan

_BLUE, _ORANGE = "40,130,240", "240,140,20"
_DRAFTED = f"background:rgba({_BLUE},.28)"
_SUPPLIED = f"background:rgba({_ORANGE},.28);text-decoration:underline dotted"
_NOTE = "font:12px sans-serif;opacity:.85;margin:6px 0"
_BOX, _STEP, _ROW, _LABEL = 92, 116, 27, 11


def _marked(text: str, drafted: bool) -> str:
    return f'<span style="{_DRAFTED if drafted else _SUPPLIED}">{escape(text)}</span>'


def _block(*parts: str) -> str:
    # The classes keep MathJax from typesetting dollar signs in a model's text.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _legend(figures: str) -> str:
    key = f"{_marked('drafted', True)}&ensp;{_marked('from the target', False)}"
    return f'<div style="{_NOTE}">{key} &ensp;{escape(figures)}</div>'


def completion_html(completion: Completion) -> str:
    text = "".join(_marked(*span) for span in completion.spans)
    style = "font:13px/1.6 monospace;white-space:pre-wrap;overflow-wrap:anywhere"
    figures = (
        f"{len(completion.tokens)} tokens in {completion.num_rounds} rounds, accepted length "
        f"{completion.accepted_length:.2f}, ended by {completion.finish_reason}"
    )
    return _block(f'<div style="{style}">{text}</div>', _legend(figures))


def _places(parents: Sequence[int]) -> list[tuple[int, int]]:
    """Each node's column and row. A first child stands level with its parent."""
    leaves = [0] * len(parents)
    for node in reversed(range(len(parents))):
        leaves[node] = leaves[node] or 1
        if node:
            leaves[parents[node]] += leaves[node]
    places, next_row = [(0, 0)], [0]
    for node, parent in enumerate(parents[1:], 1):
        places.append((places[parent][0] + 1, next_row[parent]))
        next_row.append(next_row[parent])
        next_row[parent] += leaves[node]
    return places


def _label(text: str) -> str:
    shown = text.replace(" ", "\u00b7").replace("\n", "\u21b5")
    shown = "".join(c if c.isprintable() else "\ufffd" for c in shown)
    return shown if len(shown) <= _LABEL else shown[: _LABEL - 1] + "\u2026"


def round_html(round: Round) -> str:
    corners = [(1 + column * _STEP, 1 + row * _ROW) for column, row in _places(round.parents)]
    shapes = []
    for node, ((x, y), text) in enumerate(zip(corners, round.texts, strict=True)):
        kept, label = node in round.path, _label(text)
        colour = _ORANGE if node == 0 else _BLUE if kept else "128,128,128"
        line = f'stroke="rgb({colour})" stroke-width="{2 if kept else 1}"'
        if node:
            left, top = corners[round.parents[node]]
            curve = f"M{left + _BOX} {top + 10} C{x - 8} {top + 10} {left + _BOX + 8} {y + 10} {x} {y + 10}"
            shapes.append(f'<path d="{curve}" fill="none" {line}/>')
        shapes.append(
            f"<g><title>{escape(repr(text))}, id {round.tokens[node]}</title>"
            f'<rect x="{x}" y="{y}" width="{_BOX}" height="21" rx="5" {line} '
            f'fill="rgba({colour},{0.28 if kept else 0.08})"/>'
            f'<text x="{x + _BOX / 2}" y="{y + 15}" text-anchor="middle" fill="currentColor" '
            f'opacity="{1 if kept else 0.7}">{escape(label)}</text></g>'
        )
    width, height = (
        max(axis) + extra
        for axis, extra in zip(zip(*corners, strict=True), (_BOX + 2, 23), strict=True)
    )
    figures = f"{round.accepted} of {len(round.tokens) - 1} proposed tokens accepted"
    frame = f'width="{width}" height="{height}" role="img" aria-label="{figures}"'
    svg = f'<svg {frame} style="font:12px monospace">{"".join(shapes)}</svg>'
    return _block(f'<div style="overflow-x:auto">{svg}</div>', _legend(figures))


def _table(rows: Sequence[Sequence[str]], numeric: int) -> str:
    """Cells are HTML already. Column `numeric` is aligned to the right."""

    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("right" if index == numeric else "left" for index in range(len(row)))
        cells = (
            f'<{tag} style="text-align:{side};padding:1px 8px">{cell}</{tag}>'
            for side, cell in zip(sides, row, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = line("th", rows[0]) + "".join(line("td", row) for row in rows[1:])
    style = "font:12px monospace;color:inherit;border-collapse:collapse;white-space:nowrap"
    return f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>'


def plan_html(plan: Plan) -> str:
    buffers = sorted(
        ((n, b) for n, b in plan.buffers.items() if b.bytes), key=lambda x: -x[1].bytes
    )
    rows = [("buffer", "shape", "bytes", "", "formula")]
    for name, b in buffers:
        width = max(1, round(120 * b.bytes / buffers[0][1].bytes))
        bar = f'<div style="width:{width}px;height:10px;background:rgb({_BLUE})"></div>'
        rows.append(
            (
                escape(name),
                f"{b.dtype}{list(b.shape)}",
                format_bytes(b.bytes),
                bar,
                escape(b.formula),
            )
        )
    sizes = [(name, f"{size.value:,}", escape(size.formula)) for name, size in plan.sizes.items()]
    return _block(
        f'<div style="{_NOTE}"><b>{escape(plan_title(plan))}</b><br>{plan_totals(plan)}</div>',
        _table(rows, numeric=2),
        f'<details><summary style="{_NOTE}">Sizes</summary>',
        _table([("size", "value", "formula"), *sizes], numeric=1),
        "</details>",
    )
