import json
import shutil
import subprocess
import sys

import filelock
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec
from jaxspec import CheckpointError
from jaxspec.layers.params import named_tensors
from jaxspec.loading import export, saving
from jaxspec.loading.export import export_draft
from tests.support import (
    GOLDEN,
    ScriptedDraft,
    add_tokenizer,
    edit_json,
    golden_copy,
    golden_target,
    tiny_target,
)

DRAFTS = sorted(
    p.name for p in GOLDEN.iterdir() if p.is_dir() and p.name not in ("target", "nvfp4")
)
SAVED_BY_VERSION_1 = GOLDEN.parent / "formats" / "model-1"


def assert_same_model(a, b):
    assert a.spec == b.spec
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_array_equal(x, y)


def test_a_target_comes_back_whole_from_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 50_000)
    source = add_tokenizer(golden_copy(tmp_path, "target"))
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    target = jaxspec.load_target(source, "bfloat16")
    shutil.rmtree(source)
    folder = jaxspec.save(target, tmp_path / "naïve [dir\\1]" / "saved")
    assert len(list(folder.glob("weights-*"))) > 2
    loaded = jaxspec.load_target(folder)
    assert_same_model(loaded, target)
    assert (loaded.tokenizer, loaded.stop_ids) == (target.tokenizer, (2, 7))
    assert [path.name for path in folder.parent.iterdir()] == ["saved"]


@pytest.mark.parametrize("case", DRAFTS)
def test_every_draft_comes_back_with_its_taps(tmp_path, case):
    target = golden_target()
    taps = [tap - 1 for tap in jaxspec.load_draft(GOLDEN / case, target).spec.taps][::-1]
    taps = [max(tap, 0) for tap in taps]
    draft = jaxspec.load_draft(GOLDEN / case, target, taps=taps)
    assert draft.spec.taps == tuple(taps)
    assert_same_model(jaxspec.load_draft(jaxspec.save(draft, tmp_path), target), draft)


@pytest.mark.filterwarnings("ignore:.*not in every other engine")
@pytest.mark.parametrize("case", [case for case in DRAFTS if "dflash2" not in case])
def test_an_export_has_the_tensors_that_the_reference_wrote(tmp_path, case):
    export_draft(jaxspec.load_draft(GOLDEN / case, golden_target()), golden_target(), tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, GOLDEN / case))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name], tensor, strict=True)
    assert_same_model(*(jaxspec.load_draft(f, golden_target()) for f in (tmp_path, GOLDEN / case)))
    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text())


def test_a_confidence_threshold_is_kept_unless_one_is_given(tmp_path):
    target = golden_target()
    draft = jaxspec.load_draft(GOLDEN / "deepspec-dspark", target, confidence_threshold=0.25)
    jaxspec.save(draft, tmp_path)
    assert jaxspec.load_draft(tmp_path, target).config.confidence_threshold == 0.25
    assert not jaxspec.load_draft(
        tmp_path, target, confidence_threshold=0
    ).config.confidence_threshold


@pytest.mark.parametrize("source", ["ngram", tiny_target(seed=3)], ids=["ngram", "model"])
def test_drafts_without_training_are_saved_too(tmp_path, source):
    draft = jaxspec.load_draft(source, tiny_target())
    assert_same_model(jaxspec.load_draft(jaxspec.save(draft, tmp_path), tiny_target()), draft)


def test_a_checkpoint_of_format_1_opens():
    loaded = dict(named_tensors(jaxspec.load_draft(SAVED_BY_VERSION_1, golden_target())))
    source = jaxspec.load_draft(GOLDEN / "speculators-eagle3", golden_target())
    for name, tensor in named_tensors(source):
        np.testing.assert_array_equal(loaded[name], tensor)


