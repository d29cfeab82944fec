"""Llama 2 and 3, and models with the same architecture, such as SmolLM2."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common


def read_stack(config: Config) -> StackSpec:
    bias = config.flag("attention_bias")
    attention = common.read_attention(config, qkv_bias=bias, out_bias=bias)
    mixers = [attention] * config.integer("num_hidden_layers")
    return common.swiglu_stack(config, mixers, common.read_norm(config), config.flag("mlp_bias"))


FAMILY = common.Family({"llama": "LlamaForCausalLM"}, read_stack)
