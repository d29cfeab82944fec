"""Llama 2 and 3, and models with the same architecture, such as SmolLM2."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families.common import Family, read_attention, read_norm, swiglu_stack


def read_stack(config: Config) -> StackSpec:
    bias = config.flag("attention_bias")
    mixers = [read_attention(config, qkv_bias=bias, out_bias=bias)] * config.integer(
        "num_hidden_layers"
    )
    return swiglu_stack(config, mixers, read_norm(config), config.flag("mlp_bias"))


FAMILY = Family({"llama": "LlamaForCausalLM"}, read_stack)
