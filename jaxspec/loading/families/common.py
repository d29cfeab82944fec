"""What the families share: `Family` itself, and readers for the config keys that transformers 4 and 5 use."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.block import LayerSpec, MixerSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.rope import LAYER_TYPES, read_rope


class Family(NamedTuple):
    """How to read the checkpoints of one family of models."""

    architectures: Mapping[str, str]
    """For each `model_type` of the family, the class name that its config lists under `architectures`."""
    read_stack: Callable[[Config], StackSpec]
    """From the language model's config to a spec for each layer."""
    text_config: Callable[[Config], Config] = lambda config: config
    """Finds the language model's config, which a multimodal checkpoint nests."""
    tensor_name: Callable[[str], str | None] = lambda stored: stored
    """From a tensor's name in the checkpoint to its name in Llama's layout, or None to skip it.

    `save` stores the new names, so this must leave those as they are.
    """
    stops_at_eos_token: bool = False
    """Whether the tokenizer's `eos_token` is a stop token too, when there is no generation config."""
    has_mtp: bool = False
    """Whether its checkpoints may hold a multi-token prediction head, in tensors named `mtp.*`."""


def read_windows(config: Config, first_sliding: int | None = None) -> tuple[int | None, ...]:
    """Each layer's window. Without `layer_types`, the layers from `first_sliding` on slide."""
    layers = config.integer("num_hidden_layers")
    sliding = [first_sliding is not None and i >= first_sliding for i in range(layers)]
    if "layer_types" in config:
        types = config.strings("layer_types")
        if len(types) != layers or not set(types) <= set(LAYER_TYPES):
            config.refuse("layer_types", f"must list {layers} layers, each one of {LAYER_TYPES}.")
        sliding = [kind == "sliding_attention" for kind in types]
    return tuple(config.integer("sliding_window") if slides else None for slides in sliding)


def read_norm(config: Config, zero_centred: bool = False) -> NormSpec:
    return NormSpec(config.number("rms_norm_eps", 1e-6), zero_centred)


def read_attention(
    config: Config,
    default_head_dim: int | None = None,
    rotary_share: float | None = None,
    **fields: Any,
) -> AttentionSpec:
    """The heads and the RoPE. `fields` are the fields of `AttentionSpec` that depend on the family."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"must divide num_attention_heads={heads}.")
    head = config.integer("head_dim", default_head_dim or hidden // heads)
    if head % 2 or head == 0:
        config.refuse("head_dim", f"gives heads of width {head}. RoPE needs an even width.")
    rope = read_rope(config, head, rotary_share)
    return AttentionSpec(heads, kv_heads, head, rope, **{"scale": head**-0.5} | fields)


def with_windows(attention: AttentionSpec, windows: Iterable[int | None]) -> list[AttentionSpec]:
    return [dataclasses.replace(attention, window=window) for window in windows]


def swiglu_stack(
    config: Config, mixers: Iterable[MixerSpec], norm: NormSpec, mlp_bias: bool = False
) -> StackSpec:
    """A layer for each mixer, all with the same norms and the same SwiGLU MLP."""
    config.choice("hidden_act", ("silu", "swish"), "silu")
    mlp = MlpSpec(config.integer("intermediate_size"), mlp_bias)
    layers = tuple(LayerSpec(mixer, mlp, norm, norm) for mixer in mixers)
    return StackSpec(config.integer("hidden_size"), layers, norm)
