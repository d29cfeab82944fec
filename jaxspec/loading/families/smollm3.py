"""SmolLM3: Llama with no position embedding (NoPE) in every fourth layer."""

import dataclasses

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "eos_token_id": 128001,
}


def _has_rope(config: Config) -> list[int]:
    """Say for each layer whether it has RoPE. Despite its name, `no_rope_layers` marks those that do."""
    layers, interval = common.layer_count(config), config.integer("no_rope_layer_interval", 4)
    marks = config.integers("no_rope_layers", [(i + 1) % interval for i in range(layers)])
    if len(marks) < layers:
        config.refuse("no_rope_layers", f"must list a 0 or a 1 for each of the {layers} layers.")
    return marks[:layers]


def read_stack(config: Config) -> StackSpec:
    bias, has_rope = config.flag("attention_bias"), _has_rope(config)
    attention = common.read_attention(config, qkv_bias=bias, out_bias=bias)
    windows = common.read_windows(config)
    if config.flag("use_sliding_window") and "layer_types" not in config:
        windows = tuple(None if x else config.integer("sliding_window", None) for x in has_rope)
    ropes = [attention.rope if x else attention.rope.disabled() for x in has_rope]
    mixers = [
        dataclasses.replace(attention, rope=rope, window=window)
        for rope, window in zip(ropes, windows, strict=True)
    ]
    return common.swiglu_stack(config, mixers, common.read_norm(config), config.flag("mlp_bias"))


FAMILY = common.Family({"smollm3": "SmolLM3ForCausalLM"}, read_stack, _DEFAULTS)
