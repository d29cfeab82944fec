"""Gemma 3 (text only): norms before and after each sublayer, and five sliding layers in every six."""

import re
from collections.abc import Mapping
from typing import Any

from jaxspec.layers.activations import geglu
from jaxspec.layers.block import LayerSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.families import common

_ARCHITECTURES = {"gemma3": "Gemma3ForConditionalGeneration", "gemma3_text": "Gemma3ForCausalLM"}
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_NOT_TEXT = re.compile(
    r"(model\.)?(multi_modal_projector|(vision|audio)_(tower|embedder)|embed_(vision|audio))\."
)


def text_config(config: Config) -> Config:
    is_flat = str(config.values.get("model_type")).endswith("_text")
    return config if is_flat else config.section("text_config", REQUIRED)


def tensor_name(stored: str) -> str | None:
    """Map a name to Llama's layout, and skip the towers for images and sound."""
    if _NOT_TEXT.match(stored):
        return None
    return common.llama_name(re.sub(r"^(model\.)?language_model\.", "model.", stored))


def read_mlp(config: Config, width: str = "intermediate_size") -> MlpSpec:
    config.choice("hidden_activation", ("gelu_pytorch_tanh", "gelu_new"), "gelu_pytorch_tanh")
    return MlpSpec(config.integer(width), activation=geglu)


def layer_config(config: Config, rope: Mapping[str, Any], **changes: Any) -> Config:
    """Return the config of a single layer, which has the RoPE settings `rope`."""
    return config.with_values({"rope_scaling": None, "rope_parameters": rope, **changes})


def _rope(config: Config, window: int | None) -> dict[str, Any]:
    """Return a layer's RoPE settings. `rope_scaling` applies only to the layers without a window."""
    ropes = config.section("rope_parameters")
    if window:
        theta = config.number("rope_local_base_freq", 1e4)
        return {"rope_theta": theta} | ropes.section("sliding_attention").values
    own = ropes.section("full_attention").values | config.section("rope_scaling").values
    return {"rope_theta": config.number("rope_theta", 1e6)} | own


def read_stack(config: Config) -> StackSpec:
    config.choice("use_bidirectional_attention", (False,), False)
    if "attn_logit_softcapping" in config:
        config.refuse("attn_logit_softcapping", "is not supported. Use a model without it.")
    norm, bias = common.read_norm(config, zero_centred=True), config.flag("attention_bias")
    fields: dict[str, Any] = {"qk_norm": norm, "qkv_bias": bias, "out_bias": bias}
    fields["scale"] = config.number("query_pre_attn_scalar", 256) ** -0.5
    period = config.integer("sliding_window_pattern", 6)
    mixers = [
        common.read_attention(layer_config(config, _rope(config, window)), window=window, **fields)
        for window in common.read_windows(config, lambda layer: (layer + 1) % period > 0)
    ]
    layers = tuple(LayerSpec(x, read_mlp(config), norm, norm, post_norm=norm) for x in mixers)
    return StackSpec(config.integer("hidden_size"), layers, norm)


FAMILY = common.Family(
    _ARCHITECTURES,
    read_stack,
    _DEFAULTS,
    text_config,
    tensor_name,
    tokenizer_class="GemmaTokenizer",
    scales_embedding=True,
    caps_logits=True,
)
