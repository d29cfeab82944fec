"""Gemma and the mixtures of experts against transformers, in the layouts that they are published in."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec
from jaxspec.layers.params import named_tensors
from jaxspec.loading.updates import updated_target
from pallas_kernels import XLA
from pallas_kernels.quantised import dequantised, stacked_part
from tests.loading.test_quantised_drafts import stored
from tests.support import exhaustive, prompt
from tests.targets.families import config_of
from tests.targets.test_transformer import NO_IDS, assert_matches_transformers

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

OLDER_GEMMA3 = {
    "layer_types": None,
    "sliding_window_pattern": 2,
    "rope_theta": 500.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def randomised(model):
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        torch.nn.init.normal_(weight, mean="norm" in name or "scal" in name, std=0.2)
    return model.eval()


def saved_reference(folder, family, **changes):
    """The config is also written as it was given, which is how the releases spell it."""
    settings = config_of(family, dtype="float32", **NO_IDS | changes)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    reference = randomised(transformers.AutoModelForCausalLM.from_config(config))
    reference.save_pretrained(folder)
    return reference, settings


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 20}),
        exhaustive("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("qwen3_5_moe", {}),
        ("gpt_oss", {}),
        ("gemma3", OLDER_GEMMA3),
        ("gemma4_moe", {}),
        exhaustive("gemma4", {"attention_k_eq_v": False, "layer_types": None}),
        exhaustive("gemma4", {"model_type": "gemma4_unified_text"}),
    ],
)
def test_logits_match(tmp_path, family, changes):
    reference, settings = saved_reference(tmp_path, family, **changes)
    target, ids = jaxspec.load_target(tmp_path), prompt(150)
    assert jaxspec.load_target(settings, weights="abstract").stack.spec == target.stack.spec
    assert_matches_transformers(reference, target, ids, 2e-4)

    other = jaxspec.load_target(tmp_path, weights="random")
    assert stored(updated_target(other, reference.state_dict())) == stored(target)


@pytest.mark.parametrize("family", ["gpt_oss", exhaustive("gemma4_moe"), exhaustive("qwen3_5_moe")])
def test_the_training_pass_matches(tmp_path, family):
    reference, _ = saved_reference(tmp_path, family)
    ids = np.array([prompt(40), prompt(40, seed=1)])
    read = jax.jit(lambda target: target.logits(XLA, target.read(XLA, jnp.array(ids)).hidden))
    with torch.no_grad():
        wanted = reference(torch.tensor(ids)).logits.numpy()
    np.testing.assert_allclose(read(jaxspec.load_target(tmp_path)), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "model_type"),
    [("gemma3", "gemma3"), ("gemma4_moe", "gemma4"), ("qwen3_5_moe", "qwen3_5_moe")],
)
def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path, family, model_type):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    vision = sizes | {"num_attention_heads": 2, "num_heads": 2, "position_embedding_size": 4}
    text = config_of(family, dtype="float32", **NO_IDS)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    whole = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    whole.save_pretrained(tmp_path)
    assert any("vis" in name for name in load_file(tmp_path / "model.safetensors"))
    ours = dict(named_tensors(jaxspec.load_target(tmp_path)))
    for name, weight in whole.model.language_model.state_dict().items():
        if ".experts." not in name:
            np.testing.assert_array_equal(ours[f"model.{name}"], weight.numpy())


def test_mxfp4_experts_stay_packed_and_give_the_logits_of_their_values(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    reference, settings = saved_reference(tmp_path, "gpt_oss")
    tensors, random = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = random.integers(120, 125, size=blocks.shape[:3], dtype=np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(
            *map(torch.tensor, (blocks, scales)), dtype=torch.float32
        )
        reference.get_parameter(name).data = values
    save_file(tensors, tmp_path / "model.safetensors")
    settings["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    undeclared = {key: value for key, value in settings.items() if "dtype" not in key}
    assert jaxspec.load_target(undeclared, weights="abstract").spec.dtype == "bfloat16"
    target = jaxspec.load_target(tmp_path)
    assert target.spec == jaxspec.load_target(tmp_path, weights="abstract").spec
    down = target.stack.layers[1].mlp.experts.params[2].get_value()
    assert {x.dtype.name for x in jax.tree.leaves(down)} == {"uint8"}
    wanted = reference.model.layers[1].mlp.experts.down_proj[4].detach().numpy().T
    np.testing.assert_array_equal(dequantised(stacked_part(down, 6, lambda x: x[4])), wanted)
    assert_matches_transformers(reference, target, prompt(150), 2e-4)
    assert stored(jaxspec.load_target(jaxspec.save(target, tmp_path / "saved"))) == stored(target)


def test_an_adapter_for_the_dense_mlp_is_merged_beside_stacked_experts(tmp_path):
    peft = pytest.importorskip("peft")
    reference, _ = saved_reference(tmp_path, "gemma4_moe")
    settings = peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(reference, settings)
    adapted.save_pretrained(tmp_path)
    wanted = adapted.merge_and_unload().model.layers[0].mlp.down_proj.weight.detach().numpy()
    merged = dict(named_tensors(jaxspec.load_target(tmp_path)))
    np.testing.assert_allclose(merged["model.layers.0.mlp.down_proj.weight"], wanted, atol=1e-6)
