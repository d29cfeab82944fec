"""What vLLM and SGLang look for in an exported config. `benchmarks/vllm_exports.py` runs vLLM."""

import json
import warnings

import numpy as np
import pytest

import jaxspec
from jaxspec import Recipe
from jaxspec.loading.export import export_draft
from jaxspec.loading.export_config import exported_config
from jaxspec.training.init import complete_recipe, init_draft
from tests.support import GOLDEN, golden_target
from tests.test_examples import ROOT

BUNDLED = ROOT / "checkpoints" / "smollm2-135m-dspark"
DSPARK_FIELDS = {
    "markov_rank",
    "markov_head_type",
    "mask_token_id",
    "enable_confidence_head",
    "confidence_head_with_markov",
    "target_layer_ids",
}


def exported(folder, kind, **shape):
    """The config of a new draft's export, and what the export warned of."""
    target = golden_target()
    recipe = complete_recipe(Recipe(**{"taps": [2, 4, 5]} | shape), kind, target)
    draft = init_draft(kind, recipe, target, np.arange(96))
    with warnings.catch_warnings(record=True, action="always") as caught:
        export_draft(draft, target, folder)
        assert jaxspec.load_draft(folder, target).config == draft.config
    return json.loads((folder / "config.json").read_text()), [str(w.message) for w in caught]


def test_a_dspark_has_its_settings_in_both_places(tmp_path):
    config, warned = exported(tmp_path, "dspark", layers=1)
    assert (config["target_layer_ids"], warned) == ([1, 3, 4], [])
    for values in (config, json.loads((BUNDLED / "config.json").read_text())):
        assert values["architectures"] == ["Qwen3DSparkModel"]
        assert all(values[name] == values["dflash_config"][name] for name in DSPARK_FIELDS)
        assert "draft_vocab_size" not in values


def test_a_dflash_keeps_its_published_name(tmp_path):
    config, warned = exported(tmp_path, "dflash", layers=1)
    assert (config["architectures"], warned) == (["DFlashDraftModel"], [])
    assert config["dflash_config"] == {"mask_token_id": 95, "target_layer_ids": [1, 3, 4]}


def test_an_eagle_names_its_target_and_counts_taps_for_each_engine(tmp_path):
    config, warned = exported(tmp_path, "eagle3", vocab_size=64)
    key = "eagle_aux_hidden_state_layer_ids"
    assert (config[key], config["eagle_config"][key], warned) == ([2, 4, 5], [1, 3, 4], [])
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(GOLDEN / "target")
    assert config.items() >= config["transformer_layer_config"].items()


def test_an_in_place_dspark_says_so():
    draft = jaxspec.load_draft(GOLDEN / "speculators-dspark", golden_target())
    config = exported_config(draft, golden_target())
    assert config.get("dspark_bonus_anchor", False) == (draft.spec.layout == "in-place")


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"vocab_size": 64}, "SGLang has no DSpark or DFlash with a reduced vocabulary"),
        ({"taps": [4, 2]}, "only in rising order"),
        ({"taps": [0, 2]}, "SGLang cannot tap the embedding"),
    ],
)
def test_the_export_says_what_an_engine_cannot_run(tmp_path, shape, reason):
    (warned,) = exported(tmp_path, "dspark", layers=1, **shape)[1]
    assert reason in warned
