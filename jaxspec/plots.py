"""Plots of the records from `jaxspec.sweep` and `jaxspec.trace_records`.

They need the `plots` extra, and use the current Matplotlib style.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxspec.errors import whole_number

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

__all__ = ["acceptance", "acceptance_by_position", "calibration", "speedup"]


def _checked(records: Any, source: str, *keys: str) -> list[Mapping[str, Any]]:
    """Return the records of the function `source` as a list, after checking that each has the `keys`."""
    rows = records.to_dict("records") if hasattr(records, "to_dict") else list(records)
    needed = set(keys)
    if not rows or not all(isinstance(row, Mapping) and needed <= row.keys() for row in rows):
        raise ValueError(
            f"Got no records of jaxspec.{source}. Pass its result, or a data frame of it."
        )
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
    rows = _checked(records, "sweep", "acceptance", *_SETTINGS)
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
    rows, lines = (
        _checked(records, "sweep", "speedup", *_SETTINGS),
        dict[str, list[tuple[int, float]]](),
    )
    for row, label in zip(rows, _labels(rows, by), strict=True):
        lines.setdefault(label, []).append((row[by], row["speedup"]))
    axes = axes or pyplot.subplots()[1]
    for label, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=label)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1)
    if by != "depth":
        axes.set_xscale("log", base=2)
    return _finish(axes, _AXES[by], "times the speed of plain decoding", (row[by] for row in rows))


def _reached(records: Any) -> list[Mapping[str, Any]]:
    """Keep the proposals whose parents were accepted, since the others never had a chance."""
    rows = _checked(records, "trace_records", "reached", "accepted", "draft_probability")
    if not (rows := [row for row in rows if row["reached"]]):
        raise ValueError("None of these proposals was reached. Pass records that include depth 1.")
    return rows


def _plot_rates(axes: Axes, x: np.ndarray, accepted: np.ndarray, bin_of: np.ndarray) -> None:
    """Plot the share of `accepted` in each bin against its mean `x`, with a 95% Wilson interval."""
    _, bins, count = np.unique(bin_of, return_inverse=True, return_counts=True)
    x, rate = (np.bincount(bins, values) / count for values in (x, accepted))
    z = 1.96**2 / count
    middle, half = rate + z / 2, np.sqrt(z * rate * (1 - rate) + z**2 / 4)
    (line,) = axes.plot(x, rate, marker="o", clip_on=False)
    axes.vlines(
        x, (middle - half) / (1 + z), (middle + half) / (1 + z), line.get_color(), alpha=0.4
    )
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set_ylim(0, 1)
    axes.grid(alpha=0.25)


def acceptance_by_position(records: Records, bins: int = 10, axes: Axes | None = None) -> Axes:
    """Plot how often the draft had the right token, against the position in the output.

    A position counts once, however many alternatives a tree offered there. The bars are 95% intervals.
    """
    hits: dict[tuple[int, int], bool] = {}
    for row in _reached(records):
        place = row["completion"], row["position"]
        hits[place] = hits.get(place, False) or row["accepted"]
    positions = np.array([position for _, position in hits])
    bin_of = (
        (positions - positions.min()) * whole_number("bins", bins, 1) // (np.ptp(positions) + 1)
    )
    axes = axes or pyplot.subplots()[1]
    _plot_rates(axes, positions, np.array(list(hits.values()), float), bin_of)
    axes.set(xlabel="position in the output", ylabel="positions at which a proposal was accepted")
    return axes


def calibration(records: Records, bins: int = 10, axes: Axes | None = None) -> Axes:
    """Plot how often a proposal was accepted, against the draft's probability for it.

    A calibrated draft follows the dashed diagonal. The bars are 95% intervals.
    """
    rows = [(row["draft_probability"], row["accepted"]) for row in _reached(records)]
    probabilities, accepted = np.array(rows, float).T
    if np.isnan(probabilities).any():
        raise ValueError(
            "These proposals have no draft_probability. Trace a draft that is a model."
        )
    bin_of = np.minimum(probabilities * whole_number("bins", bins, 1), bins - 1).astype(int)
    axes = axes or pyplot.subplots()[1]
    _plot_rates(axes, probabilities, accepted, bin_of)
    axes.plot([0, 1], [0, 1], color="gray", linestyle="--", linewidth=1)
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set(xlabel="the draft's probability", ylabel="proposals accepted", xlim=(0, 1))
    return axes
