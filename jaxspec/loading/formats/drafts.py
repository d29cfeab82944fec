"""The published formats of trained drafts: telling them apart, and reading their configs."""

import copy
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxspec.drafts.block import BlockConfig
from jaxspec.drafts.dflash2 import DFlash2Config
from jaxspec.drafts.eagle3 import Eagle3Config
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.families import FAMILIES, common, is_language_model, qwen2
from jaxspec.loading.formats.draft_fields import (
    BLOCK_SECTIONS,
    EAGLE_SECTION,
    EAGLE_TAPS,
    LAYER_SECTION,
    LOGIT_CAP,
    SCALES,
    flatten_sections,
)
from jaxspec.plan import MAX_DEPTH
from jaxspec.protocols import Taps
from jaxspec.specs import TargetSpec
from jaxspec.targets.checkpoint_meta import CheckpointMeta

_EAGLE_DEPTH = 5  # where the config names none
_OTHER_TARGET = "Use a draft made for this target."


class DraftFormat(NamedTuple):
    """A published draft format: the project that defined the layout, and the kind of draft."""

    writer: Literal["speculators", "deepspec", "z-lab", "flat"]
    """The project whose layout the files follow. SpecForge writes any of the last three."""
    kind: Literal["block", "dflash2", "eagle3"]

    @property
    def scales(self) -> tuple[str, ...]:
        """The config's scales and caps that a draft of this format applies."""
        return tuple(SCALES) if self.kind == "dflash2" else (LOGIT_CAP,) * (self == Z_LAB_DFLASH)


Z_LAB_DFLASH = DraftFormat("z-lab", "block")
_ARCHITECTURES = {
    "Qwen3Eagle3Model": DraftFormat("deepspec", "eagle3"),
    "Qwen3DSparkModel": DraftFormat("deepspec", "block"),
    "DSparkDraftModel": DraftFormat("deepspec", "block"),
    "DFlashDraftModel": Z_LAB_DFLASH,
    "DFlash2DraftModel": DraftFormat("z-lab", "dflash2"),
    "LlamaForCausalLMEagle3": DraftFormat("flat", "eagle3"),
    "Eagle3LlamaForCausalLM": DraftFormat("flat", "eagle3"),
    "Eagle3Qwen3ForCausalLM": DraftFormat("flat", "eagle3"),
}
_TAP_NORMS = {
    f"aux_norm_{x}.weight": f"fc_norm.{i}.weight" for i, x in enumerate(("low", "mid", "high"))
}


def draft_tensor_name(stored: str) -> str:
    """Map a stored tensor name to jaxspec's name, since the formats spell some differently."""
    name = re.sub(r"^midlayer\.", "layers.0.", stored.removeprefix("logit_head."))
    return re.sub(r"_codebook\.weight$", "_codebook", _TAP_NORMS.get(name, name))


def detect_format(config: Config) -> DraftFormat | None:
    """Detect a draft's format from its config. Return None for an ordinary language model."""
    config = flatten_sections(config)
    names = config.strings("architectures")
    if "speculators_model_type" in config:
        kind = config.choice("speculators_model_type", ("dflash", "dspark", "dflash2", "eagle3"))
        return DraftFormat("speculators", "block" if kind in ("dflash", "dspark") else kind)
    if config.choice("projector_type", ("dflash", "dspark"), None) == "dspark":
        return DraftFormat("deepspec", "block")
    if len(names) == 1 and names[0] in _ARCHITECTURES:
        return _ARCHITECTURES[names[0]]
    if names == ["LlamaForCausalLM"] and "draft_vocab_size" in config:
        return DraftFormat("flat", "eagle3")
    family = FAMILIES.get(str(config.values.get("model_type")))
    known = [name for name in names if family and is_language_model(name, family)]
    plain_model = all(name.endswith("ForCausalLM") or name in known for name in names)
    if "draft_vocab_size" in config or not plain_model:
        config.refuse(
            "architectures",
            "is not supported. A draft is a DSpark, a DFlash, a DFlash2, an EAGLE-3 or a plain model.",
        )
    return None


def stores_copies(values: Mapping[str, Any], form: DraftFormat) -> tuple[str, ...]:
    """Name the embedding and LM head tensors that a format stores even if they are the target's."""
    specforge = any(name in values for name in BLOCK_SECTIONS)
    if form.writer == "deepspec" and not specforge:
        return ("embed_tokens.weight", "lm_head.weight")
    return ("lm_head.weight",) if form.writer in ("speculators", "flat") else ()


def _layer_config(config: Config, form: DraftFormat) -> Config:
    nested = form.writer == "speculators"
    return config.section(LAYER_SECTION, REQUIRED) if nested else config


