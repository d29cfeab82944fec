"""Whole runs: what they learn, how they resume, and what they refuse."""

import dataclasses
import errno
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import filelock
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec
from jaxspec import CheckpointError, PlanError, Recipe, Sampling, Tree
from jaxspec.bench.timing import mean_accepted_length
from jaxspec.cli import main
from jaxspec.errors import TrainingError
from jaxspec.layers.params import named_tensors, with_tensors
from jaxspec.loading.config import Config
from jaxspec.loading.formats.drafts import detect_format
from jaxspec.training import learner, run_folder, schedule
from jaxspec.training.data.corpus import Corpus, read_texts
from jaxspec.training.init import complete_recipe, init_draft
from tests.support import (
    GOLDEN,
    add_tokenizer,
    any_draft,
    edit_json,
    exhaustive,
    golden_copy,
    golden_target,
    prompt,
    slow,
    tiny_target,
)

PROMPTS = [prompt(3, seed) for seed in range(200)]
RECIPE = Recipe(batch=16, length=32, held_out=16, learning_rate=0.01)
OPTIONS = {"prompts": PROMPTS, "sampling": Sampling(temperature=0), "progress": False}
SHAPES = {
    "dspark": {"layers": 1, "block_size": 4, "anchors": 8},
    "dflash": {"layers": 1, "block_size": 4, "anchors": 8},
    "eagle3": {"unroll": 3},
}


@functools.cache
def target():
    """With far weaker attention than a random model's, whose text is too chaotic to learn quickly."""
    model = tiny_target(dtype="float32")
    return with_tensors(model, {n: x / 32 for n, x in named_tensors(model) if "o_proj" in n})


def train(folder, kind="dspark", changes=(), **options):
    recipe = dataclasses.replace(RECIPE, **SHAPES[kind] | dict(changes))
    options = OPTIONS | {"draft": kind, "recipe": recipe, "steps": 150} | options
    return jaxspec.train_draft(target(), folder, **options)


def record(folder):
    return json.loads((folder / "training.json").read_text())


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dspark", {}),
        exhaustive("dflash", {}),
        exhaustive("eagle3", {}),
        exhaustive("dspark", {"vocab_size": 48}),
        slow("eagle3", {"vocab_size": 48}),
    ],
)
def test_training_raises_the_accepted_length_that_decoding_reaches(
    tmp_path, finished, kind, changes
):
    folder = finished if (kind, changes) == ("dspark", {}) else tmp_path
    draft = train(folder, kind, changes)
    first, *_, last = record(folder)["history"]
    assert first["accepted_length"] < 1.2
    assert last["accepted_length"] > 1.8
    held_out = read_texts(Corpus(folder / "state" / "conversations.bin", 32, 64), range(16)).tokens
    options = {"draft": draft, "tree": Tree(), "max_new_tokens": 29}
    completions = jaxspec.generate(target(), held_out[:, :3], **options)
    assert [c.tokens for c in completions] == held_out[:, 3:].tolist()
    assert mean_accepted_length(completions) == pytest.approx(last["accepted_length"])


@pytest.mark.parametrize(
    ("kind", "vocab_size", "writer", "layout"),
    [
        ("dspark", None, "deepspec", "next-token"),
        ("dflash", None, "z-lab", "in-place"),
        ("eagle3", None, "speculators", None),
        ("dspark", 64, "speculators", "next-token"),
        ("dflash", 64, "speculators", "in-place"),
    ],
)
def test_a_new_draft_states_its_format_in_published_keys(kind, vocab_size, writer, layout):
    recipe = complete_recipe(Recipe(vocab_size=vocab_size), kind, golden_target())
    draft = init_draft(kind, recipe, golden_target(), np.arange(96))
    config = draft.config.meta.config
    assert detect_format(Config(config, "")).writer == writer
    assert (draft.spec.layout, draft.spec.taps) == (layout, recipe.taps)
    case = {"deepspec": "specforge", "z-lab": "zlab"}.get(writer, writer)
    published = json.loads((GOLDEN / f"{case}-{kind}" / "config.json").read_text())
    assert config["architectures"] == published["architectures"]
    assert config.keys() - published.keys() <= {"rope_parameters", "sample_from_anchor"}
    if vocab_size:
        np.testing.assert_array_equal(draft.vocabulary.own_head[...], golden_target().head[32:])


class Killed(BaseException):
    pass


def kill_at(monkeypatch, owner, name, call, after=False):
    """Raise from the `call`-th call of a function, before or after it runs."""
    real, calls = getattr(owner, name), []

    def wrapper(*arguments, **options):
        calls.append(None)
        if len(calls) == call and not after:
            raise Killed
        result = real(*arguments, **options)
        if len(calls) == call:
            raise Killed
        return result

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.slow
def test_a_run_that_is_interrupted_again_and_again_ends_with_the_same_weights(tmp_path, finished):
    for owner, name, call, after in (
        (Corpus, "append", 5, False),
        (learner.Learner, "update", 7, True),
        (run_folder, "save_arrays", 3, True),
    ):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
            kill_at(patch, owner, name, call, after)
            train(tmp_path, save_seconds=0)
        with pytest.raises(CheckpointError, match="has not finished"):
            jaxspec.load_draft(tmp_path, target())
    assert sorted(p.name for p in tmp_path.glob("state/step-*")) == ["step-8", "step-9"]
    (tmp_path / "state" / "step-10.orbax-checkpoint-tmp").mkdir()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        kill_at(patch, sys.modules[jaxspec.train_draft.__module__], "export_draft", 1)
        train(tmp_path)
    train(tmp_path)
    assert weights(tmp_path) == weights(finished)
    assert [p.name for p in tmp_path.glob("state/step-*")] == ["step-150"]
    ours, theirs = (
        [e["accepted_length"] for e in record(f)["history"]] for f in (tmp_path, finished)
    )
    assert (ours[0], ours[-1]) == (theirs[0], theirs[-1])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_muon_learns_and_resumes_with_the_same_weights(tmp_path):
    options = {"changes": {"optimiser": "muon"}, "steps": 60}
    train(tmp_path / "whole", **options)
    first, *_, last = (e["accepted_length"] for e in record(tmp_path / "whole")["history"])
    assert last > 1.5 * first
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        kill_at(patch, learner.Learner, "update", 4)
        train(tmp_path / "broken", save_seconds=0, **options)
    with pytest.raises(CheckpointError, match="optimiser=muon, not adam"):
        train(tmp_path / "broken", steps=60)
    train(tmp_path / "broken", **options)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_an_unknown_optimiser_is_refused():
    with pytest.raises(jaxspec.PlanError, match="optimiser='sgd' is unknown"):
        Recipe(optimiser="sgd")


@pytest.mark.slow
def test_a_process_that_is_killed_resumes(tmp_path, finished, monkeypatch):
    # XLA's number of threads, and so the order of its sums, can follow the number of devices.
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(len(jax.devices("cpu"))))
    code = (
        "import sys; from tests.training.test_runs import train; train(sys.argv[1], save_seconds=0)"
    )
    for pattern in ("conversations.bin", "step-*tmp*", "step-1?"):
        with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=GOLDEN.parents[1]) as run:
            while run.poll() is None and not any((tmp_path / "state").glob(pattern)):
                time.sleep(0.002)
            run.kill()
        assert run.returncode == -signal.SIGKILL
    train(tmp_path)
    assert weights(tmp_path) == weights(finished)


