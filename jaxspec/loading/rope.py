"""Reading a RoPE from a config: unscaled, or with linear, Llama 3 or YaRN scaling.

The config keys of both transformers 4 and transformers 5 are accepted.
"""

import math
import warnings

import numpy as np

from jaxspec.layers.rope import Rope
from jaxspec.loading.config import REQUIRED, Config

LAYER_TYPES = ("full_attention", "sliding_attention")


def _rope_settings(config: Config) -> tuple[Config, str]:
    """Return the config's RoPE section, and the kind of scaling that it names."""
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    key = "rope_type" if "rope_type" in settings else "type"
    return settings, settings.choice(key, ("default", "linear", "llama3", "yarn"), "default")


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
    share = owner.number(key, rotary_fraction) if rotary_fraction else owner.choice(key, (1,), 1)
    width = int(head * share)
    if width % 2 or not 0 < width <= head:
        owner.refuse(key, f"makes RoPE turn {width} of {head} elements. It needs an even number.")
    frequencies = theta ** (-np.arange(0, width, 2) / width)
    if kind == "default":
        return Rope(theta, tuple(frequencies.tolist()))
    if kind == "linear":
        return Rope(theta, tuple((frequencies / settings.number("factor")).tolist()))
    original, factor = _extension(config, settings)
    if kind == "llama3":
        unscaled, gain = _llama3_ramp(settings, original * frequencies / (2 * math.pi)), 1.0
    else:
        if theta <= 1:
            config.refuse("rope_theta", "must be above 1 for YaRN.")
        unscaled, gain = _yarn_ramp(settings, width, theta, original), _yarn_gain(settings, factor)
    unscaled = np.clip(unscaled, 0, 1)
    return Rope(theta, tuple((frequencies * (unscaled + (1 - unscaled) / factor)).tolist()), gain)


def _extension(config: Config, settings: Config) -> tuple[int, float]:
    """Return the context that the model was trained with, and the factor that extends it."""
    key, limit = "original_max_position_embeddings", config.integer("max_position_embeddings", None)
    original = (config if key in config else settings).integer(key, limit or REQUIRED)
    is_implied = limit and "factor" in settings.as_given  # a null factor follows from the contexts
    return original, settings.number("factor", limit / original if is_implied else REQUIRED)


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


def read_max_context(config: Config) -> int:
    """Return `max_position_embeddings`, or the longer context to which YaRN extends the model."""
    limit = config.integer("max_position_embeddings")
    settings, kind = _rope_settings(config)
    if kind != "yarn":
        return limit
    original, factor = _extension(config, settings)
    return max(limit, int(original * factor))
