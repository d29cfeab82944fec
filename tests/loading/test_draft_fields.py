"""No field of a draft's config is ignored silently."""

import json

import pytest

from jaxspec import CheckpointError, load_draft
from tests.support import GOLDEN, edit_json, golden_copy, golden_target

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CASES = sorted({path.parent.name for path in GOLDEN.glob("*/config.json")} - {"target", "nvfp4"})


def load(folder):
    return load_draft(folder, golden_target(), weights="abstract")


def with_field(tmp_path, case, section, field):
    stored = json.loads((GOLDEN / case / "config.json").read_text())
    return golden_copy(tmp_path, case, **({section: stored[section] | field} if section else field))


PLACES = [
    ("deepspec-dspark", None),
    ("zlab-dflash", "dflash_config"),
    ("speculators-eagle3", "transformer_layer_config"),
]


@pytest.mark.parametrize("case", CASES)
def test_every_published_field_is_known(case):
    assert load(GOLDEN / case).spec.taps


@pytest.mark.parametrize(("case", "section"), PLACES)
@pytest.mark.parametrize(
    ("name", "neutral", "value"),
    [
        ("is_neox_style", True, False),
        ("rope_is_neox_style", True, False),
        ("attention_value_scale", 1.0, 0.7),
        ("logit_scale", 1.0, 0.5),
        ("output_multiplier", 1.0, 2.0),
        ("no_rope_layers", [1, 1], [1, 0]),
    ],
)
def test_other_arithmetic_is_refused_by_name(tmp_path, case, section, name, neutral, value):
    assert (
        load(with_field(tmp_path, case, section, {name: neutral})).spec == load(GOLDEN / case).spec
    )
    with pytest.raises(CheckpointError, match=f"{name}=.* is not supported"):
        load(with_field(tmp_path, case, section, {name: value}))


@pytest.mark.parametrize(("case", "section"), PLACES)
def test_an_unknown_field_gives_a_warning(tmp_path, case, section):
    with pytest.warns(UserWarning, match="ignores new_gate"):
        load(with_field(tmp_path, case, section, {"new_gate": 2}))


def test_a_trained_mask_embedding_is_refused(tmp_path):
    (golden_copy(tmp_path, "zlab-dflash") / "mask_embedding.pt").touch()
    with pytest.raises(CheckpointError, match=r"holds mask_embedding\.pt"):
        load(tmp_path / "zlab-dflash")


@pytest.mark.parametrize(
    "changes",
    [{"dspark_noise_token_id": 5}, {"dspark_config": {"mask_token_id": 5}}, {"mask_token_id": 5}],
)
def test_a_setting_is_found_in_every_place(tmp_path, changes):
    folder = golden_copy(tmp_path, "deepspec-dspark", **{"mask_token_id": None} | changes)
    assert load(folder).config.mask_token == 5


def test_a_flat_eagle_may_normalise_its_output(tmp_path):
    assert not load(GOLDEN / "safeailab-eagle3").config.norm_output
    assert load(golden_copy(tmp_path, "safeailab-eagle3", norm_output=True)).config.norm_output


def test_windows_have_vllms_defaults(tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    config = load(golden_copy(tmp_path, "zlab-dflash", layer_types=None, **sliding)).config
    assert [layer.attention.window for layer in config.stack.layers] == [None, 8]
    assert config.causal == (False, True)
    sliding["layer_types"] = ["sliding_attention"] * 2
    folder = with_field(tmp_path, "speculators-dflash", "transformer_layer_config", sliding)
    assert load(folder).config.causal == (True, True)
    edit_json(folder / "config.json", sliding_window_non_causal=None)
    assert load(folder).config.causal == (False, False)
