import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxspec import CheckpointError, load_draft
from tests.support import (
    GOLDEN,
    golden_copy,
    golden_target,
)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("deepspec-dspark", {"target_layer_ids": None}, "target_layer_ids is missing"),
        ("deepspec-dspark", {"target_layer_ids": [1, 3, 8]}, "ids from -1 to 7 for a target of 8"),
        ("deepspec-dspark", {"target_layer_ids": [1, 3]}, r"fc.weight.*\[32, 96\], not \[32, 64\]"),
        ("speculators-dspark", {"aux_hidden_state_layer_ids": [1, 3, 9]}, "ids from 0 to 8"),
        ("deepspec-dspark", {"mask_token_id": None}, "mask_token_id is missing"),
        ("deepspec-dspark", {"mask_token_id": 96}, "mask_token_id=96.*0 to 95"),
        ("deepspec-dspark", {"block_size": None}, "block_size is missing"),
        ("deepspec-dspark", {"block_size": 33}, "1 to 32"),
        ("deepspec-dspark", {"hidden_size": 64}, "hidden_size=64 does not match the target's 32"),
        ("deepspec-dspark", {"vocab_size": 128}, "vocab_size=128 does not match"),
        ("deepspec-dspark", {"num_target_layers": 36}, "draft made for this target"),
        ("deepspec-dspark", {"markov_rank": 0}, "markov_w1.weight is not part of this model"),
        ("deepspec-dspark", {"markov_head_type": "lstm"}, '"lstm" is not supported'),
        ("deepspec-dspark", {"confidence_head_input": "pre_norm"}, "pre_norm"),
        (
            "deepspec-dspark",
            {"quantization_config": {"quant_method": "awq"}},
            "awq",
        ),
        ("deepspec-dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        ("specforge-dspark", {"mask_token_id": 92}, "dflash_config.mask_token_id=93 disagrees"),
        ("zlab-dflash", {"projector_type": "domino"}, "domino"),
        ("zlab-dflash", {"use_swa": True}, "use_swa"),
        ("speculators-dflash", {"speculators_model_type": "peagle"}, "peagle"),
        ("speculators-dflash", {"target_hidden_size": 64}, "target_hidden_size"),
        ("speculators-eagle3", {"norm_before_residual": None}, "norm_before_residual is missing"),
        ("speculators-eagle3", {"parallel_drafting": True}, "P-EAGLE"),
        ("speculators-eagle3", {"fc_norm": True}, "fc_norm.0.weight is missing"),
        ("safeailab-eagle3", {"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ("deepspec-eagle3", {"target_layer_ids": None}, "pass taps to load_draft"),
        ("zlab-dflash2", {"dflash_config": {"block_size": 8}}, "is missing"),
    ],
)
def test_bad_configs(tmp_path, case, changes, message):
    """H3 and H5."""
    with pytest.raises(CheckpointError, match=message):
        load_draft(golden_copy(tmp_path, case, **changes), golden_target())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"d2t": None}, "d2t is missing"),
        ({"d2t": np.full(64, 40)}, "d2t must map"),
        ({"d2t": -np.arange(64)}, "d2t must map"),
        ({"fc.weight": None}, "fc.weight is missing"),
        ({"layers.0.self_attn.sinks": np.zeros(4, np.float32)}, "sinks is not part"),
    ],
)
def test_bad_tensors(tmp_path, tensors, message):
    """H2 and H5."""
    with pytest.raises(CheckpointError, match=message):
        load_draft(golden_copy(tmp_path, "speculators-dspark", tensors), golden_target())


def test_early_specforge_names_and_shipped_code(tmp_path):
    tensors = load_file(GOLDEN / "specforge-dspark" / "model.safetensors")
    heads = {name: t for name, t in tensors.items() if "_head." in name}
    renamed = dict.fromkeys(heads) | {f"logit_head.{name}": t for name, t in heads.items()}
    folder = golden_copy(tmp_path, "specforge-dspark", renamed)
    (folder / "dspark.py").write_text("raise SystemExit('the auto_map was followed')")
    draft = load_draft(folder, golden_target())
    np.testing.assert_array_equal(draft.markov.out[...], heads["markov_head.markov_w2.weight"])


@pytest.mark.parametrize(
    ("source", "threshold", "message"),
    [
        (GOLDEN / "deepspec-dspark", 1.5, "confidence_threshold=1.5"),
        (GOLDEN / "deepspec-dflash", 0.5, "Leave out confidence_threshold"),
        ("ngram", 0.5, "Leave out confidence_threshold"),
    ],
)
def test_a_threshold_is_never_ignored(source, threshold, message):
    with pytest.raises(CheckpointError, match=message):
        load_draft(source, golden_target(), confidence_threshold=threshold)
