"""LoRA adapters that are written here. `test_checkpoint_oracles.py` has those that PEFT writes."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec
from jaxspec import CheckpointError
from jaxspec.layers.params import named_tensors
from tests.support import GOLDEN, add_tokenizer, golden_copy

MODULE = "model.layers.0.mlp.up_proj"
A, B = (f"base_model.model.{MODULE}.lora_{side}.weight" for side in "AB")
FACTORS = {A: np.full((4, 32), 0.5, np.float32), B: np.full((64, 4), 0.25, np.float32)}


def write_adapter(folder, tensors=(), **changes):
    """Its product is 0.5 everywhere, before the scale."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": [MODULE]}
    config["base_model_name_or_path"] = str(GOLDEN / "target")
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    kept = {name: x for name, x in (FACTORS | dict(tensors)).items() if x is not None}
    save_file(kept, folder / "adapter_model.safetensors")
    return folder


def change(folder):
    base = load_file(GOLDEN / "target" / "model.safetensors")[f"{MODULE}.weight"]
    return dict(named_tensors(jaxspec.load_target(folder)))[f"{MODULE}.weight"] - base


@pytest.mark.parametrize(
    ("changes", "added"),
    [
        ({"revision": "main"}, 1),
        ({"use_rslora": True}, 2),
        ({"r": 9, "rank_pattern": {"up_proj": 4}}, 1),
    ],
)
def test_an_adapter_is_merged_alone_or_beside_its_base(tmp_path, changes, added):
    for folder in (tmp_path / "alone", golden_copy(tmp_path, "target")):
        np.testing.assert_allclose(change(write_adapter(folder, **changes)), added, atol=1e-5)


def test_a_saved_model_holds_the_merged_weights_and_the_adapters_tokenizer(tmp_path):
    target = jaxspec.load_target(add_tokenizer(write_adapter(tmp_path / "adapter")))
    saved = jaxspec.save(target, tmp_path / "saved")
    np.testing.assert_allclose(change(saved), 1, atol=1e-5)
    assert jaxspec.load_target(saved, weights="abstract").tokenizer.encode("w7") == [7]


def test_an_adapters_chat_template_replaces_its_bases(tmp_path):
    base = add_tokenizer(golden_copy(tmp_path, "target"))
    (base / "chat_template.jinja").write_text("w5")
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(base))
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "w6"}')
    assert jaxspec.load_target(adapter, weights="abstract").tokenizer.template == "w6"


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({B: None, "extra.lora_B.weight": FACTORS[B]}, {}, "lora_B is missing.*extra.lora_B"),
        ({}, {"r": 2}, r"lora_A is F32 of the shape \[4, 32\], not floats of \[2, 32\]"),
        ({}, {"target_modules": ["up_proj"]}, "layers.1.mlp.up_proj.lora_A is missing"),
        ({}, {"base_model_name_or_path": None}, "base_model_name_or_path.* is missing"),
        ({}, {"base_model_name_or_path": "/no/such"}, "base model that cannot be opened"),
        ({}, {"peft_type": "LOHA"}, 'peft_type="LOHA" is not supported'),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, tensors, changes, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(write_adapter(tmp_path, tensors, **changes))


def test_a_quantised_base_is_refused(tmp_path):
    folder = golden_copy(tmp_path, "target", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(CheckpointError, match=r"adapter .* cannot be merged.* is quantised"):
        jaxspec.load_target(write_adapter(folder))
