"""What a release wrote opens, resumes and repeats. `freeze.py` wrote the folder, with that release."""

import dataclasses
import functools
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec
from tests.release import calls
from tests.support import slow

RELEASE = Path(__file__).parent / "55e30f1"
TOKENS = json.loads((RELEASE / "tokens.json").read_text())


pytestmark = pytest.mark.filterwarnings("ignore:.*not in every other engine")


@functools.cache
def pair(name="target"):
    target = jaxspec.load_target(RELEASE / name)
    return target, jaxspec.load_draft(RELEASE / {"target": "draft", "hybrid": "mtp"}[name], target)


def record(folder):
    return json.loads((folder / "training.json").read_text())


def assert_close_weights(folder, released):
    """Not bit for bit, since another processor or jax sums in another order."""
    ours, theirs = (load_file(f / "model.safetensors") for f in (folder, released))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("name", [n if "filters" in n else slow(n) for n in TOKENS])
def test_saved_models_repeat_the_released_tokens_and_proposals(name):
    target, case = name.split(", ")
    for ours, released in zip(calls.decode(*pair(target), case), TOKENS[name], strict=True):
        assert ours == released | {"logprobs": pytest.approx(released["logprobs"], abs=1e-4)}


@pytest.mark.parametrize("run", calls.RUNS)
def test_a_finished_run_is_loaded_and_not_repeated(tmp_path, run):
    released = RELEASE / f"finished-{run}"
    shutil.copytree(released, tmp_path, dirs_exist_ok=True)
    draft = calls.train(pair()[0], tmp_path, run)
    assert draft.spec == jaxspec.load_draft(released, pair()[0]).spec
    for name in ("training.json", "config.json", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (released / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("run", calls.RUNS)
def test_an_interrupted_run_resumes_to_the_released_weights(tmp_path, run):
    shutil.copytree(RELEASE / f"interrupted-{run}", tmp_path, dirs_exist_ok=True)
    before = record(tmp_path)["history"]
    calls.train(pair()[0], tmp_path, run)
    assert record(tmp_path)["history"][:-1] == before
    assert_close_weights(tmp_path, RELEASE / f"finished-{run}")


@pytest.mark.slow
@pytest.mark.parametrize("run", calls.RUNS)
def test_a_new_run_repeats_the_released_one(tmp_path, run, monkeypatch):
    if "eagle3" in run:  # from version 2 on, a new EAGLE-3 has other norms
        monkeypatch.setattr("jaxspec.training.run_folder.VERSION", 1)
    calls.train(pair()[0], tmp_path, run)
    released = RELEASE / f"finished-{run}"
    assert record(tmp_path)["settings"].items() >= record(released)["settings"].items()
    ours, theirs = ((f / "state/conversations.bin").read_bytes() for f in (tmp_path, released))
    assert ours == theirs
    ours, theirs = (jaxspec.load_draft(f, pair()[0]).config for f in (tmp_path, released))
    assert ours == theirs
    assert_close_weights(tmp_path, released)


def test_pickled_results_open():
    results = pickle.loads((RELEASE / "results.pickle").read_bytes())
    completion, pieces = results["completion"], results["pieces"]
    assert isinstance(completion, jaxspec.Completion)
    assert [token for piece in pieces for token in piece.tokens] == completion.tokens
    assert "".join(span.text for piece in pieces for span in piece.spans) == completion.text
    assert completion.timings.decode > 0
    assert "<svg" in completion.rounds[0]._repr_html_()
    assert pickle.loads(pickle.dumps(completion)) == completion == pieces[-1].completion
    assert results["settings"][:2] == [jaxspec.Tree(3, 2, 6), jaxspec.Sampling(top_p=0.5)]
    assert dataclasses.replace(results["settings"][2], layers=1).taps == (1,)


@pytest.mark.slow
def test_pickled_results_equal_new_ones():
    released, ours = pickle.loads((RELEASE / "results.pickle").read_bytes()), calls.results(*pair())
    close = pytest.approx(released["completion"].logprobs, abs=1e-4)
    text = " " + released["completion"].text  # the release lost the space after the prompt
    assert (
        dataclasses.replace(released["completion"], logprobs=close, text=text) == ours["completion"]
    )
    assert released["round"] == ours["round"]
    for name, size in released["sizes"].items():
        assert ours["sizes"][name].value == size.value
    for name, buffer in released["buffers"].items():
        assert ours["buffers"][name].shape == buffer.shape
