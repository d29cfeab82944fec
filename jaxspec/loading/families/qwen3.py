"""The dense Qwen3 models, which have a QK norm."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common
from jaxspec.loading.families.qwen2 import DEFAULTS, read_qwen_windows, with_kv_heads


def read_stack(config: Config) -> StackSpec:
    norm, bias = common.read_norm(config), config.flag("attention_bias")
    biases = {"qkv_bias": bias, "out_bias": bias}
    attention = common.read_attention(with_kv_heads(config), 128, None, qk_norm=norm, **biases)
    mixers = common.with_windows(attention, read_qwen_windows(config))
    return common.swiglu_stack(config, mixers, norm)


FAMILY = common.Family(
    {"qwen3": "Qwen3ForCausalLM"}, read_stack, DEFAULTS, tokenizer_class="Qwen2Tokenizer"
)