def _read_stack(config: Config, layers: Config, target: TargetSpec, qk_norm: bool) -> StackSpec:
    """Check that the draft suits the target and is supported, then read its architecture."""
    for owner, key, expected, default in (
        (layers, "hidden_size", target.hidden_size, REQUIRED),
        (layers, "vocab_size", target.vocab_size, REQUIRED),
        (config, "target_hidden_size", target.hidden_size, target.hidden_size),
        (config, "num_target_layers", target.layers, target.layers),
    ):
        if owner.integer(key, default) != expected:
            owner.refuse(key, f"does not match the target's {expected}. {_OTHER_TARGET}")
    config.choice("attention_mode", ("gqa",), "gqa")
    norm, bias = common.read_norm(layers), layers.flag("attention_bias")
    attention = common.read_attention(
        layers, qk_norm=norm if qk_norm else None, qkv_bias=bias, out_bias=bias
    )
    mixers = common.with_windows(attention, _read_windows(config, layers))
    return common.swiglu_stack(layers, mixers, norm, layers.flag("mlp_bias"))


def _read_windows(config: Config, layers: Config) -> tuple[int | None, ...]:
    """Read each layer's window. Without `layer_types`, a Qwen3 config has its family's rule."""
    if "swa_window_size" in config:
        window = {"sliding_window": config.integer("swa_window_size")}
        layers = Config(layers.values | window, layers.origin)
    if "layer_types" not in layers and layers.values.get("model_type") == "qwen3":
        return qwen2.read_qwen_windows(layers.with_defaults(qwen2.DEFAULTS))
    return common.read_windows(layers)


def _taps(config: Config, key: str, offset: int, target: TargetSpec) -> Taps:
    """Read the layer ids under `key`, and convert them to taps by adding `offset`.

    The offset is 1 for a format whose ids mean a layer's output, and 0 if they mean its input.
    """
    if key not in config:
        config.refuse(key, "is missing. Add it, or pass taps to load_draft.")
    taps = tuple(index + offset for index in config.integers(key))
    if not taps or not all(0 <= tap <= target.layers for tap in taps):
        config.refuse(
            key,
            f"must list ids from {-offset} to {target.layers - offset} for a target of "
            f"{target.layers} layers. {_OTHER_TARGET}",
        )
    return taps


def _logit_cap(config: Config) -> float | None:
    return config.number(LOGIT_CAP) if config.values.get(LOGIT_CAP, 0) != 0 else None


def _dflash2(config: Config, hidden: int, vocab_size: int) -> DFlash2Config:
    if hidden % config.integer("conv_group_size"):
        config.refuse("conv_group_size", f"must divide hidden_size={hidden}.")
    return DFlash2Config(
        lags=config.integer("conv_kernel_size"),
        group_size=config.integer("conv_group_size"),
        rank=config.integer("selector_rank"),
        candidates=config.integer("selector_top_k", most=vocab_size),
        embedding_scale=config.number("input_embedding_scale", 1.0),
        logit_scale=config.number("output_multiplier", 1.0),
        logit_cap=_logit_cap(config),
    )


def _tap_fields(config: Config) -> list[tuple[Config, str, int]]:
    """List the fields of a flattened config that state taps, each with its `offset` for `_taps`."""
    offsets = {"aux_hidden_state_layer_ids": 0, EAGLE_TAPS: 0, "target_layer_ids": 1}
    return [(config, key, offset) for key, offset in offsets.items() if key in config]


def _stated_taps(fields: list[tuple[Config, str, int]], target: TargetSpec) -> Taps:
    """Read the taps from the first of `fields`, and check that the others agree."""
    taps = _taps(*fields[0], target)
    for owner, key, offset in fields[1:]:
        if _taps(owner, key, offset, target) != taps:
            owner.refuse(key, f"gives other taps than {fields[0][1]}. Pass taps to load_draft.")
    return taps


def with_taps(stored: Config, form: DraftFormat, taps: Taps) -> Config:
    """Return a copy of a stored config, with `taps` wherever it or its format keeps them."""
    values, ids = copy.deepcopy(dict(stored.as_given)), [tap - 1 for tap in taps]
    if form.writer == "speculators" and form.kind != "eagle3":
        values["aux_hidden_state_layer_ids"] = list(taps)
    elif form.writer != "deepspec" and form.kind == "eagle3":
        values[EAGLE_TAPS] = list(taps)
    elif not (sections := [values[name] for name in BLOCK_SECTIONS if name in stored]):
        values["target_layer_ids"] = ids
    else:
        sections[0]["target_layer_ids"] = ids
    if form.writer == "flat" or EAGLE_SECTION in stored:  # SGLang reads only this copy
        values[EAGLE_SECTION] = stored.section(EAGLE_SECTION).values | {EAGLE_TAPS: ids}
    copies = {"target_layer_ids": ids, "dspark_target_layer_ids": ids}
    copies |= {"aux_hidden_state_layer_ids": list(taps), EAGLE_TAPS: list(taps)}
    for owner in (values, *(values[name] for name in BLOCK_SECTIONS if name in stored)):
        owner |= {key: copied for key, copied in copies.items() if key in owner}
    values.pop("num_aux_hidden_states", None)
    return Config(values, stored.origin)


