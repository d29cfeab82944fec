"""Draw the README's chart from the tables that `beside_vllm.py` gave the performance page.

    python benchmarks/vllm_chart.py

It needs the `plots` extra, and no GPU. Run it whenever one of those tables changes.
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "jaxspec, ms", "vLLM, ms"
SETTINGS = (
    "One H200, random weights, greedy. Batch 1 and a prompt of 1,024 tokens, unless the row says otherwise.\n"
    "vLLM 0.26.0 with CUDA graphs, FlashAttention 3 where it chose that, Marlin for NVFP4, and no FlashInfer."
)
BLUE, GREY = "#2882f0", "#8c959f"


def read_rows():
    """Yield the label and both engines' times for each row of the tables that have both."""
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text("utf-8"), re.M):
        header, _, *lines = ([x.strip() for x in y.split("|")[1:-1]] for y in table.splitlines())
        if OURS in header and THEIRS in header:
            model = ""
            for row in (dict(zip(header, line, strict=True)) for line in lines):
                model = row["Model"] or model
                yield f"{model}: {row['Work'][0].lower()}{row['Work'][1:]}", row[OURS], row[THEIRS]


def draw(rows):
    figure = Figure(figsize=(9, 1.3 + 0.29 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [float(theirs) / float(ours) for _, ours, theirs in rows]
    colours = [BLUE if ratio > 1 else GREY for ratio in ratios]
    bars = axes.barh([label for label, *_ in rows], ratios, height=0.7, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="vLLM's time divided by jaxspec's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)

    times = axes.secondary_yaxis("right")
    times.set_yticks(range(len(rows)), [f"{ours} / {theirs}" for _, ours, theirs in rows])
    times.tick_params(right=False)
    times.spines["right"].set_visible(False)
    axes.text(1.02, 1.02, "jaxspec / vLLM, ms", transform=axes.transAxes)
    figure.suptitle("jaxspec is faster where the bar passes 1", fontweight="bold")
    figure.supxlabel(SETTINGS, fontsize=9)
    return figure


if __name__ == "__main__":
    # The text stays text, and the same tables give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxspec"}):
        figure = draw(list(read_rows()))
        figure.savefig(DOCS / "beside-vllm.svg", metadata={"Date": None, "Creator": None})
