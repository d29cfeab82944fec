"""Qwen2 and Qwen2.5, which have a QKV bias and may use a sliding window in their later layers."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common


def read_qwen_windows(config: Config) -> tuple[int | None, ...]:
    if config.flag("use_sliding_window") and "sliding_window" in config:
        return common.read_windows(config, config.integer("max_window_layers", 28, least=0))
    return (None,) * config.integer("num_hidden_layers")


def read_stack(config: Config) -> StackSpec:
    attention = common.read_attention(config, qkv_bias=True)
    mixers = common.with_windows(attention, read_qwen_windows(config))
    return common.swiglu_stack(config, mixers, common.read_norm(config))


FAMILY = common.Family({"qwen2": "Qwen2ForCausalLM"}, read_stack)
