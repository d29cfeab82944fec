"""Checkpoints as transformers, safetensors, PyTorch and PEFT save them give transformers' logits."""

import json

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import CheckpointError
from jaxspec.loading.families import FAMILIES
from pallas_kernels import XLA
from tests.support import HYBRID, TINY, edit_json, prompt
from tests.targets.test_transformer import LONG_ROPE, NO_IDS, PHI

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
safetensors = pytest.importorskip("safetensors.torch")

IDS = np.array([prompt(40)])
TIED = {"tie_word_embeddings": True}


@jax.jit
def our_logits(target):
    return target.logits(XLA, target.read(XLA, IDS).hidden)


def their_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits.float().numpy()


def randomise(model, seed=0, which=""):
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.requires_grad and which in name:
            torch.nn.init.normal_(weight, mean="norm" in name, std=0.2)
    return model


def new_model(**changes):
    settings = json.loads(json.dumps(TINY | {"dtype": "float32"} | changes))
    config = transformers.AutoConfig.for_model(**settings)
    return randomise(transformers.AutoModelForCausalLM.from_config(config))


def reopened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_loads_as(folder, reference):
    ours = our_logits(jaxspec.load_target(folder, "float32"))
    np.testing.assert_allclose(ours.reshape(1, 40, -1), their_logits(reference), atol=2e-4)


SOME_SLIDE = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
OLD_PHI = {"type": "su", **{key: LONG_ROPE[key] for key in ("short_factor", "long_factor")}}
VARIANTS = {  # the model to create, and what to write over its saved config
    "Mistral without a window": ({"model_type": "mistral", "sliding_window": None}, {}),
    "Ministral": ({"model_type": "ministral"} | SOME_SLIDE, {}),
    "Ministral as it is published": ({"model_type": "mistral"}, SOME_SLIDE),
    "SmolLM3 with its defaults": (
        {"model_type": "smollm3", "num_hidden_layers": 4, "attention_bias": True, "mlp_bias": True},
        dict.fromkeys(("rope_parameters", "no_rope_layers", "tie_word_embeddings", "rms_norm_eps")),
    ),
    "SmolLM3 with listed layers": (
        {"model_type": "smollm3", "no_rope_layers": [0, 1]} | SOME_SLIDE,
        {},
    ),
    "Phi-4": ({"model_type": "phi3"}, {"rms_norm_eps": None, "rope_parameters": None}),
    "Phi-3 with heads 96 wide": ({"model_type": "phi3", "head_dim": 96}, {}),
    "Phi-3 in its first spelling": (
        PHI,
        {"rope_parameters": None, "rope_scaling": OLD_PHI, "partial_rotary_factor": 0.75},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_familys_variants_load(tmp_path, variant):
    changes, edits = VARIANTS[variant]
    new_model(**changes | NO_IDS).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **edits)
    assert_loads_as(tmp_path, reopened(tmp_path))


def test_long_rope_with_its_long_factors_throughout_is_transformers_beyond_the_switch(tmp_path):
    model = new_model(**PHI | NO_IDS | {"original_max_position_embeddings": 16})
    model.save_pretrained(tmp_path)
    settings = model.config.rope_parameters | {"short_factor": LONG_ROPE["long_factor"]}
    edit_json(tmp_path / "config.json", rope_parameters=settings)
    assert_loads_as(tmp_path, model)
    assert jaxspec.load_target(tmp_path, weights="abstract").spec.max_context == 1024


def with_prefix(model, folder, old, new):
    tensors = {name.replace(old, new, 1): x.clone() for name, x in model.state_dict().items()}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def pickled_shards(model, folder):
    names = list(tensors := model.state_dict())
    places = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(names)}
    for shard in set(places.values()):
        torch.save({name: tensors[name] for name in names if places[name] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def beside_older_files(model, folder):
    older = randomise(new_model(), seed=1)
    older.save_pretrained(folder, max_shard_size="20KB")
    torch.save(older.state_dict(), folder / "pytorch_model.bin")
    safetensors.save_model(model, folder / "model.safetensors")


def named_in_the_config(model, folder):
    randomise(new_model(), seed=1).save_pretrained(folder)
    safetensors.save_model(model, folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def only_the_head(model, folder):
    safetensors.save_model(model, folder / "model.safetensors")
    assert "model.embed_tokens.weight" not in safetensors.load_file(folder / "model.safetensors")


SAVERS = {
    "shards": ({}, lambda m, folder: m.save_pretrained(folder, max_shard_size="20KB")),
    "float16": ({}, lambda m, folder: m.half().save_pretrained(folder)),
    "tied": (TIED, lambda m, folder: m.save_pretrained(folder)),
    "tied, with only the head": (TIED, only_the_head),
    "tied, with both tables": (TIED, lambda m, folder: with_prefix(m, folder, "", "")),
    "the bare model": (TIED, lambda m, folder: m.model.save_pretrained(folder)),
    "a wrapped model": ({}, lambda m, folder: with_prefix(m, folder, "", "model.")),
    "a pickle": (TIED, lambda m, folder: torch.save(m.state_dict(), folder / "pytorch_model.bin")),
    "pickled parameters": (
        {},
        lambda m, folder: torch.save(dict(m.named_parameters()), folder / "pytorch_model.bin"),
    ),
    "pickled shards": ({}, pickled_shards),
    "beside older files": ({}, beside_older_files),
    "named in the config": ({}, named_in_the_config),
    "a multimodal prefix": (
        HYBRID,
        lambda m, folder: with_prefix(m, folder, "model.", "model.language_model."),
    ),
}


@pytest.mark.parametrize("way", SAVERS)
def test_every_way_of_saving_loads(tmp_path, way):
    changes, save = SAVERS[way]
    model = new_model(**changes)
    model.config.save_pretrained(tmp_path)
    save(model, tmp_path)
    reference = reopened(tmp_path)
    np.testing.assert_allclose(their_logits(reference), their_logits(model.float()), atol=0.01)
    assert_loads_as(tmp_path, reference)


YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.filterwarnings("ignore:.*rope_scaling replaces")
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, ORIGINAL: 32},
        {"rope_scaling": YARN | {ORIGINAL: 128}, ORIGINAL: 32},
        {"rope_scaling": LLAMA3 | {ORIGINAL: 128}, ORIGINAL: 32, "rope_theta": 500.0},
        {"rope_parameters": YARN | {"factor": None, ORIGINAL: 64}},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
        {"rope_parameters": YARN | {"mscale": 0.7}},
        {"rope_parameters": {"rope_theta": 500.0}, "rope_scaling": YARN},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
def test_rope_settings_give_transformers_frequencies(tmp_path, changes):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"head_dim": 32} | changes))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = transformers.AutoModel.from_config(config).rotary_emb
    ours = jaxspec.load_target(tmp_path, weights="abstract").stack.spec.layers[0].attention.rope
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq.float(), rtol=1e-5)
    assert ours.gain == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    "model_type", [name for name in FAMILIES if f"{name}_text" not in FAMILIES]
)
def test_a_config_that_says_little_gets_transformers_defaults(model_type):
    given = {"model_type": model_type, "num_attention_heads": 64, "use_sliding_window": True}
    given |= {"head_dim": 64} if model_type == "ministral" else {}  # which has no default there
    given |= {"hidden_size_per_layer_input": 0} if model_type == "gemma4_text" else {}
    theirs = transformers.AutoConfig.for_model(**given)
    ours = jaxspec.load_target(given, weights="abstract")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    tensors = [*model.parameters(), *(x for name, x in model.named_buffers() if "scalar" in name)]
    assert sum(x.size for x in jax.tree.leaves(ours)) == sum(x.numel() for x in tensors)
    assert ours.spec.max_context == theirs.max_position_embeddings
    window = getattr(theirs, "sliding_window", None)
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * ours.spec.layers
    windows = [getattr(layer.mixer, "window", None) for layer in ours.stack.spec.layers]
    assert windows == [window if kind == "sliding_attention" else None for kind in kinds]


LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    "the usual modules": ({}, {}),
    "rank-stabilised": ({}, LINEAR | {"use_rslora": True, "r": 4, "lora_alpha": 6}),
    "ranks and alphas by module": (
        {},
        LINEAR
        | {"rank_pattern": {"k_proj": 2, r"^model.layers.1.mlp.up_proj": 3}}
        | {"alpha_pattern": {r"layers\.0\.self_attn\.[qk]_proj": 3}, "use_rslora": True},
    ),
    "some layers": ({}, {"target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1]}),
    "a pattern": ({}, {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["v_proj"]}),
    "the tables": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "the tied head": (TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "the tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "both tied tables": (
        TIED,
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ),
    "whole modules": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "a whole MLP": ({}, LINEAR | {"modules_to_save": ["mlp"]}),
    "a whole tied embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "whole tied tables": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": ({"model_type": "qwen2"}, {"bias": "all"}),
    "a hybrid": (HYBRID, LINEAR),
    "fused layers": (PHI | NO_IDS, LINEAR),
}


def adapted(base_folder, changes, config):
    new_model(**changes).save_pretrained(base_folder)
    return randomise(peft.get_peft_model(reopened(base_folder), config), seed=2)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.filterwarnings("error:.*is unknown")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_alone_or_beside_its_base(tmp_path, kind):
    changes, settings = ADAPTERS[kind]
    base, alone = tmp_path / "base", tmp_path / "adapter"
    model = adapted(base, changes, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    assert np.abs(their_logits(model) - their_logits(reopened(base))).max() > 0.05
    model.save_pretrained(alone, safe_serialization=kind != "rank-stabilised")
    assert_loads_as(alone, model)
    model.save_pretrained(base)
    if settings.get("target_modules") == "all-linear":  # as some trainers leave it
        edit_json(base / "adapter_config.json", **LINEAR)
    edit_json(base / "adapter_config.json", base_model_name_or_path="/no/such/folder")
    assert_loads_as(base, model)


def test_an_adapter_that_transformers_saved_is_merged(tmp_path):
    new_model().save_pretrained(tmp_path / "base")
    model = reopened(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(**LINEAR))
    randomise(model, which="lora").save_pretrained(tmp_path / "adapter")
    assert_loads_as(tmp_path / "adapter", reopened(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa"), 'init_lora_weights="pissa"'),
        (peft.LoraConfig(trainable_token_indices=[1, 2]), "trainable_token_indices"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), 'peft_type="IA3"'),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, config, message):
    adapted(tmp_path / "base", {}, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=f"{message}.*merge_and_unload"):
        jaxspec.load_target(tmp_path / "adapter")
