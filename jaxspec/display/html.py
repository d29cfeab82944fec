"""Renders a completion and a round's tree as HTML, for notebooks.

Text inherits the page's colour and fills are translucent, so the same HTML suits light and dark
themes. Everything that comes from a model or a user is escaped.
"""

from collections.abc import Sequence
from html import escape

BLUE, _ORANGE = "40,130,240", "240,140,20"
_DRAFTED = f"background:rgba({BLUE},.28)"
_FROM_TARGET = f"background:rgba({_ORANGE},.28);text-decoration:underline dotted"
NOTE_STYLE = "font:12px sans-serif;opacity:.85;margin:6px 0"
_BOX_WIDTH, _STEP_X, _STEP_Y, _LABEL_LENGTH = 92, 116, 27, 11


def _marked(text: str, drafted: bool, note: str = "") -> str:
    title = f' title="{escape(note)}"' if note else ""
    return f'<span{title} style="{_DRAFTED if drafted else _FROM_TARGET}">{escape(text)}</span>'


def html_block(*parts: str) -> str:
    # The classes keep MathJax from typesetting dollar signs in a model's text.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _legend(figures: str) -> str:
    key = f"{_marked('drafted', True)}&ensp;{_marked('from the target', False)}"
    return f'<div style="{NOTE_STYLE}">{key} &ensp;{escape(figures)}</div>'


def completion_html(spans: Sequence[tuple[str, bool, str]], figures: str) -> str:
    """Render `(text, drafted, note)` spans as coloured text, with the notes on hover and a caption."""
    text = "".join(_marked(*span) for span in spans)
    style = "font:13px/1.6 monospace;white-space:pre-wrap;overflow-wrap:anywhere"
    return html_block(f'<div style="{style}">{text}</div>', _legend(figures))


def _places(parents: Sequence[int]) -> list[tuple[int, int]]:
    """Lay out a tree, and return each node's column and row.

    The column is the node's depth. Every leaf has a row of its own, and a first child shares its
    parent's row.
    """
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
    """Shorten a token's text to fit its box, and make whitespace and control characters visible."""
    shown = text.replace(" ", "\u00b7").replace("\n", "\u21b5")
    shown = "".join(c if c.isprintable() else "\ufffd" for c in shown)
    return shown if len(shown) <= _LABEL_LENGTH else shown[: _LABEL_LENGTH - 1] + "\u2026"


def round_html(texts: list[str], notes: list[str], parents: list[int], path: list[int]) -> str:
    """Draw a round's tree as SVG, with the accepted `path` highlighted and each node's note on hover."""
    corners = [(1 + column * _STEP_X, 1 + row * _STEP_Y) for column, row in _places(parents)]
    shapes = []
    for node, ((x, y), text) in enumerate(zip(corners, texts, strict=True)):
        on_path, label = node in path, _label(text)
        colour = _ORANGE if node == 0 else BLUE if on_path else "128,128,128"
        line = f'stroke="rgb({colour})" stroke-width="{2 if on_path else 1}"'
        if node:
            left, top = corners[parents[node]]
            right = left + _BOX_WIDTH
            curve = f"M{right} {top + 10} C{x - 8} {top + 10} {right + 8} {y + 10} {x} {y + 10}"
            shapes.append(f'<path d="{curve}" fill="none" {line}/>')
        shapes.append(
            f"<g><title>{escape(notes[node])}</title>"
            f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="21" rx="5" {line} '
            f'fill="rgba({colour},{0.28 if on_path else 0.08})"/>'
            f'<text x="{x + _BOX_WIDTH / 2}" y="{y + 15}" text-anchor="middle" fill="currentColor" '
            f'opacity="{1 if on_path else 0.7}">{escape(label)}</text></g>'
        )
    width, height = max(x for x, _ in corners) + _BOX_WIDTH + 2, max(y for _, y in corners) + 23
    figures = f"{len(path) - 1} of {len(texts) - 1} proposed tokens accepted"
    frame = f'width="{width}" height="{height}" role="img" aria-label="{figures}"'
    svg = f'<svg {frame} style="font:12px monospace">{"".join(shapes)}</svg>'
    return html_block(f'<div style="overflow-x:auto">{svg}</div>', _legend(figures))