def read_block(
    stored: Config, form: DraftFormat, target: TargetSpec, threshold: float
) -> BlockConfig:
    """Read the config of a DFlash, DFlash2 or DSpark draft, in any of the supported formats."""
    config = flatten_sections(stored)
    speculators, layers = form.writer == "speculators", _layer_config(config, form)
    vocab_size = config.integer("draft_vocab_size", target.vocab_size, most=target.vocab_size)
    stack = _read_stack(config, layers, target, qk_norm=True)
    usual = not config.flag("dspark_bonus_anchor", form.writer != "deepspec")
    next_token = config.flag("sample_from_anchor", usual)
    rank = config.integer("markov_rank", 0, least=0)
    markov = config.choice("markov_head_type", ("vanilla", "gated", "rnn"), "vanilla")
    if config.values.get("confidence_head_input") == "pre_norm":
        config.refuse("confidence_head_input", "is not supported. Use a draft without it.")
    trained = config.values.get("confidence_head_alpha", 0) != 0
    confident = config.flag("enable_confidence_head", trained)
    if threshold and not confident:
        config.refuse("enable_confidence_head", "is off. Leave out confidence_threshold.")
    joint = config.flag("confidence_head_with_markov")
    causal_override = config.flag("causal", None)
    # In vLLM, only a speculators DFlash has sliding layers that are non-causal by default.
    is_speculators_dflash = config.values.get("speculators_model_type") == "dflash"
    sliding_is_causal = not config.flag("sliding_window_non_causal", is_speculators_dflash)
    usual_taps = ("aux_hidden_state_layer_ids", 0) if speculators else ("target_layer_ids", 1)
    causal = (layer.attention.window is not None and sliding_is_causal for layer in stack.layers)
    return BlockConfig(
        stack=stack,
        causal=tuple(usual if causal_override is None else causal_override for usual in causal),
        block_size=config.integer("block_size", least=1 if next_token else 2, most=MAX_DEPTH + 1),
        layout="next-token" if next_token else "in-place",
        mask_token=config.integer("mask_token_id", least=0, most=target.vocab_size - 1),
        taps=_stated_taps(_tap_fields(config) or [(config, *usual_taps)], target),
        vocab_size=vocab_size,
        meta=CheckpointMeta.of(stored.as_given),
        markov=markov if rank else None,
        markov_rank=rank,
        confidence=("hidden+markov" if joint else "hidden") if confident else None,
        confidence_threshold=threshold,
        dflash2=_dflash2(config, stack.hidden, vocab_size) if form.kind == "dflash2" else None,
        embedding_scale=target.embedding_scale if form == Z_LAB_DFLASH else 1.0,
        logit_cap=_logit_cap(config) if form == Z_LAB_DFLASH else None,
    )


def _eagle_taps(config: Config, form: DraftFormat, target: TargetSpec) -> Taps:
    """Read an EAGLE-3 draft's taps. The default is an early, a middle and a late layer."""
    fields, nested = _tap_fields(config), config.section(EAGLE_SECTION)
    # The nested ids are SGLang's, which count outputs. A config for vLLM may just repeat its own.
    if EAGLE_TAPS in nested and nested.values[EAGLE_TAPS] != config.values.get(EAGLE_TAPS):
        fields.append((nested, EAGLE_TAPS, 1))
    if fields or form.writer == "deepspec":
        taps = _stated_taps(fields or [(config, "target_layer_ids", 1)], target)
    elif target.layers < 3:
        config.refuse(EAGLE_TAPS, f"is missing, and the target has {target.layers} layers. Add it.")
    else:
        taps = (2, target.layers // 2, target.layers - 3)
    config.choice("num_aux_hidden_states", (len(taps),), None)
    return taps


def _eagle_depth(config: Config) -> int:
    """Read the default depth: the config's number of speculative tokens, or its training depth."""
    methods = config.section("speculators_config").values.get("proposal_methods")
    if isinstance(methods, list) and methods and isinstance(methods[0], dict):
        return Config(methods[0], config.origin).integer("speculative_tokens", _EAGLE_DEPTH)
    return config.integer("ttt_length", _EAGLE_DEPTH)


def read_eagle3(stored: Config, form: DraftFormat, target: TargetSpec) -> Eagle3Config:
    """Read the config of an EAGLE-3 draft, in any of the supported formats."""
    config = flatten_sections(stored)
    speculators, layers = form.writer == "speculators", _layer_config(config, form)
    layers.choice("num_hidden_layers", (1,))
    # Engines disagree on this default for a speculators file, so such a file must state the value.
    residual_default = REQUIRED if speculators else False
    return Eagle3Config(
        stack=_read_stack(config, layers, target, layers.values.get("model_type") == "qwen3"),
        taps=_eagle_taps(config, form, target),
        vocab_size=config.integer("draft_vocab_size", target.vocab_size, most=target.vocab_size),
        default_depth=_eagle_depth(config),
        meta=CheckpointMeta.of(stored.as_given),
        norm_before_residual=config.flag("norm_before_residual", residual_default),
        norm_before_fc=config.flag("norm_before_fc"),
        norm_each_tap=config.flag("fc_norm"),
        norm_output=config.flag("norm_output"),
    )
