"""Every field that a draft's config may have: where it may stand, and what jaxspec does with it.

A field that jaxspec ignored could only lower the accepted length, which nobody would notice. So a
field is read, or known to be harmless, or refused, and any other gives a warning.
"""

import json
import warnings
from collections.abc import Container, Iterator
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import Config

BLOCK_SECTIONS = ("dspark_config", "dflash_config")
EAGLE_SECTION, LAYER_SECTION = "eagle_config", "transformer_layer_config"
EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"

_ALIASES = {
    "dspark_block_size": "block_size",
    "dspark_markov_head_type": "markov_head_type",
    "dspark_markov_rank": "markov_rank",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
    "is_causal": "causal",
    "use_aux_norm": "fc_norm",
}
READ = frozenset(
    """architectures attention_bias attention_mode aux_hidden_state_layer_ids block_size causal
    confidence_head_alpha confidence_head_input confidence_head_with_markov conv_group_size
    conv_kernel_size draft_vocab_size dspark_bonus_anchor eagle_aux_hidden_state_layer_ids
    enable_confidence_head fc_norm head_dim hidden_act hidden_size intermediate_size
    layer_types markov_head_type markov_rank mask_token_id max_position_embeddings
    max_window_layers mlp_bias model_type norm_before_fc norm_before_residual norm_output num_attention_heads
    num_aux_hidden_states num_hidden_layers num_key_value_heads num_target_layers
    original_max_position_embeddings partial_rotary_factor projector_type quantization_config
    rms_norm_eps rope_parameters rope_scaling rope_theta sample_from_anchor selector_rank selector_top_k
    sliding_window sliding_window_non_causal speculators_config speculators_model_type
    swa_window_size target_hidden_size target_layer_ids transformers_weights ttt_length
    use_sliding_window vocab_size""".split()  # noqa: SIM905
)
HARMLESS = frozenset(
    """_attn_implementation_autoset _name_or_path attention_dropout auto_map bos_token_id
    chunk_size_feed_forward draft_num_hidden_layers dtype embed_requires_grad eos_token_id
    has_no_defaults_at_init has_own_lm_head id2label initializer_range is_encoder_decoder label2id
    mask_token max_anchors num_anchors output_attentions output_hidden_states
    pad_token_id pretraining_tp problem_type return_dict speculators_version step_loss_decay
    target_model_name_or_path target_model_type tie_word_embeddings torch_dtype
    training_block_size transformers_version use_cache""".split()  # noqa: SIM905
)
"""These describe training, the tokenizer or the writer, or repeat what the tensors show."""
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("is_neox_style", "rope_is_neox_style", "use_aux_hidden_state"), (True,)),
    **dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("attention_value_scale", "logit_scale", "logits_scaling"), (1,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), (1,)),
    **dict.fromkeys(
        """add_swa_attention_sink_bias attention_chunk_size attention_multiplier attention_sink
        attention_sink_bias attention_sinks attn_logit_softcapping attn_output_gate bias
        conditional_head corrector kv_lora_rank layer_fusion no_rope_layer_interval
        num_experts num_local_experts parallel_drafting per_layer_config
        query_pre_attn_scalar rope_interleave shift_label use_mtp_layernorm use_swa""".split(),  # noqa: SIM905
        (False, {}),
    ),
}
"""The fields that change the arithmetic and are not implemented, with the values that do not."""
LOGIT_CAP = "final_logit_softcapping"
SCALES = {"output_multiplier": 1, "input_embedding_scale": 1, LOGIT_CAP: 0}
"""The fields that only some kinds of draft implement, with their neutral values."""


def flatten_sections(config: Config) -> Config:
    """Lift the nested settings to the top level, under one name each. Their copies must agree.

    EAGLE-3's nested taps stay where they are, since they are numbered differently.
    """
    values: dict[str, Any] = {}
    for owner in (config, *map(config.section, (*BLOCK_SECTIONS, EAGLE_SECTION))):
        for key, value in owner.values.items():
            name = _ALIASES.get(key, key)
            if (owner is config or key != EAGLE_TAPS) and values.setdefault(name, value) != value:
                other = json.dumps(values[name])
                owner.refuse(key, f"disagrees with another copy, {other}. Make them equal.")
    return Config(values, config.origin)


def _fields(config: Config) -> Iterator[tuple[Config, str, Any]]:
    sections = (*BLOCK_SECTIONS, EAGLE_SECTION, LAYER_SECTION)
    for owner in (config, *map(config.section, sections)):
        yield from ((owner, key, x) for key, x in owner.values.items() if key not in sections)


def _is_neutral(key: str, value: Any, scales: Container[str]) -> bool | None:
    """Return whether jaxspec computes what this field asks for, or None if it is unknown."""
    if key == "no_rope_layers":  # despite the name, 1 marks a layer that has RoPE
        return isinstance(value, list) and all(value)
    if key in SCALES:
        return key in scales or value == SCALES[key]
    if key in NEUTRAL:
        return value in NEUTRAL[key]
    return True if key in READ or key in HARMLESS or key in _ALIASES else None


def check_fields(config: Config, scales: Container[str], is_ours: bool) -> None:
    """Refuse the fields that are not implemented, and warn of those that are unknown.

    `scales` names those of `SCALES` that this draft implements. A draft that jaxspec wrote (`is_ours`)
    has always run without the others, so it only gets a warning.
    """
    unknown = []
    for owner, key, value in _fields(config):
        neutral = _is_neutral(key, value, scales)
        if neutral is False and not is_ours:
            feature = "(P-EAGLE) " if key == "parallel_drafting" else ""
            raise CheckpointError(
                f"{owner.describe(key)} {feature}is not supported. Use a draft without it."
            )
        unknown += [] if neutral else [key]
    if unknown:
        warnings.warn(
            f"{config.origin}: jaxspec ignores {', '.join(dict.fromkeys(unknown))}. The output stays "
            "exact, but the accepted length is lower if that changes what the draft computes.",
            stacklevel=4,
        )
