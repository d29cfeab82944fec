"""Reading a RoPE from a config: unscaled, or with linear, Llama 3, YaRN, LongRoPE or proportional scaling.

The config keys of both transformers 4 and transformers 5 are accepted.
"""

import math
import warnings

import numpy as np

from jaxspec.layers.rope import Rope
from jaxspec.loading.config import REQUIRED, Config

LAYER_TYPES = ("full_attention", "sliding_attention")
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ORIGINAL = "original_max_position_embeddings"


def _rope_settings(config: Config) -> tuple[Config, str]:
    """Return the config's RoPE section, and the kind of scaling that it names."""
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    key = "rope_type" if "rope_type" in settings else "type"
    return settings, settings.choice(key, _KINDS, "default")


def read_rope(config: Config, head: int, rotary_fraction: float | None) -> Rope:
    """Read the RoPE for heads of width `head`, and apply any scaling to its frequencies.

    `rotary_fraction` is the default `partial_rotary_factor` of a family whose RoPE may rotate only
    part of each head. If it is None, the whole head must be rotated.
    """
    settings, kind = _rope_settings(config)
    for layer_type in LAYER_TYPES:
        if layer_type in settings:
            settings.refuse(layer_type, "is not supported. All layers must share one RoPE.")
    levels, key = (settings, config), "partial_rotary_factor"
    theta = next((c.number("rope_theta") for c in levels if "rope_theta" in c), 1e4)
    if config.section("rope_parameters").number("rope_theta", theta) != theta:
        warnings.warn(
            f"{config.origin}: rope_scaling replaces all of rope_parameters, as in transformers, so "
            f"rope_theta is {theta:g}. To keep the other value, copy rope_theta into rope_scaling.",
            stacklevel=2,
        )
    owner = next((c for c in levels if key in c), config)
    if kind == "proportional":  # the frequencies of a whole head, of which only the fastest turn
        pairs = np.arange(head // 2)
        turned = theta ** (-2 * pairs / head) * (pairs < owner.number(key, 1) * head // 2)
        return Rope(theta, tuple((turned / settings.number("factor", 1)).tolist()))
    share = owner.number(key, rotary_fraction) if rotary_fraction else owner.choice(key, (1,), 1)
    width = int(head * share)
    if width % 2 or not 0 < width <= head:
        owner.refuse(key, f"makes RoPE turn {width} of {head} elements. It needs an even number.")
    frequencies = theta ** (-np.arange(0, width, 2) / width)
    if kind == "default":
        return Rope(theta, tuple(frequencies.tolist()))
    if kind == "linear":
        return Rope(theta, tuple((frequencies / settings.number("factor")).tolist()))
    if kind == "longrope":
        scaled = frequencies / _long_rope_factors(settings, "short_factor", width)
        return Rope(theta, tuple(scaled.tolist()), _long_rope_gain(config, settings))
    original, factor = _extension(config, settings)
    if kind == "llama3":
        unscaled, gain = _llama3_ramp(settings, original * frequencies / (2 * math.pi)), 1.0
    else:
        if theta <= 1:
            config.refuse("rope_theta", "must be above 1 for YaRN.")
        unscaled, gain = _yarn_ramp(settings, width, theta, original), _yarn_gain(settings, factor)
    unscaled = np.clip(unscaled, 0, 1)
    return Rope(theta, tuple((frequencies * (unscaled + (1 - unscaled) / factor)).tolist()), gain)


def _original_context(config: Config, settings: Config) -> int:
    """Return the context that the model was trained with."""
    limit = config.integer("max_position_embeddings", None)
    return (config if _ORIGINAL in config else settings).integer(_ORIGINAL, limit or REQUIRED)


def _extension(config: Config, settings: Config) -> tuple[int, float]:
    """Return the original context, and the factor that extends it."""
    original, limit = (
        _original_context(config, settings),
        config.integer("max_position_embeddings", None),
    )
    is_implied = limit and "factor" in settings.as_given  # a null factor follows from the contexts
    return original, settings.number("factor", limit / original if is_implied else REQUIRED)


def _long_rope_factors(settings: Config, key: str, width: int) -> list[float]:
    factors = settings.numbers(key)
    if len(factors) != width // 2:
        settings.refuse(
            key, f"has {len(factors)} factors. It needs {width // 2}, one for each pair."
        )
    return factors


def _long_rope_gain(config: Config, settings: Config) -> float:
    original = _original_context(config, settings)
    if original == 1:
        config.refuse(_ORIGINAL, "must be above 1 for LongRoPE.")
    factor = settings.number("factor", config.integer("max_position_embeddings") / original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return settings.number("attention_factor", usual)


def _yarn_gain(settings: Config, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = gain(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        usual = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    return settings.number("attention_factor", usual)


def _llama3_ramp(settings: Config, rotations: np.ndarray) -> np.ndarray:
    """Return the share of each frequency that Llama 3 leaves unscaled, before clipping to [0, 1].

    `rotations` is the number of full rotations that each frequency makes in the original context.
    """
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        settings.refuse("high_freq_factor", f"must be above low_freq_factor={low}.")
    return (rotations - low) / (high - low)


def _yarn_ramp(settings: Config, width: int, theta: float, original: int) -> np.ndarray:
    """Return the share of each frequency that YaRN leaves unscaled, before clipping to [0, 1].

    The share falls from 1 at `beta_fast` rotations in the original context to 0 at `beta_slow`
    rotations (Peng et al., 2023).
    """
    start, end = (
        width * math.log(original / (2 * math.pi * rotations)) / (2 * math.log(theta))
        for rotations in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.flag("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, width - 1)
    return 1 - (np.arange(width // 2) - start) / ((end - start) or 1e-3)


def read_max_context(config: Config) -> tuple[int, str]:
    """Return the model's longest context, and advice for a user who needs more, if there is any.

    That is `max_position_embeddings`, unless YaRN extends it. LongRoPE switches to other frequencies
    for the whole text once that outgrows the original context. A token's bits would then depend on
    later tokens, so the context ends at the switch.
    """
    limit = config.integer("max_position_embeddings")
    settings, kind = _rope_settings(config)
    if kind == "yarn":
        original, factor = _extension(config, settings)
        return max(limit, int(original * factor)), ""
    if kind != "longrope" or settings.numbers("long_factor") == settings.numbers("short_factor"):
        return limit, ""
    if (original := _original_context(config, settings)) >= limit:
        return limit, ""
    return original, (
        f"LongRoPE switches its frequencies beyond {original} tokens. For a context of {limit}, copy "
        "long_factor over short_factor in config.json, which uses the long ones throughout."
    )
