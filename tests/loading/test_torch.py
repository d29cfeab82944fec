import pickle
import zipfile

import jax
import numpy as np
import pytest

from jaxspec import CheckpointError, load_draft
from jaxspec.loading.formats.torch import read_pickle
from tests.support import GOLDEN, golden_copy, golden_target


@pytest.fixture
def weights(tmp_path):
    folder = golden_copy(tmp_path, "safeailab-eagle3")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


def rewrite(path, ending, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name.endswith(ending) else content)


def test_the_pickle_gives_the_safetensors_draft(weights):
    drafts = [load_draft(f, golden_target()) for f in (weights.parent, GOLDEN / "safeailab-eagle3")]
    jax.tree.map(np.testing.assert_array_equal, *drafts)


def test_no_code_runs(weights, tmp_path):
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    rewrite(weights, "data.pkl", lambda _: pickle.dumps({"fc.weight": Payload()}))
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin names _?io\.open"):
        load_draft(weights.parent, golden_target())
    assert not marker.exists()


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("data.pkl", lambda content: content[:100], "truncated"),
        ("data.pkl", lambda _: pickle.dumps({"model": {}}), "no flat dict of tensors"),
        ("/data/0", lambda content: content[:-8], "damaged at .*data/0"),
        ("byteorder", lambda _: b"big", "big-endian"),
    ],
)
def test_damaged_archives(weights, ending, change, message):
    rewrite(weights, ending, change)
    with pytest.raises(CheckpointError, match=message):
        load_draft(weights.parent, golden_target())


def test_a_truncated_file(weights):
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is truncated"):
        load_draft(weights.parent, golden_target())


def test_views_and_half_precision(tmp_path):
    torch = pytest.importorskip("torch")
    base = torch.arange(24.0).reshape(4, 6)
    tensors = {"t": base.T, "slice": base[1:, 2:5], "f16": base.half(), "bf16": base.bfloat16()}
    torch.save(tensors | torch.nn.Linear(2, 2).state_dict(), tmp_path / "a.bin")
    read = read_pickle(tmp_path / "a.bin")
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read[name].read().astype(np.float32), tensor.float())
