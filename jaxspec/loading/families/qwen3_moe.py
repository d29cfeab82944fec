"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from jaxspec.layers.experts import ExpertsSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def _mlp(config: Config, layer: int) -> MlpSpec | ExpertsSpec:
    is_sparse = (layer + 1) % config.integer("decoder_sparse_step", 1) == 0
    if not is_sparse or layer in config.integers("mlp_only_layers", []):
        return MlpSpec(config.integer("intermediate_size"))
    expert = MlpSpec(config.integer("moe_intermediate_size"))
    return common.read_experts(config, expert, renormalise=config.flag("norm_topk_prob"))


def read_stack(config: Config) -> StackSpec:
    norm, bias = common.read_norm(config), config.flag("attention_bias")
    window = config.integer("sliding_window", None) if config.flag("use_sliding_window") else None
    mixer = common.read_attention(config, qk_norm=norm, qkv_bias=bias, out_bias=bias, window=window)
    layers = [(mixer, _mlp(config, index)) for index in range(common.layer_count(config))]
    return common.pre_norm_stack(config, layers, norm)


FAMILY = common.Family(
    {"qwen3_moe": "Qwen3MoeForCausalLM"}, read_stack, _DEFAULTS, tokenizer_class="Qwen2Tokenizer"
)
