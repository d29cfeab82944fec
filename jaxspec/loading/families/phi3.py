"""Phi-3, 3.5 and 4: Llama with fused projections in its checkpoints, and often with LongRoPE."""

from jaxspec.layers.block import LayerSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common

_DEFAULTS = common.SIZES | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
}


def text_config(config: Config) -> Config:
    """Rename the kind of RoPE scaling, since the first releases call LongRoPE "su" or "yarn"."""
    values = dict(config.as_given)
    for key in ("rope_scaling", "rope_parameters"):
        settings = config.section(key).as_given
        if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):
            values[key] = {**settings, "rope_type": "longrope"}
    return Config(values, config.origin)


def read_stack(config: Config) -> StackSpec:
    windows = [config.integer("sliding_window", None)] * common.layer_count(config)
    mixers = common.with_windows(common.read_attention(config, rotary_fraction=1), windows)
    return common.swiglu_stack(config, mixers, common.read_norm(config))


def fusions(layer: LayerSpec) -> common.Fusions:
    attention = layer.attention
    keys = attention.kv_heads * attention.head_dim
    return {
        "qkv_proj": {"q_proj": attention.query_width, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": {"gate_proj": layer.mlp.width, "up_proj": layer.mlp.width},
    }


FAMILY = common.Family(
    {"phi3": "Phi3ForCausalLM"},
    read_stack,
    _DEFAULTS,
    text_config,
    ignores_tokenizer_class=("phi3",),
    fusions=fusions,
)