@pytest.mark.slow
def test_microbatches_add_up_to_the_whole_batch(tmp_path, finished, monkeypatch):
    monkeypatch.setattr(learner, "_microbatch_size", lambda *_: 4)
    train(tmp_path)
    ours, theirs = (record(folder)["history"][1] for folder in (tmp_path, finished))
    for name in ("loss", "gradient_norm", "accepted_length"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepspec-dspark-rnn", exhaustive("safeailab-eagle3")])
def test_fine_tuning_keeps_the_format_the_embedding_and_the_head(tmp_path, case):
    draft = jaxspec.load_draft(GOLDEN / case, golden_target())
    before = {name: np.array(x) for name, x in named_tensors(draft)}
    options = OPTIONS | {
        "draft": draft,
        "steps": 60,
        "recipe": dataclasses.replace(RECIPE, batch=4),
    }
    tuned = jaxspec.train_draft(golden_target(), tmp_path, **options)
    ours, theirs = (load_file(f / "model.safetensors") for f in (tmp_path, GOLDEN / case))
    same = {name for name in ours | theirs if np.array_equal(ours[name], theirs[name])}
    assert same == theirs.keys() & {"embed_tokens.weight", "lm_head.weight", "d2t", "t2d"}
    assert all(np.array_equal(x, before[name]) for name, x in named_tensors(draft))
    history = record(tmp_path)["history"]
    assert history[-1]["loss"] < history[1]["loss"]
    held_out = read_texts(
        Corpus(tmp_path / "state" / "conversations.bin", 32, 96), range(16)
    ).tokens
    out = jaxspec.generate(
        golden_target(), held_out[:, :3], draft=tuned, tree=Tree(), max_new_tokens=29
    )
    assert mean_accepted_length(out) == pytest.approx(history[-1]["accepted_length"])


@pytest.mark.slow
def test_a_time_budget_ends_both_phases_and_the_schedule(tmp_path, monkeypatch):
    """On a clock that goes on a second whenever it is read, with the same work between its reads."""
    monkeypatch.setattr("jaxspec.engine.scheduler._steps", lambda _, __, most: most)
    ticks = iter(range(10**6))
    monkeypatch.setattr(schedule, "time", type("Time", (), {"monotonic": ticks.__next__}))
    with pytest.raises(TrainingError, match=r"minutes=0\.1 ran out"):
        train(tmp_path, steps=None, minutes=0.1, conversations=10**6)
    options = {"steps": None, "conversations": 10**6}
    with pytest.warns(UserWarning, match="of the 1,000,000 conversations"):  # noqa: PT031
        kill_at(monkeypatch, learner.Learner, "update", 4)
        with pytest.raises(Killed):
            train(tmp_path, minutes=12, save_seconds=0, **options)
        with pytest.raises(TrainingError, match="ran out before the schedule could end, at step 3"):
            train(tmp_path, minutes=1, **options)
        train(tmp_path, minutes=12, **options)
    train(tmp_path, **options)  # without minutes, the run's own hold
    run = record(tmp_path)
    assert 252 <= run["writing_seconds"] < 262
    assert 690 < run["seconds"] <= 720 + 5
    assert run["history"][-1]["done"] == 1


def test_the_schedule_fits_steps_or_time():
    def run(steps, seconds):
        shares = [0.0]
        while shares[-1] < 1:
            step = len(shares)
            shares.append(schedule.advance(shares[-1], step, steps, 1, seconds - step + 1))
        return shares

    assert run(7, 1000) == [step / 7 for step in range(8)]
    np.testing.assert_allclose(run(1000, 50), np.linspace(0, 1, 51))
    factors = [schedule.rate_factor(done) for done in (0.01, 0.04, 0.52, 1)]
    np.testing.assert_allclose(factors, [0.25, 1, 0.5, 0], atol=1e-12)


def test_nothing_is_overwritten_unasked(tmp_path, finished, monkeypatch):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    for options, message in (
        ({"steps": 9}, "steps=150, not 9"),
        ({"prompts": PROMPTS[1:]}, "other prompts"),
        ({"changes": {"layers": 2}}, "layers=1, not 2"),
        ({"minutes": 60}, "has finished"),
    ):
        with pytest.raises(CheckpointError, match=f"{message}.*overwrite=True"):
            train(folder, **options)
    with pytest.raises(CheckpointError, match="another target"):
        jaxspec.train_draft(
            tiny_target(1, dtype="float32"), folder, steps=150, recipe=RECIPE, **OPTIONS
        )
    with pytest.raises(CheckpointError, match="holds run, and no training run"):
        train(tmp_path, overwrite=True)
    with (
        filelock.FileLock(folder / ".lock"),
        pytest.raises(CheckpointError, match="Another process"),
    ):
        train(folder, overwrite=True)
    assert record(folder) == record(finished)
    kill_at(monkeypatch, Corpus, "append", 1)
    with pytest.raises(Killed):
        train(folder, steps=9, overwrite=True)
    assert record(folder)["settings"]["steps"] == 9
    assert not list(folder.glob("state/step-*"))
    assert (weights(folder), (folder / "notes.txt").read_text()) == (weights(finished), "mine")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version=3 is newer"),
        ({"history": 3}, "history=3 is damaged"),
        ({"finished": False, "conversations": 9999}, "wrote 9999 conversations"),
    ],
)
def test_a_damaged_run_is_refused(tmp_path, finished, changes, message):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "training.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        train(tmp_path)


