"""Qwen2 and Qwen2.5, which have a QKV bias and may use a sliding window in their later layers."""

from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common

DEFAULTS = common.SIZES | {"vocab_size": 151936, "intermediate_size": 22016}
DEFAULTS |= {"max_position_embeddings": 32768, "sliding_window": 4096}


def read_qwen_windows(config: Config) -> tuple[int | None, ...]:
    if config.flag("use_sliding_window") and "sliding_window" in config:
        first = config.integer("max_window_layers", 28, least=0)
        return common.read_windows(config, lambda layer: layer >= first)
    return (None,) * common.layer_count(config)


def with_kv_heads(config: Config) -> Config:
    """Fill in transformers' default of 32 KV heads, where that many can work."""
    fits = config.integer("num_attention_heads") % 32 == 0
    return config.with_defaults({"num_key_value_heads": 32}) if fits else config


def read_stack(config: Config) -> StackSpec:
    attention = common.read_attention(with_kv_heads(config), qkv_bias=True)
    mixers = common.with_windows(attention, read_qwen_windows(config))
    return common.swiglu_stack(config, mixers, common.read_norm(config))


FAMILY = common.Family(
    {"qwen2": "Qwen2ForCausalLM"},
    read_stack,
    DEFAULTS,
    tokenizer_class="Qwen2Tokenizer",
    ignores_tokenizer_class=("qwen2",),
)
