"""The dense Qwen3 models, which have a QK norm."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families.common import (
    Family,
    read_attention,
    read_norm,
    swiglu_stack,
    with_windows,
)
from jaxspec.loading.families.qwen2 import read_qwen_windows


def read_stack(config: Config) -> StackSpec:
    norm, bias = read_norm(config), config.flag("attention_bias")
    attention = read_attention(config, 128, qk_norm=norm, qkv_bias=bias, out_bias=bias)
    return swiglu_stack(config, with_windows(attention, read_qwen_windows(config)), norm)


FAMILY = Family({"qwen3": "Qwen3ForCausalLM"}, read_stack)
