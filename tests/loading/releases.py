"""A small checkpoint laid out as the Qwen3.8 releases are, in any of their weight formats."""

import json
import re

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from safetensors.numpy import save_file

HIDDEN, MLP, VOCAB = 32, 160, 64
TEXT_CONFIG = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 256,
    "eos_token_id": 60,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
        "mrope_interleaved": True,
    },
}
COMMON = {
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "mlp.gate_proj.weight": (MLP, HIDDEN),
    "mlp.up_proj.weight": (MLP, HIDDEN),
    "mlp.down_proj.weight": (HIDDEN, MLP),
}
DELTA = COMMON | {
    "linear_attn.in_proj_qkv.weight": (80, HIDDEN),
    "linear_attn.in_proj_z.weight": (48, HIDDEN),
    "linear_attn.in_proj_a.weight": (6, HIDDEN),
    "linear_attn.in_proj_b.weight": (6, HIDDEN),
    "linear_attn.conv1d.weight": (80, 1, 4),
    "linear_attn.A_log": (6,),
    "linear_attn.dt_bias": (6,),
    "linear_attn.norm.weight": (8,),
    "linear_attn.out_proj.weight": (HIDDEN, 48),
}
ATTENTION = COMMON | {
    "self_attn.q_proj.weight": (192, HIDDEN),
    "self_attn.k_proj.weight": (32, HIDDEN),
    "self_attn.v_proj.weight": (32, HIDDEN),
    "self_attn.o_proj.weight": (HIDDEN, 96),
    "self_attn.q_norm.weight": (16,),
    "self_attn.k_norm.weight": (16,),
}


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


TEXT = {
    "model.visual.blocks.0.attn.qkv.weight": (24, 8),
    "model.language_model.embed_tokens.weight": (VOCAB, HIDDEN),
    **under("model.language_model.layers.0.", DELTA),
    **under("model.language_model.layers.1.", ATTENTION),
    "model.language_model.norm.weight": (HIDDEN,),
    "lm_head.weight": (VOCAB, HIDDEN),
    "model.visual.merger.norm.bias": (8,),
}
MTP = {
    "mtp.fc.weight": (HIDDEN, 2 * HIDDEN),
    **{
        f"mtp.{name}.weight": (HIDDEN,)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    },
    **under("mtp.layers.0.", ATTENTION),
}


def quantise(scheme, weight):
    """The stored tensors by suffix, and the weight that they stand for."""
    n, k = weight.shape
    if scheme in ("modelopt", "packed"):
        groups, factor = weight.reshape(n, -1, 16), np.float32(np.abs(weight).max() / 2688)
        scales = (np.abs(groups).max(-1) / 6 / factor).clip(max=448).astype(float8_e4m3fn)
        step = scales.astype(np.float32)[..., None] * factor
        codes = (groups / step).clip(-6, 6).astype(float4_e2m1fn)
        nibbles = codes.view(np.uint8).reshape(n, k)
        packed, one = nibbles[:, ::2] | nibbles[:, 1::2] << 4, np.ones((), np.float32)
        stored = {"weight": packed, "weight_scale_2": np.array(factor), "input_scale": one}
        if scheme == "packed":
            stored = {
                "weight_packed": packed,
                "weight_global_scale": np.array([1 / factor]),
                "input_global_scale": one[None],
            }
        return stored | {"weight_scale": scales}, (codes.astype(np.float32) * step).reshape(n, k)
    suffix, shape, dtype = {
        "tensor": ("weight_scale", (), np.float32),
        "channel": ("weight_scale", (n, 1), bfloat16),
        "block": ("weight_scale_inv", (-(-n // 128), -(-k // 128)), bfloat16),
    }[scheme]
    scales = np.asarray(np.random.default_rng(n).uniform(0.01, 0.05, shape)).astype(dtype)
    step = scales.astype(np.float32)
    step = np.kron(step, np.ones((128, 128), np.float32))[:n, :k] if scheme == "block" else step
    codes = (weight / step).astype(float8_e4m3fn)
    return {"weight": codes, suffix: scales}, codes.astype(np.float32) * step


def write_release(folder, schemes=None, mtp=False, dequantised=False, tensors=None, **config):
    """`schemes` maps patterns of module names to formats. With `dequantised`, their values as floats."""
    stored, random = {}, np.random.default_rng(0)
    for name, shape in (TEXT | (MTP if mtp else {})).items():
        weight = (random.normal(size=shape) * shape[-1] ** -0.5).astype(np.float32)
        module = name.removesuffix(".weight")
        linear = re.search(r"(_proj|_qkv|_z|lm_head)$", module)
        scheme = next(
            (s for pattern, s in (schemes or {}).items() if linear and re.search(pattern, module)),
            None,
        )
        if scheme is None:
            stored[name] = weight.astype(bfloat16)
        elif dequantised:
            stored[name] = quantise(scheme, weight)[1]
        else:
            stored |= under(f"{module}.", quantise(scheme, weight)[0])
    stored = {name: x for name, x in (stored | (tensors or {})).items() if x is not None}
    # Shards end in the middle of a module, and vision tensors share them with the text's.
    shards = {
        name: f"model-0000{1 + 3 * i // len(stored)}-of-00003.safetensors"
        for i, name in enumerate(stored)
    }
    folder.mkdir(exist_ok=True)
    for shard in set(shards.values()):
        save_file({name: x for name, x in stored.items() if shards[name] == shard}, folder / shard)
    files = {
        "model.safetensors.index.json": {"weight_map": shards},
        "generation_config.json": {"eos_token_id": [62, 60]},
        "config.json": {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": TEXT_CONFIG | {"mtp_num_hidden_layers": int(mtp)},
            "vision_config": {"depth": 1},
            "tie_word_embeddings": False,
            **config,
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder
