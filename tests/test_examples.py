import io
import itertools
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support import GOLDEN, TINY, bits, plain, prompt, tiny_target

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "own_draft.py"


def bigram_draft():
    return runpy.run_path(EXAMPLE)["BigramDraft"]()


def test_the_manual_shows_the_example_as_it_is():
    assert f"```python\n{EXAMPLE.read_text()}```" in (ROOT / "docs" / "own-draft.md").read_text()


def test_the_readmes_chart_has_the_performance_pages_times():
    rows = runpy.run_path(ROOT / "benchmarks" / "vllm_chart.py")["read_rows"]()
    chart = (ROOT / "docs" / "beside-vllm.svg").read_text("utf-8")
    drawn = re.findall(r">([\d.]+) / ([\d.]+)</text>", chart)
    assert drawn
    assert drawn == [(ours, theirs) for _, ours, theirs in rows]


@pytest.mark.slow
def test_the_bigram_draft_proposes_each_tokens_last_follower():
    target, ids = tiny_target(), prompt(40)
    out = plain(target, ids, 60, draft=bigram_draft(), trace=True)
    assert bits(out) == bits(plain(target, ids, 60))
    assert out.accepted_length > 1
    known = 1
    for round in out.rounds:
        text = ids + out.tokens[:known]
        follower, chain = dict(itertools.pairwise(text)), text[-1:]
        while len(chain) < 4 and chain[-1] in follower:
            chain.append(follower[chain[-1]])
        assert round.tokens == chain
        known += round.accepted + 1


def run_script(name, monkeypatch, capsys):
    pair = [str(GOLDEN / case) for case in ("target", "deepspec-dspark")]
    monkeypatch.setattr(sys, "argv", [name, *pair])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_scripts_that_jit_the_core_run(monkeypatch, capsys):
    assert run_script("jit_decode.py", monkeypatch, capsys).startswith("64 tokens in ")
    lines = run_script("jit_steps.py", monkeypatch, capsys).splitlines()
    assert [bool(re.fullmatch(r"[\d.]+ \[[0-3]( [0-3]){9}\]", line)) for line in lines] == [
        True
    ] * 3


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmarks_transformers_process_answers_for_each_batch(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    theirs = runpy.run_path(str(ROOT / "benchmarks" / "transformers_times.py"))["start"](
        TINY, 8, [1, 3]
    )
    work = [("step_ms", 1), ("step_ms", 3), ("prefill_seconds", 16)]
    assert None not in [theirs.measure(*each) for each in work]
    theirs.close()


def run_notebook(until=None):
    """The tour with new outputs, up to the heading `until`."""
    nbclient = pytest.importorskip("nbclient", reason="needs the `notebook` extra")
    notebook = pytest.importorskip("nbformat").read(ROOT / "examples" / "tour.ipynb", as_version=4)
    if until:
        first_lines = [cell.source.splitlines()[0] for cell in notebook.cells]
        del notebook.cells[first_lines.index(until) :]
    return nbclient.NotebookClient(notebook, timeout=None).execute()


@pytest.mark.hub
def test_the_notebook_runs_and_shows_its_pictures():
    assert_shows_its_pictures(run_notebook(until="## Tuning"), pictures=5, plots=2)


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_notebook_runs_through_tuning_and_training():
    assert_shows_its_pictures(run_notebook())


def test_the_notebook_is_stored_with_its_outputs():
    assert_shows_its_pictures(json.loads((ROOT / "examples" / "tour.ipynb").read_bytes()))


def assert_shows_its_pictures(notebook, pictures=6, plots=3):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", ())]
    assert any("depth=8 is out of bounds" in "".join(output.get("text", "")) for output in outputs)
    shown = [output["data"] for output in outputs if "data" in output]
    pages = ["".join(data.get("text/html", "")) for data in shown]
    assert sum("tex2jax_ignore" in page for page in pages) == pictures
    assert sum("image/png" in data for data in shown) == plots
    assert "True" in ["".join(data["text/plain"]) for data in shown]


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_chat_reuses_its_history(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Say yes{' please' * 40}.\nSay no.\n"))
    runpy.run_path(str(ROOT / "examples" / "chat.py"))
    assert re.findall(r"\[(\d+) of", capsys.readouterr().out) == ["0", "64"]


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_rollouts_are_scored_as_they_were_generated(capsys):
    runpy.run_path(str(ROOT / "examples" / "rollouts.py"))
    assert capsys.readouterr().out.count("scored as generated: True") == 2
