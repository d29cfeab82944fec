"""A stack's geometry from a config, in the spellings of transformers 4 and 5 alike."""

from typing import Any

from jaxspec.layers.geometry import Geometry
from jaxspec.layers.rope import Rope, llama3_rope, plain_rope, yarn_rope
from jaxspec.loading.config import REQUIRED, Config

LAYER_TYPES = ("full_attention", "sliding_attention")


def _rope_settings(config: Config) -> tuple[Config, str]:
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    key = "rope_type" if "rope_type" in settings else "type"
    return settings, settings.choice(key, ("default", "llama3", "yarn"), "default")


def read_rope(config: Config, head: int, rotary_share: float | None) -> Rope:
    """`rotary_share` is the default for a family in which RoPE may turn only part of a head."""
    settings, kind = _rope_settings(config)
    for layer_type in LAYER_TYPES:
        if layer_type in settings:
            settings.refuse(layer_type, "is not supported. All layers must share one RoPE.")
    levels, key = (settings, config.section("rope_parameters"), config), "partial_rotary_factor"
    theta = next((c.number("rope_theta") for c in levels if "rope_theta" in c), 1e4)
    owner = next((c for c in levels if key in c), config)
    width = int(
        head * (owner.number(key, rotary_share) if rotary_share else owner.choice(key, (1,), 1))
    )
    if width % 2 or not 0 < width <= head:
        owner.refuse(key, f"makes RoPE turn {width} of {head} elements. It needs an even number.")
    if kind == "default":
        return plain_rope(width, theta)
    factor = settings.number("factor")
    original = settings.integer(
        "original_max_position_embeddings",
        config.integer("max_position_embeddings", None) or REQUIRED,
    )
    if kind == "llama3":
        low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        if high <= low:
            settings.refuse("high_freq_factor", f"must be above low_freq_factor={low}.")
        return llama3_rope(width, theta, factor, original, low, high)
    for key in ("mscale", "mscale_all_dim"):
        if key in settings:
            settings.refuse(key, "is not supported. Give YaRN's scale as attention_factor.")
    return yarn_rope(
        width,
        theta,
        factor,
        original,
        fast=settings.number("beta_fast", 32),
        slow=settings.number("beta_slow", 1),
        truncate=settings.flag("truncate", True),
        gain=settings.number("attention_factor", None),
    )


def read_max_context(config: Config) -> int:
    """`max_position_embeddings`, or more where YaRN stretches the context beyond it."""
    limit = config.integer("max_position_embeddings")
    settings, kind = _rope_settings(config)
    if kind != "yarn":
        return limit
    original = settings.integer("original_max_position_embeddings", limit)
    return max(limit, int(original * settings.number("factor")))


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


def read_geometry(
    config: Config,
    default_head: int | None = None,
    rotary_share: float | None = None,
    **traits: Any,
) -> Geometry:
    """`traits` are the fields of `Geometry` that depend on the family."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"must divide num_attention_heads={heads}.")
    head = config.integer("head_dim", default_head or hidden // heads)
    if head % 2 or head == 0:
        config.refuse("head_dim", f"gives heads of width {head}. RoPE needs an even width.")
    config.choice("hidden_act", ("silu", "swish"), "silu")
    return Geometry(
        hidden=hidden,
        intermediate=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head=head,
        eps=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head, rotary_share),
        **traits,
    )
