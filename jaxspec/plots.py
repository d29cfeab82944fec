"""Plots of the records from `jaxspec.sweep`.

They need the `plots` extra, and use the current Matplotlib style.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

try:
    from matplotlib import pyplot, ticker
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError(
        'Plots need Matplotlib. In a clone of jaxspec: pip install ".[plots]"'
    ) from error

Records = Iterable[Mapping[str, Any]]

_AXES = {"depth": "depth", "nodes": "nodes", "batch": "batch", "context": "prompt tokens"}
_SETTINGS = ("device", "backend", "draft", "depth", "topk", "nodes", "batch", "context")

__all__ = ["acceptance", "speedup"]


def _checked(records: Any, figure: str) -> list[Mapping[str, Any]]:
    """Return the records as a list, after checking that each has the settings and `figure`."""
    rows = records.to_dict("records") if hasattr(records, "to_dict") else list(records)
    needed = {figure, *_SETTINGS}
    if not rows or not all(isinstance(row, Mapping) and needed <= row.keys() for row in rows):
        raise ValueError("Got no records of jaxspec.sweep. Pass its result, or a data frame of it.")
    return rows


def _labels(rows: Sequence[Mapping[str, Any]], axis: str | None = None) -> list[str]:
    """Make each record's legend label from the settings that vary, other than the x `axis`."""

    def settings(row: Mapping[str, Any]) -> dict[str, Any]:
        # A chain's nodes follow from its depth, so the two make one line along either axis.
        implied = {"depth" if axis == "nodes" else "nodes"} if row["topk"] == 1 else set()
        return {name: row[name] for name in _SETTINGS if name != axis and name not in implied}

    every = [settings(row) for row in rows]
    varied = {name for name in _SETTINGS if len({own.get(name) for own in every}) > 1}
    return [", ".join(f"{name} {x}" for name, x in own.items() if name in varied) for own in every]


def _finish(axes: Axes, x: str, y: str, ticks: Iterable[int]) -> Axes:
    axes.set(xlabel=x, ylabel=y)
    axes.set_xticks(sorted(set(ticks)))
    axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")
    return axes


def acceptance(records: Records, axes: Axes | None = None) -> Axes:
    """Plot, for each record, the share of rounds that accepted the draft token at each position."""
    rows = _checked(records, "acceptance")
    axes = axes or pyplot.subplots()[1]
    for row, label in zip(rows, _labels(rows), strict=True):
        axes.plot(range(1, row["depth"] + 1), row["acceptance"], marker="o", label=label)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    positions = range(1, max(row["depth"] for row in rows) + 1)
    return _finish(axes, "position in the proposal", "rounds that accepted it", positions)


def speedup(records: Records, by: str = "depth", axes: Axes | None = None) -> Axes:
    """Plot the speed-up over plain decoding against one setting.

    `by` is `"depth"`, `"nodes"`, `"batch"` or `"context"`. Each combination of the other settings
    gets a line of its own.
    """
    if by not in _AXES:
        raise ValueError(f"by={by!r} is unknown. Pass one of {tuple(_AXES)}.")
    rows, lines = _checked(records, "speedup"), dict[str, list[tuple[int, float]]]()
    for row, label in zip(rows, _labels(rows, by), strict=True):
        lines.setdefault(label, []).append((row[by], row["speedup"]))
    axes = axes or pyplot.subplots()[1]
    for label, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=label)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1)
    if by != "depth":
        axes.set_xscale("log", base=2)
    return _finish(axes, _AXES[by], "times the speed of plain decoding", (row[by] for row in rows))
