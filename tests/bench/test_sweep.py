import json

import matplotlib
import pytest

import jaxspec
from jaxspec import PlanError, Tree, plots
from tests.support import any_draft, prompt, scripted_chain, tiny_target, true_texts

matplotlib.use("agg")


@pytest.mark.slow
def test_a_sweep_gives_flat_records():
    target, prompts = tiny_target(), [prompt(9), prompt(21)]
    draft = scripted_chain(true_texts(target, prompts), 3, [3, 1])
    (record,) = jaxspec.sweep(target, draft, prompts, [Tree(3)], batches=[2], max_new_tokens=25)
    json.dumps(record)
    assert [record[name] for name in ("depth", "nodes", "batch", "context")] == [3, 4, 2, 15]
    assert record["acceptance"] == pytest.approx((1, 1 / 3, 1 / 3))  # 6 rounds of 4, and 12 of 2
    assert record["accepted_length"] == pytest.approx(48 / 18)
    assert record["speedup"] == pytest.approx(48 / 18 * record["plain_ms"] / record["round_ms"])


@pytest.mark.parametrize(
    ("trees", "message"), [([Tree(2), Tree(7)], "depth=7"), ([], "not empty"), (Tree(2), "a list")]
)
def test_a_bad_tree_stops_a_sweep_before_it_starts(trees, message, monkeypatch):
    monkeypatch.delattr("jaxspec.bench.sweep.time_plan")
    with pytest.raises(PlanError, match=message):
        jaxspec.sweep(tiny_target(), any_draft("dflash", tiny_target()), [[1]], trees)


def record(depth, topk, nodes, batch, speedup):
    fixed = {"device": "cpu", "backend": "xla", "draft": "DSpark", "context": 64}
    shape = {"depth": depth, "topk": topk, "nodes": nodes, "batch": batch}
    return fixed | shape | {"speedup": speedup, "acceptance": [0.8, 0.5, 0.2][:depth]}


def lines(axes):
    matplotlib.pyplot.close(axes.figure)
    return {
        line.get_label(): line.get_xydata().tolist() for line in axes.get_legend_handles_labels()[0]
    }


def test_plots_draw_a_line_for_each_other_setting():
    records = [
        record(3, 1, 4, 1, 1.5),
        record(2, 1, 3, 1, 1.2),
        record(3, 4, 16, 1, 2),
        record(3, 4, 8, 1, 1.8),
    ]
    assert lines(plots.speedup(records, "nodes")) == {
        "topk 1": [[3, 1.2], [4, 1.5]],
        "depth 3, topk 4": [[8, 1.8], [16, 2]],
    }
    assert lines(plots.speedup(records))["topk 1"] == [[2, 1.2], [3, 1.5]]
    assert lines(plots.acceptance(records[:2]))["depth 2"] == [[1, 0.8], [2, 0.5]]
    with pytest.raises(ValueError, match="by='topk' is unknown"):
        plots.speedup(records, "topk")
    with pytest.raises(ValueError, match="no records"):
        plots.acceptance([{"depth": 1}])
