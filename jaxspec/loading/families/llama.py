"""Llama 2 and 3, and models with the same architecture, such as SmolLM2."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common


def read_stack(config: Config) -> StackSpec:
    bias = config.flag("attention_bias")
    attention = common.read_attention(config, qkv_bias=bias, out_bias=bias)
    mixers = [attention] * common.layer_count(config)
    return common.swiglu_stack(config, mixers, common.read_norm(config), config.flag("mlp_bias"))


_DEFAULTS = common.SIZES | {"vocab_size": 32000, "intermediate_size": 11008}
_DEFAULTS |= {"max_position_embeddings": 2048, "eos_token_id": 2}
FAMILY = common.Family({"llama": "LlamaForCausalLM"}, read_stack, _DEFAULTS)
