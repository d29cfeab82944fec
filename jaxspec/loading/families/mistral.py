"""Mistral and Ministral: Llama without biases, and with a sliding window in all layers or some."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common

_ARCHITECTURES = {"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"}
_DEFAULTS = common.SIZES | {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "eos_token_id": 2,
}


def read_stack(config: Config) -> StackSpec:
    windows = common.read_windows(config, lambda _: "sliding_window" in config)
    mixers = common.with_windows(common.read_attention(config), windows)
    return common.swiglu_stack(config, mixers, common.read_norm(config))


FAMILY = common.Family(
    _ARCHITECTURES, read_stack, _DEFAULTS, ignores_tokenizer_class=tuple(_ARCHITECTURES)
)
