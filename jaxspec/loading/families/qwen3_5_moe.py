"""The Qwen3.5 and 3.6 hybrids with a mixture of experts and a shared expert (text only)."""

from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import common, qwen3_5

_ARCHITECTURES = {
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
_DEFAULTS = {
    **qwen3_5.FAMILY.defaults,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def read_stack(config: Config) -> StackSpec:
    expert = MlpSpec(config.integer("moe_intermediate_size"))
    shared = MlpSpec(config.integer("shared_expert_intermediate_size"))
    experts = common.read_experts(config, expert, shared=shared)
    norm = common.read_norm(config, zero_centred=True)
    layers = [(mixer, experts) for mixer in qwen3_5.read_mixers(config, norm)]
    return common.pre_norm_stack(config, layers, norm)


FAMILY = qwen3_5.FAMILY._replace(
    architectures=_ARCHITECTURES,
    read_stack=read_stack,
    defaults=_DEFAULTS,
    ignores_tokenizer_class=tuple(_ARCHITECTURES),
)
