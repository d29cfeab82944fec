"""The dense Qwen3.5, 3.6 and 3.8 (text only): hybrids of Gated DeltaNet and attention layers."""

import re

from jaxspec.layers.block import MixerSpec
from jaxspec.layers.deltanet import DeltaNetSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.recurrent_state import RecurrentState
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.families import common

_ARCHITECTURES = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
}
_LAYER_TYPES = ("full_attention", "linear_attention")
_DEFAULTS = common.SIZES | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def text_config(config: Config) -> Config:
    nested = config.values.get("model_type") in ("qwen3_5", "qwen3_5_moe")
    return config.section("text_config", REQUIRED) if nested else config


def tensor_name(stored: str) -> str | None:
    """Map a name to Llama's layout. Skip the vision tower, and the MTP head, which is a draft."""
    if stored.startswith(("model.visual.", "visual.", "mtp.")):
        return None
    return common.llama_name(re.sub(r"^(model\.)?language_model\.", "model.", stored))


def _layer_types(config: Config) -> list[str]:
    layers = common.layer_count(config)
    interval = config.integer("full_attention_interval", 4)
    types = [_LAYER_TYPES[(i + 1) % interval > 0] for i in range(layers)]
    if "layer_types" in config:
        types = config.strings("layer_types")
    if len(types) != layers or set(types) != set(_LAYER_TYPES):
        config.refuse(
            "layer_types", f"must list {layers} layers, with some of each of {_LAYER_TYPES}."
        )
    return types


def read_mixers(config: Config, norm: NormSpec) -> list[MixerSpec]:
    # Despite its name, `output_gate_type` is the DeltaNet's gate. Attention's gate is a sigmoid.
    config.choice("attn_output_gate", (True,), True)
    config.choice("output_gate_type", ("swish", "silu"), "swish")
    config.choice("attention_bias", (False,), False)
    state = RecurrentState(
        key_heads=config.integer("linear_num_key_heads"),
        heads=config.integer("linear_num_value_heads"),
        key_dim=config.integer("linear_key_head_dim"),
        value_dim=config.integer("linear_value_head_dim"),
        conv_width=config.integer("linear_conv_kernel_dim", least=2),
    )
    if state.heads % state.key_heads:
        config.refuse("linear_num_key_heads", f"must divide linear_num_value_heads={state.heads}.")
    head_dim = config.integer("head_dim")
    attention = common.read_attention(config, head_dim, 0.25, qk_norm=norm, output_gate=True)
    deltanet = DeltaNetSpec(state, norm.eps)
    mixers: dict[str, MixerSpec] = {"full_attention": attention, "linear_attention": deltanet}
    return [mixers[kind] for kind in _layer_types(config)]


def read_stack(config: Config) -> StackSpec:
    norm = common.read_norm(config, zero_centred=True)
    return common.swiglu_stack(config, read_mixers(config, norm), norm)


FAMILY = common.Family(
    _ARCHITECTURES,
    read_stack,
    _DEFAULTS,
    text_config,
    tensor_name,
    tokenizer_class="Qwen3_5Tokenizer",
    ignores_tokenizer_class=("qwen3_5",),
    has_mtp=True,
)
