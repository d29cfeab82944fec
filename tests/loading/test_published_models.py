"""Published targets and drafts plan at their full sizes.

The dimensions, and the keys under which each project states them, are restated from the models' configs.
"""

import math

import pytest

import jaxspec
from jaxspec import Tree, make_plan
from jaxspec.runtime.devices import array_bytes


def shape(model_type, layers, hidden, mlp, heads, kv_heads, vocab, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 40960,
        "torch_dtype": "bfloat16",
        **more,
    }


def draft(architecture, like, layers, **more):
    return like | {"architectures": [architecture], "num_hidden_layers": layers} | more


def speculator(kind, layer, depth, **more):
    methods = [{"proposal_type": "greedy", "speculative_tokens": depth}]
    return {
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "proposal_methods": methods},
        "transformer_layer_config": layer | {"model_type": "llama", "head_dim": 128},
        "draft_vocab_size": 32000,
        **more,
    }


def sliding(window, layers, full=0):
    types = ["sliding_attention"] * layers + ["full_attention"] * full
    return {"layer_types": types, "sliding_window": window}


def quantised(method, **settings):
    return QWEN38 | {"quantization_config": {"quant_method": method, **settings}}


def float_group(bits, targets, **weights):
    return {"targets": targets, "weights": {"type": "float", "num_bits": bits, **weights}}


