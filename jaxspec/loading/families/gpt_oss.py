"""gpt-oss: a mixture of experts in MXFP4, attention sinks, and a window in every other layer."""

from jaxspec.layers.activations import ClampedSwiglu
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common
from jaxspec.loading.families.stacked_experts import split_interleaved

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def text_config(config: Config) -> Config:
    """Fill in YaRN, which is this family's default, and the dtype, which its MXFP4 releases leave out."""
    if "quantization_config" in config:
        config = config.with_defaults({"torch_dtype": "bfloat16"})
    if "rope_scaling" in config or "rope_parameters" in config:
        return config
    return config.with_values({"rope_parameters": _YARN})


def read_stack(config: Config) -> StackSpec:
    bias = config.flag("attention_bias", True)
    attention = common.read_attention(config, qkv_bias=bias, out_bias=bias, sinks=True)
    windows = common.read_windows(config, lambda layer: layer % 2 == 0)
    swiglu = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    expert = MlpSpec(config.integer("intermediate_size"), bias=True, activation=swiglu)
    experts = common.read_experts(config, expert, router="router")
    layers = [(mixer, experts) for mixer in common.with_windows(attention, windows)]
    return common.pre_norm_stack(config, layers, common.read_norm(config))


FAMILY = common.Family(
    {"gpt_oss": "GptOssForCausalLM"},
    read_stack,
    _DEFAULTS,
    text_config,
    split_experts=split_interleaved,
)
