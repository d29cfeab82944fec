"""The dense Qwen3.5, 3.6 and 3.8 (text only): hybrids of Gated DeltaNet and attention layers."""

from jaxspec.layers.block import MixerSpec
from jaxspec.layers.deltanet import DeltaNetSpec
from jaxspec.layers.recurrent_state import RecurrentState
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.families import common

_ARCHITECTURES = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
}
_LAYER_TYPES = ("full_attention", "linear_attention")


def text_config(config: Config) -> Config:
    nested = config.values.get("model_type") == "qwen3_5"
    return config.section("text_config", REQUIRED) if nested else config


def tensor_name(stored: str) -> str | None:
    """Map a name to Llama's layout. Skip the vision tower, and the MTP head, which is a draft."""
    if stored.startswith(("model.visual.", "mtp.")):
        return None
    return stored.replace("model.language_model.", "model.", 1)


def _layer_types(config: Config) -> list[str]:
    layers = config.integer("num_hidden_layers")
    interval = config.integer("full_attention_interval", 4)
    types = [_LAYER_TYPES[(i + 1) % interval > 0] for i in range(layers)]
    if "layer_types" in config:
        types = config.strings("layer_types")
    if len(types) != layers or set(types) != set(_LAYER_TYPES):
        config.refuse(
            "layer_types", f"must list {layers} layers, with some of each of {_LAYER_TYPES}."
        )
    return types


def read_stack(config: Config) -> StackSpec:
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
    norm, head_dim = common.read_norm(config, zero_centred=True), config.integer("head_dim")
    attention = common.read_attention(config, head_dim, 0.25, qk_norm=norm, output_gate=True)
    deltanet = DeltaNetSpec(state, norm.eps)
    mixers: dict[str, MixerSpec] = {"full_attention": attention, "linear_attention": deltanet}
    return common.swiglu_stack(config, [mixers[kind] for kind in _layer_types(config)], norm)


FAMILY = common.Family(
    _ARCHITECTURES, read_stack, text_config, tensor_name, stops_at_eos_token=True, has_mtp=True
)
