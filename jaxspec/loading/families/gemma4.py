"""Gemma 4 (text only), dense or with experts. Its global layers have wider heads than the others."""

from typing import Any

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.block import LayerSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.families import common, gemma3

_ARCHITECTURES = {
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
}
_DEFAULTS = {**gemma3.FAMILY.defaults, "vocab_size": 262144, "num_hidden_layers": 30}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_PER_LAYER = ("head_dim", "num_key_value_heads")


def text_config(config: Config) -> Config:
    """Find the language model's config, and fill in the defaults that depend on its `model_type`."""
    defaults = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
    if "unified" in str(config.values.get("model_type")):
        defaults = {"sliding_window": 1024, "max_position_embeddings": 262144}
    return gemma3.text_config(config).with_defaults(defaults)


def _check_variant(config: Config) -> None:
    for key, feature in (
        ("hidden_size_per_layer_input", "per-layer embeddings"),
        ("num_kv_shared_layers", "layers that share a KV cache"),
    ):
        if config.integer(key, 0, least=0):
            advice = "Use a Gemma 4 other than E2B and E4B."
            config.refuse(key, f"asks for {feature}, which are not supported. {advice}")
    config.choice("use_bidirectional_attention", ("vision",), "vision")  # which leaves text causal
    config.choice("attention_bias", (False,), False)


def _head_sizes(config: Config, layer: int, is_global: bool) -> dict[str, Any]:
    """Return the sizes in which a layer's heads differ from the config's."""
    if "per_layer_config" in config.as_given:
        layers = config.section("per_layer_config")
        key = next((key for key in layers.values if str(key).lstrip("0") == str(layer or "")), "")
        own = layers.section(key)
        for other in own.values.keys() - _PER_LAYER:
            own.refuse(other, f"is not supported. Layers may differ only in {_PER_LAYER}.")
        return own.values
    if not is_global:
        return {}
    sizes = {"head_dim": config.integer("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
        sizes["num_key_value_heads"] = config.integer("num_global_key_value_heads")
    return sizes


def _attention(config: Config, layer: int, window: int | None) -> AttentionSpec:
    ropes = config.section("rope_parameters", _ROPES)
    rope = ropes.section("sliding_attention" if window else "full_attention", REQUIRED)
    own = gemma3.layer_config(config, rope.values, **_head_sizes(config, layer, not window))
    norm, shared = common.read_norm(config), config.flag("attention_k_eq_v") and not window
    return common.read_attention(
        own, scale=1.0, window=window, qk_norm=norm, value_norm=norm, keys_as_values=shared
    )


def read_stack(config: Config) -> StackSpec:
    _check_variant(config)
    norm, mlp, experts = common.read_norm(config), gemma3.read_mlp(config), None
    if config.flag("enable_moe_block"):
        expert = gemma3.read_mlp(config, "moe_intermediate_size")
        experts = common.read_experts(config, expert, "top_k_experts")
    windows = common.read_windows(config, lambda layer: (layer + 1) % 6 > 0)
    windows = (*windows[:-1], None)  # transformers makes the last layer global, whatever its type
    layers = tuple(
        LayerSpec(_attention(config, index, window), mlp, norm, norm, norm, experts, scaled=True)
        for index, window in enumerate(windows)
    )
    return StackSpec(config.integer("hidden_size"), layers, norm)


FAMILY = gemma3.FAMILY._replace(
    architectures=_ARCHITECTURES,
    read_stack=read_stack,
    defaults=_DEFAULTS,
    text_config=text_config,
    tokenizer_class="TokenizersBackend",
    reads_per_layer_config=True,
)