@pytest.mark.slow
def test_the_default_path_needs_no_data_and_runs_in_bfloat16(tmp_path):
    folder = add_tokenizer(golden_copy(tmp_path, "target", num_hidden_layers=1))
    model = jaxspec.load_target(folder, "bfloat16", weights="random")
    recipe = dataclasses.replace(RECIPE, **SHAPES["dspark"])
    draft = jaxspec.train_draft(model, tmp_path / "run", steps=60, recipe=recipe)
    run = record(tmp_path / "run")
    assert run["conversations"] == 16 + 60 * 16 // 4
    assert run["history"][-1]["loss"] < run["history"][1]["loss"]
    assert {x.dtype.name for _, x in named_tensors(draft)} == {"bfloat16"}


@pytest.mark.slow
def test_a_diverging_run_stops_with_its_cause(tmp_path):
    with pytest.raises(PlanError, match=r"non-finite at step \d+.*learning_rate") as raised:
        train(tmp_path, changes={"learning_rate": 1e37})
    assert raised.type is TrainingError
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "eagle"}, "draft='eagle' cannot be trained"),
        ({"draft": lambda: any_draft("dflash2", target())}, "The DFlash2 draft cannot be trained"),
        ({"draft": lambda: any_draft("dspark", target())}, "layers=1 does not apply"),
        ({"draft": "eagle3"}, "layers=1 does not apply"),
        ({"changes": {"unroll": 3}}, "unroll=3 does not apply"),
        ({"changes": {"length": 257}}, "length=257.*256"),
        ({"changes": {"vocab_size": 65}}, "vocab_size=65.*64"),
        ({"changes": {"taps": [0, 3]}}, "from 0 to 2"),
        ({"changes": {"batch": 0}}, "batch=0"),
        ({"changes": {"learning_rate": float("nan")}}, "learning_rate=nan"),
        ({"changes": {"intermediate_size": 10**11}}, "does not fit"),
        (
            {"changes": {"batch": 4096, "length": 256, "taps": [1] * 10**4}},
            "two batches of features",
        ),
        ({"template_variables": 3}, "Pass a dict"),
        ({"minutes": 0}, "minutes=0"),
        ({"steps": 1.5}, "steps=1.5"),
        ({"prompts": None}, "no tokenizer.json"),
        ({"prompts": [[1], [1]]}, "two different prompts"),
        ({"prompts": "missing.txt"}, "missing.txt cannot be read"),
        ({"sampling": Sampling(presence_penalty=1)}, "take only temperature"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, options, message):
    options = {name: x() if callable(x) else x for name, x in options.items()}
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_a_target_of_ones_own_is_refused_with_the_true_cause(tmp_path):
    class Mine:
        spec = target().spec

    with pytest.raises(PlanError, match=r"is a Mine, and .* only for a model from load_target"):
        jaxspec.train_draft(Mine(), tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_cannot_be_written_gives_one_error(tmp_path, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(CheckpointError, match=f"cannot be written: {os.strerror(code)}"):
        train(tmp_path)


@pytest.mark.slow
def test_a_run_of_format_1_resumes(tmp_path):
    shutil.copytree(GOLDEN.parent / "formats" / "training-1", tmp_path, dirs_exist_ok=True)
    before = record(tmp_path)["history"]
    draft = train_on_the_golden_target(tmp_path)
    assert record(tmp_path)["history"][:-1] == before
    assert [p.name for p in tmp_path.glob("state/step-*")] == ["step-8"]
    assert draft.spec.name == "DSpark"


def train_on_the_golden_target(folder, **options):
    """The run in `formats/training-1` was interrupted after five of these steps."""
    recipe = Recipe(
        layers=1, intermediate_size=8, markov_rank=2, taps=[4], batch=2, length=12, anchors=4
    )
    prompts = [[1, token] for token in range(5, 15)]
    return jaxspec.train_draft(
        golden_target(), folder, prompts=prompts, steps=8, recipe=recipe, **options
    )


def test_the_command_makes_the_same_call(tmp_path, finished, capsys):
    """It finds the finished run only if every setting arrives."""
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(str, PROMPTS)))
    flags = (
        "--steps 150 --batch 16 --length 32 --held-out 16 --learning-rate 0.01 --layers 1 "
        "--block-size 4 --anchors 8 --temperature 0"
    )
    files = [
        "--target",
        jaxspec.save(target(), tmp_path / "target"),
        "--prompts",
        tmp_path / "prompts.jsonl",
    ]
    arguments = ["train", str(finished), *map(str, files), *flags.split()]
    assert main(arguments) == 0
    assert f"to {record(finished)['history'][-1]['accepted_length']:.2f}" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == record(finished)
    assert main([*arguments, "--template-variables", '{"a": 1}']) == 2
    assert "template_variables" in capsys.readouterr().err