def mixed_precision_layers():
    """ModelOpt lists every module: FP8 for the mixers, and NVFP4 for the MLPs and the head."""
    yield "lm_head", "W4A16_NVFP4"
    for index in range(64):
        prefix = f"model.language_model.layers.{index}."
        mixer = [f"self_attn.{x}_proj" for x in "qkvo"]
        if index % 4 < 3:
            mixer = [f"linear_attn.{x}" for x in ("in_proj_qkv", "in_proj_z", "out_proj")]
        yield from ((prefix + module, "FP8") for module in mixer)
        yield from ((f"{prefix}mlp.{x}_proj", "W4A16_NVFP4") for x in ("gate", "up", "down"))


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8192}
QWEN3_8B = shape("qwen3", 36, 4096, 12288, 32, 8, 151936)
LLAMA_8B = shape("llama", 32, 4096, 14336, 32, 8, 128256)
QWEN38_TEXT = shape("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, head_dim=256) | {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}
QWEN38 = {"model_type": "qwen3_5", "text_config": QWEN38_TEXT}
FP8_MODULES = [
    r"re:.*self_attn\.[qkvo]_proj$",
    r"re:.*linear_attn\.(in_proj_qkv|in_proj_z|out_proj)$",
    r"re:.*lm_head",
    r"re:.*layers\.(5[6-9]|6[0-3])\.mlp\.",
]
TARGETS = {  # each with the gigabytes of weights that a pass reads, where they are known
    "Qwen3-8B": (QWEN3_8B, 15.14),
    "Qwen3-4B": (shape("qwen3", 36, 2560, 9728, 32, 8, 151936, tie_word_embeddings=True), 8.04),
    "Llama-3.1-8B": (LLAMA_8B | {"rope_scaling": LLAMA3_ROPE}, 15.01),
    "Qwen3.8-27B": (QWEN38, 51.25),
    "Qwen3.8-27B, ModelOpt NVFP4": (quantised("modelopt", quant_algo="NVFP4"), 14.45),
    "Qwen3.8-27B, compressed-tensors": (
        quantised(
            "compressed-tensors",
            config_groups={
                "group_0": float_group(8, FP8_MODULES, strategy="channel"),
                "group_1": float_group(4, [r"re:.*mlp\."], group_size=16),
            },
        ),
        19.10,
    ),
    "Qwen3.6-27B, ModelOpt mixed": (
        quantised(
            "modelopt",
            quant_algo="MIXED_PRECISION",
            quantized_layers={name: {"quant_algo": x} for name, x in mixed_precision_layers()},
        ),
        17.61,
    ),
    "the widths of Qwen3-30B-A3B": (shape("qwen3", 48, 2048, 6144, 32, 4, 151936), None),
    "the widths of Qwen3.5-9B": (shape("qwen3", 32, 4096, 12288, 32, 8, 248320), None),
}

TAPS_8B = {"target_layer_ids": [1, 9, 17, 25, 33], "mask_token_id": 151669}
TAPS_27B = {"target_layer_ids": [5, 19, 33, 47, 61], "mask_token_id": 248070}
MARKOV = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}
SPECFORGE = MARKOV | TAPS_27B | {"projector_type": "dspark", "attention_mode": "gqa"}
DFLASH2 = {"conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 256, "selector_top_k": 16}
LAYER_27B = shape("qwen3", 5, 5120, 17408, 32, 8, 248320, head_dim=128)
DSPARK_27B = draft(
    "DSparkDraftModel", LAYER_27B, 5, block_size=7, dflash_config=SPECFORGE, rope_scaling=YARN
)
DRAFTS = {  # each with its target, its default depth, and its parameters where they are published
    "DeepSpec DSpark": (
        draft("Qwen3DSparkModel", QWEN3_8B, 5, block_size=7, **MARKOV, **TAPS_8B),
        "Qwen3-8B",
        7,
        None,
    ),
    "DeepSpec DFlash": (
        draft("Qwen3DSparkModel", QWEN3_8B, 5, block_size=7, **TAPS_8B),
        "Qwen3-8B",
        7,
        None,
    ),
    "DeepSpec EAGLE-3": (
        draft("Qwen3Eagle3Model", QWEN3_8B, 1, ttt_length=7, **TAPS_8B),
        "Qwen3-8B",
        7,
        None,
    ),
    "z-lab DFlash": (
        draft("DFlashDraftModel", QWEN3_8B, 5, block_size=16, dflash_config=TAPS_8B),
        "Qwen3-8B",
        15,
        None,
    ),
    "speculators EAGLE-3": (
        speculator("eagle3", QWEN3_8B | {"num_hidden_layers": 1}, 3, norm_before_residual=True),
        "Qwen3-8B",
        3,
        None,
    ),
    "AngelSlim EAGLE-3": (
        draft("LlamaForCausalLMEagle3", QWEN3_8B, 1, model_type="llama", draft_vocab_size=32000),
        "Qwen3-8B",
        5,
        None,
    ),
    "SafeAILab EAGLE-3": (
        draft("LlamaForCausalLM", LLAMA_8B, 1, draft_vocab_size=32000),
        "Llama-3.1-8B",
        5,
        None,
    ),
    "RadixArk DSpark": (
        DSPARK_27B | SPECFORGE | {"dspark_config": SPECFORGE},
        "Qwen3.8-27B, ModelOpt NVFP4",
        7,
        1_857_358_337,
    ),
    "RadixArk DSpark, first version": (
        DSPARK_27B | {"intermediate_size": 10240, "num_attention_heads": 40},
        "Qwen3.8-27B",
        7,
        1_359_284_737,
    ),
    "z-lab DFlash2": (
        draft(
            "DFlash2DraftModel",
            LAYER_27B | sliding(2048, 5),
            5,
            is_causal=False,
            dflash_config=DFLASH2 | TAPS_27B | {"block_size": 8},
        ),
        "Qwen3.8-27B, compressed-tensors",
        7,
        1_924_404_480,
    ),
    "speculators DFlash": (
        speculator(
            "dflash",
            shape("llama", 5, 2048, 6144, 32, 4, 151936, **sliding(2048, 5)),
            7,
            block_size=8,
            mask_token_id=151669,
            aux_hidden_state_layer_ids=[1, 12, 23, 34, 45],
        ),
        "the widths of Qwen3-30B-A3B",
        7,
        None,
    ),
    "z-lab DFlash, sliding": (
        draft(
            "DFlashDraftModel",
            shape("qwen3", 6, 4096, 12288, 32, 8, 248320, **sliding(4096, 5, 1)),
            6,
            dflash_config={
                "block_size": 16,
                "mask_token_id": 248077,
                "target_layer_ids": [*range(1, 32, 4)],
            },
        ),
        "the widths of Qwen3.5-9B",
        15,
        None,
    ),
    "MTP": ("mtp", "Qwen3.8-27B", 3, None),
    "MTP, compressed-tensors": ("mtp", "Qwen3.8-27B, compressed-tensors", 3, None),
    "MTP, ModelOpt mixed": ("mtp", "Qwen3.6-27B, ModelOpt mixed", 3, None),
    "n-gram": ("ngram", "Qwen3-4B", 7, None),
}


@pytest.mark.parametrize("name", DRAFTS)
def test_a_published_pair_plans(name):
    source, target_name, depth, parameters = DRAFTS[name]
    config, gigabytes = TARGETS[target_name]
    target = jaxspec.load_target(config, weights="abstract")
    assert gigabytes in (None, pytest.approx(target.spec.pass_bytes / 1e9, abs=0.01))
    loaded = jaxspec.load_draft(source, target, weights="abstract")
    plan = make_plan(target, loaded, Tree(), batch=1, max_context=4096, memory_limit=math.inf)
    assert plan.depth == depth
    assert parameters in (None, array_bytes(loaded) // 2)
