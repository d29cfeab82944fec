"""Hub ids, against a stand-in for the hub's download function."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

from jaxspec import CheckpointError, load_target
from jaxspec.loading.source import INDEX
from tests.support import GOLDEN, golden_copy, golden_target


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder whose subfolders are repositories. Downloads land in `snapshot` beside it."""

    def download(hub_id, *, allow_patterns, **_):
        (snapshot := tmp_path / "snapshot").mkdir(exist_ok=True)
        names = (path.name for path in (tmp_path / "hub" / hub_id).iterdir())
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(tmp_path / "hub" / hub_id / name, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path / "hub"


def test_an_id_without_a_slash_gives_the_new_weights_beside_an_old_index(hub):
    head = np.asarray(golden_target().head) + 1
    repository = golden_copy(hub, "target", {"lm_head.weight": head})
    shutil.copy(GOLDEN / "target" / "model.safetensors", repository / "old.safetensors")
    (repository / INDEX).write_text(
        json.dumps({"weight_map": {"lm_head.weight": "old.safetensors"}})
    )
    for source in ("target", repository):
        np.testing.assert_array_equal(load_target(source).head, head)
    assert not (hub.parent / "snapshot" / "old.safetensors").exists()


def test_gguf_is_named_as_a_file_a_folder_or_an_id(hub):
    (repository := hub / "me" / "Tiny-GGUF").mkdir(parents=True)
    (repository / "tiny.gguf").write_bytes(b"GGUF")
    for source in (repository / "tiny.gguf", repository, "me/Tiny-GGUF"):
        with pytest.raises(CheckpointError, match=r"GGUF format.*pass the transformers checkpoint"):
            load_target(source)


@pytest.mark.hub
def test_an_offline_cache_without_the_tokenizer_names_the_file(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    load_target(name, weights="abstract")
    next(tmp_path.glob("*/snapshots/*/tokenizer.json")).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(
        CheckpointError, match=r"in the cache without tokenizer\.json.*HF_HUB_OFFLINE"
    ):
        load_target(name, weights="abstract")
