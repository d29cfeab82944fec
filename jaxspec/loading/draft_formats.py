"""The published formats of trained drafts: telling them apart, and reading their configs."""

import json
from typing import Literal, NamedTuple

from jaxspec.drafts.block import BlockConfig
from jaxspec.layers.decoder import Geometry
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.geometry import read_geometry, read_windows
from jaxspec.plan import MAX_DEPTH
from jaxspec.protocols import TargetSpec

_OTHER_TARGET = "Use a draft made for this target."
_SECTIONS = ("dspark_config", "dflash_config")
_UNSUPPORTED_FLAGS = ("use_swa", "attention_sink", "attention_sinks", "attention_sink_bias")


class Format(NamedTuple):
    writer: Literal["speculators", "deepspec", "z-lab"]  # SpecForge writes as one of the last two
    kind: Literal["block"]


def flatten(config: Config) -> Config:
    """Lift the nested draft settings to the top level. Copies of one setting must agree."""
    values = dict(config.values)
    for name in _SECTIONS:
        section = config.section(name)
        for key, value in section.values.items():
            if values.setdefault(key, value) != value:
                section.refuse(
                    key, f"disagrees with another copy, {json.dumps(values[key])}. Make them equal."
                )
    return Config(values, config.origin)


def detect(config: Config) -> Format | None:
    """The format of a flattened config, or None for a plain model."""
    names = config.strings("architectures")
    if "speculators_model_type" in config:
        config.choice("speculators_model_type", ("dflash", "dspark"))
        return Format("speculators", "block")
    projector = config.choice("projector_type", ("dflash", "dspark"), None)
    if names in (["Qwen3DSparkModel"], ["DSparkDraftModel"]) or projector == "dspark":
        return Format("deepspec", "block")
    if names == ["DFlashDraftModel"]:
        return Format("z-lab", "block")
    if "draft_vocab_size" in config or not all(name.endswith("ForCausalLM") for name in names):
        config.refuse(
            "architectures", "is not supported. A draft is a DFlash, a DSpark or a plain model."
        )
    return None


def _geometry(config: Config, layers: Config, target: TargetSpec) -> Geometry:
    """The draft's layers, once the config is known to suit the target."""
    for owner, key, expected, default in (
        (layers, "hidden_size", target.hidden_size, REQUIRED),
        (layers, "vocab_size", target.vocab_size, REQUIRED),
        (config, "target_hidden_size", target.hidden_size, target.hidden_size),
        (config, "num_target_layers", target.layers, target.layers),
    ):
        if owner.integer(key, default) != expected:
            owner.refuse(key, f"does not match the target's {expected}. {_OTHER_TARGET}")
    for owner in (config, layers):
        for key in ("quantization_config", "kv_lora_rank", *_UNSUPPORTED_FLAGS):
            if owner.values.get(key):
                owner.refuse(key, "is not supported. Use a draft without it.")
    config.choice("attention_mode", ("gqa",), "gqa")
    biased = layers.flag("attention_bias")
    return read_geometry(
        layers, windows=read_windows(layers), head_norms=True, qkv_bias=biased, out_bias=biased
    )


def _taps(config: Config, key: str, offset: int, target: TargetSpec) -> tuple[int, ...]:
    """Some formats count a layer's output and some its input, so `offset` is 1 or 0."""
    taps = tuple(index + offset for index in config.integers(key))
    if not taps or not all(0 <= tap <= target.layers for tap in taps):
        config.refuse(
            key,
            f"must list ids from {-offset} to {target.layers - offset} for a target of "
            f"{target.layers} layers. {_OTHER_TARGET}",
        )
    return taps


def read_block(config: Config, form: Format, target: TargetSpec, threshold: float) -> BlockConfig:
    speculators = form.writer == "speculators"
    layers = config.section("transformer_layer_config", REQUIRED) if speculators else config
    geometry = _geometry(config, layers, target)
    next_token = config.flag("sample_from_anchor", form.writer == "deepspec")
    rank = config.integer("markov_rank", 0, least=0)
    markov = config.choice("markov_head_type", ("vanilla", "gated", "rnn"), "vanilla")
    if config.values.get("confidence_head_input") == "pre_norm":
        config.refuse("confidence_head_input", "is not supported. Use a draft without it.")
    trained = config.values.get("confidence_head_alpha", 0) != 0
    confident = config.flag("enable_confidence_head", trained)
    if threshold and not confident:
        config.refuse("enable_confidence_head", "is off. Leave out confidence_threshold.")
    joint = config.flag("confidence_head_with_markov")
    forced = config.flag("is_causal", config.flag("causal", None))
    sliding_is_causal = not config.flag("sliding_window_non_causal")
    key, offset = ("aux_hidden_state_layer_ids", 0) if speculators else ("target_layer_ids", 1)
    return BlockConfig(
        geometry=geometry,
        causal=tuple(
            window is not None and sliding_is_causal if forced is None else forced
            for window in geometry.windows
        ),
        block_size=config.integer("block_size", least=1 if next_token else 2, most=MAX_DEPTH + 1),
        layout="next-token" if next_token else "in-place",
        mask_token=config.integer("mask_token_id", least=0, most=target.vocab_size - 1),
        taps=_taps(config, key, offset, target),
        vocab_size=config.integer("draft_vocab_size", target.vocab_size, most=target.vocab_size),
        markov=markov if rank else None,
        markov_rank=rank,
        confidence=("hidden+markov" if joint else "hidden") if confident else None,
        confidence_threshold=threshold,
    )
