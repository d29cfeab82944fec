"""Tiny configs of the Gemma families and of those with experts, as changes to `TINY`."""

import functools
import json

import jaxspec
from tests.support import HYBRID, TINY

SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GEMMA4 = SLIDING | {
    "model_type": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
FAMILIES = {
    "qwen3_moe": EXPERTS | {"model_type": "qwen3_moe"},
    "qwen3_5_moe": HYBRID
    | EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 64,
    },
    "gpt_oss": SLIDING
    | {
        "model_type": "gpt_oss",
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "swiglu_limit": 1.5,
    },
    "gemma3": SLIDING | {"model_type": "gemma3_text", "query_pre_attn_scalar": 12},
    "gemma4": GEMMA4,
    "gemma4_moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
}


def config_of(family, **changes):
    return json.loads(json.dumps(TINY | FAMILIES[family] | changes))


@functools.cache
def tiny_family(family, weights="random", mesh=None, seed=0, **changes):
    return jaxspec.load_target(config_of(family, **changes), weights=weights, mesh=mesh, seed=seed)
