"""The `Family` type, and the config readers that families share (for transformers 4 and 5)."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.block import LayerSpec, MixerSpec
from jaxspec.layers.experts import ExpertsSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families.stacked_experts import MAX_EXPERTS, Split, split_halves
from jaxspec.loading.rope import LAYER_TYPES, read_rope

MAX_LAYERS, MAX_HEAD_DIM = 1024, 4096
SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
"""The defaults that most families share."""
_WRAPPED, _BARE = ("model.model.", "model.lm_head."), ("embed_tokens.", "layers.", "norm.")

Fusions = Mapping[str, Mapping[str, int]]
"""Maps the name of each fused layer to the names of its parts, in order, and their rows."""


def llama_name(stored: str) -> str:
    """Give a tensor's name exactly the prefix of a causal LM, as transformers does when it loads.

    A checkpoint of the bare model has no `model.`, and one of a wrapped model has it twice.
    """
    name = stored.removeprefix("model.") if stored.startswith(_WRAPPED) else stored
    return f"model.{name}" if name.startswith(_BARE) else name


class Family(NamedTuple):
    """How to read the checkpoints of one family of models."""

    architectures: Mapping[str, str]
    """Maps each `model_type` of the family to the class name in its config's `architectures`."""
    read_stack: Callable[[Config], StackSpec]
    """Reads the architecture of every layer from the language model's config."""
    defaults: Mapping[str, Any]
    """The values that transformers gives the sizes that a config leaves out."""
    text_config: Callable[[Config], Config] = lambda config: config
    """Finds the language model's config, which a multimodal checkpoint nests."""
    tensor_name: Callable[[str], str | None] = llama_name
    """Maps a tensor's name in the checkpoint to its name in Llama's layout, or to None to skip it.

    `save` stores the mapped names, so this function must return a mapped name unchanged.
    """
    tokenizer_class: str = "TokenizersBackend"
    """The class that transformers uses for the tokenizer, if `tokenizer_config.json` names none."""
    ignores_tokenizer_class: tuple[str, ...] = ()
    """The values of `model_type` for which it uses that class whatever the file names."""
    has_mtp: bool = False
    """Whether checkpoints may hold a multi-token prediction head, in tensors named `mtp.*`."""
    fusions: Callable[[LayerSpec], Fusions] = lambda _: {}
    """Lists the linear layers of an attention layer that the checkpoint stores as one."""
    split_experts: Split = split_halves
    """Splits a tensor that holds all the experts of a layer."""
    scales_embedding: bool = False
    """Whether the embedding is multiplied by the square root of the hidden size."""
    caps_logits: bool = False
    """Whether `final_logit_softcapping` applies."""
    reads_per_layer_config: bool = False
    """Whether `read_stack` applies `per_layer_config`, which is otherwise refused."""

    def language_config(self, config: Config) -> Config:
        """Return the language model's config, with the defaults filled in."""
        return self.text_config(config).with_defaults(self.defaults)


def layer_count(config: Config) -> int:
    return config.integer("num_hidden_layers", most=MAX_LAYERS)


def read_windows(
    config: Config, slides: Callable[[int], bool] = lambda _: False
) -> tuple[int | None, ...]:
    """Return each layer's sliding window, or None for a layer with full attention.

    The config's `layer_types` says which layers have a window. If it is absent, `slides` says so from
    a layer's index.
    """
    layers = layer_count(config)
    sliding = list(map(slides, range(layers)))
    if "layer_types" in config:
        types = config.strings("layer_types")
        if len(types) != layers or not set(types) <= set(LAYER_TYPES):
            config.refuse("layer_types", f"must list {layers} layers, each one of {LAYER_TYPES}.")
        sliding = [kind == "sliding_attention" for kind in types]
    return tuple(config.integer("sliding_window") if has_one else None for has_one in sliding)


def read_norm(config: Config, zero_centred: bool = False) -> NormSpec:
    return NormSpec(config.number("rms_norm_eps", 1e-6), zero_centred)


def read_attention(
    config: Config,
    default_head_dim: int | None = None,
    rotary_fraction: float | None = None,
    **fields: Any,
) -> AttentionSpec:
    """Read the head counts, head size and RoPE. `fields` sets the rest of the `AttentionSpec`."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"must divide num_attention_heads={heads}.")
    head = config.integer("head_dim", default_head_dim or hidden // heads)
    if head % 2 or not 0 < head <= MAX_HEAD_DIM:
        advice = f"RoPE needs an even width, and the limit is {MAX_HEAD_DIM:,}."
        config.refuse("head_dim", f"gives heads of width {head}. {advice}")
    rope = read_rope(config, head, rotary_fraction)
    return AttentionSpec(heads, kv_heads, head, rope, **{"scale": head**-0.5} | fields)


def with_windows(attention: AttentionSpec, windows: Iterable[int | None]) -> list[AttentionSpec]:
    return [dataclasses.replace(attention, window=window) for window in windows]


def read_experts(
    config: Config, expert: MlpSpec, top_k: str = "num_experts_per_tok", **fields: Any
) -> ExpertsSpec:
    """Read how many experts a layer has, and how many of them the key `top_k` gives each token."""
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count = config.integer(key, most=MAX_EXPERTS)
    return ExpertsSpec(expert, count, config.integer(top_k, most=count), **fields)


def pre_norm_stack(
    config: Config, sublayers: Iterable[tuple[MixerSpec, MlpSpec | ExpertsSpec]], norm: NormSpec
) -> StackSpec:
    """Build a stack with one layer for each pair of a mixer and an MLP, all with the same norms."""
    config.choice("hidden_act", ("silu", "swish"), "silu")
    layers = tuple(LayerSpec(mixer, mlp, norm, norm) for mixer, mlp in sublayers)
    return StackSpec(config.integer("hidden_size"), layers, norm)


def swiglu_stack(
    config: Config, mixers: Iterable[MixerSpec], norm: NormSpec, mlp_bias: bool = False
) -> StackSpec:
    """Build a stack with one layer for each mixer, all with the same norms and SwiGLU MLP."""
    mlp = MlpSpec(config.integer("intermediate_size"), mlp_bias)
    return pre_norm_stack(config, ((mixer, mlp) for mixer in mixers), norm)