def test_nothing_is_overwritten_unasked(tmp_path):
    first, second = tiny_target(), tiny_target(seed=3)
    folder = jaxspec.save(first, tmp_path / "saved")
    with pytest.raises(CheckpointError, match="overwrite=True"):
        jaxspec.save(second, folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"notes\.txt"):
        jaxspec.save(second, folder, overwrite=True)
    with pytest.raises(CheckpointError, match="did not write"):
        jaxspec.save(second, golden_copy(tmp_path, "target"), overwrite=True)
    assert_same_model(jaxspec.load_target(folder), first)
    (folder / "notes.txt").unlink()
    assert_same_model(jaxspec.load_target(jaxspec.save(second, folder, overwrite=True)), second)


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    folder = jaxspec.save(tiny_target(), tmp_path / "saved")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "write_json", full_disk)
    with pytest.raises(CheckpointError, match="No space"):
        jaxspec.save(tiny_target(seed=3), folder, overwrite=True)
    assert_same_model(jaxspec.load_target(folder), tiny_target())
    assert list(tmp_path.iterdir()) == [folder]


FULL_DISK = """
import resource, signal, sys, jaxspec
from tests.loading.test_saving import _truncate_data, tiny_target
folder = jaxspec.save(tiny_target(), sys.argv[1] + "/damaged")
_truncate_data(folder)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
for call in (lambda: jaxspec.save(tiny_target(), sys.argv[1] + "/full"), lambda: jaxspec.load_target(folder)):
    try:
        call()
    except jaxspec.CheckpointError as error:
        print(error)
"""


@pytest.mark.slow
def test_orbax_fails_with_one_error_and_no_traceback(tmp_path):
    """A limit on the size of files stands in for a full disk."""
    command = [sys.executable, "-c", FULL_DISK, tmp_path]
    done = subprocess.run(command, cwd=GOLDEN.parents[1], capture_output=True, text=True)
    full, damaged = done.stdout.splitlines()
    assert "cannot be written: File too large" in full
    assert "is damaged" in damaged
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert [path.name for path in tmp_path.iterdir()] == ["damaged"]


def test_what_a_killed_save_left_is_cleared_unless_its_writer_lives(tmp_path):
    for name in ("dead", "alive"):
        (tmp_path / f"saved.partial-{name}" / "new").mkdir(parents=True)
    (tmp_path / "saved.partial-mine" / "notes").mkdir(parents=True)
    with filelock.FileLock(tmp_path / "saved.partial-alive" / "lock"):
        jaxspec.save(tiny_target(), tmp_path / "saved")
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == ["saved", "saved.partial-alive", "saved.partial-mine"]


def test_a_save_that_was_killed_between_its_renames_loses_nothing(tmp_path):
    (tmp_path / "saved.partial-dead" / "new").mkdir(parents=True)
    jaxspec.save(tiny_target(), tmp_path / "saved.partial-dead" / "old")
    with pytest.raises(CheckpointError, match="overwrite=True"):
        jaxspec.save(tiny_target(seed=3), tmp_path / "saved")
    assert_same_model(jaxspec.load_target(tmp_path / "saved"), tiny_target())


def _truncate_data(folder):
    for path in folder.glob("weights-00000/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "jaxspec.json", version=2), "version=2 is newer"),
        (lambda folder: edit_json(folder / "jaxspec.json", shards={"../x": {}}), "names no shard"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=8), "has the shape"),
        (lambda folder: shutil.rmtree(folder / "weights-00000"), "weights-00000 is damaged"),
        (lambda folder: (folder / "model.safetensors").touch(), "holds both model.safetensors"),
        (_truncate_data, "weights-00000 is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage, message):
    damage(jaxspec.save(tiny_target(), tmp_path))
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(tmp_path)


def test_what_cannot_be_saved_is_refused(tmp_path):
    for model, message in (
        (tiny_target(weights="abstract"), "Abstract weights"),
        (ScriptedDraft([[1]], [0], [1]), "A ScriptedDraft cannot be saved"),
        ("folder", "and then the folder"),
    ):
        with pytest.raises(CheckpointError, match=message):
            jaxspec.save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_new_weights_never_meet_an_earlier_config(tmp_path, monkeypatch):
    draft = jaxspec.load_draft(GOLDEN / "zlab-dflash", golden_target())
    export_draft(draft, golden_target(), tmp_path)
    write = export.write_bytes

    def killed_before_the_config(path, content, **options):
        if path.name != "config.json":
            write(path, content, **options)

    monkeypatch.setattr(export, "write_bytes", killed_before_the_config)
    export_draft(draft, golden_target(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
