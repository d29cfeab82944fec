import json
import shutil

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
    folder = jaxspec.save(target, tmp_path / "naïve dir" / "saved")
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


@pytest.mark.parametrize("case", [case for case in DRAFTS if "dflash2" not in case])
def test_an_export_has_the_tensors_that_the_reference_wrote(tmp_path, case):
    export_draft(jaxspec.load_draft(GOLDEN / case, golden_target()), golden_target(), tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, GOLDEN / case))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name], tensor, strict=True)
    config = json.loads((GOLDEN / case / "config.json").read_text())
    config.pop("auto_map", None)
    assert json.loads((tmp_path / "config.json").read_text()) == config | {"dtype": "float32"}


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
    with pytest.raises(OSError, match="No space"):
        jaxspec.save(tiny_target(seed=3), folder, overwrite=True)
    assert_same_model(jaxspec.load_target(folder), tiny_target())
    assert list(tmp_path.iterdir()) == [folder]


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
