"""Quantised checkpoints: the tensors of each scheme, and which modules use which scheme.

When there are weight files, the tensors that they hold decide each module's scheme, because configs
overlap and change between revisions. The config decides only for random and abstract weights.
"""

import fnmatch
import re
from collections.abc import Callable, Container
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxspec.layers.params import Shape
from jaxspec.loading.config import Config
from pallas_kernels.quantised import (
    FP4_GROUP,
    FP8_BLOCK,
    MXFP4_GROUP,
    Fp4,
    Fp8,
    Fp8Blocks,
    Mxfp4,
    Quantised,
)

Scheme = Literal["nvfp4", "nvfp4-packed", "mxfp4", "fp8", "fp8-blocks"]
Expected = Callable[[str], Scheme | None]
"""Maps a module's name to its quantisation scheme, or to None if it is not quantised."""

ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
"""Tensors that are skipped, because jaxspec never quantises activations or the KV cache."""
SUPPORTED = "Use NVFP4 or FP8 weights, or an unquantised checkpoint."
_NEVER_QUANTISED = re.compile(r"(^|\.)in_proj_[ab]$")  # DeltaNet's decay and beta projections
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")
_FLOATS = ("BF16", "F16", "F32")
_ALGORITHMS: dict[str, Scheme] = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8"}


def stored_scheme(module: str, names: Container[str]) -> Scheme | None:
    """Infer a module's scheme from the checkpoint's tensor names. None means not quantised."""
    marks: dict[str, Scheme] = {
        "weight_packed": "nvfp4-packed",
        "weight_scale_2": "nvfp4",
        "weight_scale_inv": "fp8-blocks",
        "weight_scale": "fp8",
    }
    if _EXPERT.fullmatch(module):
        marks["weight_exponents"] = "mxfp4"
    return next((scheme for mark, scheme in marks.items() if f"{module}.{mark}" in names), None)


def layout(scheme: Scheme, shape: Shape) -> dict[str, tuple[tuple[str, ...], tuple[Shape, ...]]]:
    """Map the suffix of each of a scheme's tensors to the dtypes and shapes that it may have.

    `shape` is that of the dequantised weight. The order is the one that `assemble` takes: the
    codes, the scales and, for NVFP4, the global scale.
    """
    n, k = shape
    if scheme == "fp8":
        return {"weight": (("F8_E4M3",), (shape,)), "weight_scale": (_FLOATS, ((n, 1), (), (1,)))}
    if scheme == "fp8-blocks":
        blocks = (-(-n // FP8_BLOCK), -(-k // FP8_BLOCK))
        return {"weight": (("F8_E4M3",), (shape,)), "weight_scale_inv": (_FLOATS, (blocks,))}
    if scheme == "mxfp4":
        shapes = {"weight": (n, k // 2), "weight_exponents": (n, k // MXFP4_GROUP)}
        return {suffix: (("U8",), (shape,)) for suffix, shape in shapes.items()}
    codes = "weight" if scheme == "nvfp4" else "weight_packed"
    factor = "weight_scale_2" if scheme == "nvfp4" else "weight_global_scale"
    return {
        codes: (("U8",), ((n, k // 2),)),
        "weight_scale": (("F8_E4M3",), ((n, k // FP4_GROUP),)),
        factor: (("F32",), ((), (1,))),
    }


def assemble(scheme: Scheme, codes: np.ndarray, scales: np.ndarray, *factor: np.ndarray) -> Any:
    """Build a quantised weight from the tensors that `layout` lists."""
    if scheme == "mxfp4":
        return Mxfp4(codes, scales)  # type: ignore[arg-type]
    if scheme == "fp8":
        return Fp8(codes, np.broadcast_to(scales.astype(np.float32), (len(codes), 1)))  # type: ignore[arg-type]
    if scheme == "fp8-blocks":
        return Fp8Blocks(codes, scales.astype(np.float32))  # type: ignore[arg-type]
    with np.errstate(divide="ignore"):  # compressed-tensors stores the reciprocal
        multiplier = factor[0].reshape(()) if scheme == "nvfp4" else 1 / factor[0].reshape(())
    return Fp4(codes, scales, multiplier)  # type: ignore[arg-type]


def shaped(
    scheme: Scheme, shape: Shape, array: Callable[[Shape, Any], Any], stacked: int | None = None
) -> Quantised:
    """Build a quantised weight whose arrays come from `array(shape, dtype)`, not from a file.

    With `stacked`, it is the concatenation of that many experts of this shape.
    """
    shapes = [options[0] for _, options in layout(scheme, shape).values()]
    if stacked:
        shapes = [(stacked * x[0], *x[1:]) if x else (stacked,) for x in shapes]
    if scheme == "mxfp4":
        return Mxfp4(*(array(x, jnp.uint8) for x in shapes))
    if scheme.startswith("nvfp4"):
        return Fp4(*map(array, shapes, (jnp.uint8, jnp.float8_e4m3fn, jnp.float32)))
    kind = Fp8 if scheme == "fp8" else Fp8Blocks
    return kind(*map(array, shapes, (jnp.float8_e4m3fn, jnp.float32)))


def _matcher(owner: Config, *keys: str) -> Callable[[str], bool]:
    """Return a function that tests whether a module matches any pattern listed under `keys`.

    A pattern is a name, a shell wildcard, or a regular expression after `re:`. The pattern "Linear"
    matches every module.
    """
    patterns = []
    for key in keys:
        for pattern in owner.strings(key):
            regex = pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern)
            try:
                patterns.append(re.compile("" if pattern == "Linear" else regex))
            except re.error:
                owner.refuse(key, f"holds {pattern!r}, which is no regular expression. Fix it.")

    def matches(module: str) -> bool:
        spellings = (module, module.replace("model.", "model.language_model.", 1))
        return any(pattern.match(name) for pattern in patterns for name in spellings)

    return matches


def _group_scheme(group: Config) -> Scheme:
    """Read the scheme of one of a compressed-tensors config's `config_groups`."""
    weights = group.section("weights")
    form = tuple(weights.values.get(key) for key in ("type", "num_bits"))
    if form == ("float", 4) and weights.values.get("group_size") == FP4_GROUP:
        return "nvfp4"
    if form == ("float", 8) and weights.values.get("strategy", "tensor") in ("tensor", "channel"):
        return "fp8"
    group.refuse("weights", f"is not supported. {SUPPORTED}")


def _modelopt(settings: Config) -> Expected:
    """Read a ModelOpt config, which gives one scheme for the model or one for each module."""

    def scheme(owner: Config) -> Scheme:
        if owner.values.get("quant_algo") not in tuple(_ALGORITHMS):
            owner.refuse("quant_algo", f"is not supported. {SUPPORTED}")
        return _ALGORITHMS[owner.values["quant_algo"]]

    if settings.values.get("quant_algo") != "MIXED_PRECISION":
        everywhere = scheme(settings)
        return lambda _: everywhere
    layers = settings.section("quantized_layers")
    schemes = {name: scheme(layers.section(name)) for name in layers.values}
    return {name.replace("language_model.", ""): found for name, found in schemes.items()}.get


def expected_schemes(config: Config, modelopt_file: Config) -> Expected:
    """Return a function that gives each module's scheme, as the checkpoint's configs declare it.

    The methods "modelopt", "fp8" and "compressed-tensors" are supported, and "mxfp4" for gpt-oss. Any
    other raises a `CheckpointError` that names it.
    """
    settings = config.section("quantization_config")
    if not settings.values:
        settings = modelopt_file.section("quantization")
    if not settings.values:
        return lambda _: None
    method = settings.values.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if method == "modelopt":
        declared = _modelopt(settings)
    elif method == "fp8":
        settings.choice("fmt", ("e4m3",), "e4m3")
        blocks = settings.choice("weight_block_size", ([FP8_BLOCK, FP8_BLOCK],), None)

        def declared(module: str) -> Scheme | None:
            return None if module == "lm_head" else "fp8-blocks" if blocks else "fp8"

    elif method == "compressed-tensors":
        for key in ("sparsity_config", "transform_config"):
            if settings.values.get(key):
                settings.refuse(key, f"is not supported. {SUPPORTED}")
        listed = settings.section("config_groups")
        groups = [
            (_matcher(group, "targets"), _group_scheme(group))
            for group in map(listed.section, listed.values)
        ]

        def declared(module: str) -> Scheme | None:
            return next((scheme for matches, scheme in groups if matches(module)), None)

    elif method == "mxfp4" and config.values.get("model_type") == "gpt_oss":

        def declared(module: str) -> Scheme | None:
            return "mxfp4" if _EXPERT.fullmatch(module) else None

    else:
        settings.refuse("quant_method", f"is not supported. {SUPPORTED}")

    ignored = _matcher(settings, "ignore", "exclude_modules", "modules_to_not_convert")

    def expected(module: str) -> Scheme | None:
        names = [module]
        if expert := _EXPERT.fullmatch(module):  # a config may name a layer's experts as a whole
            names.append(expert[1])
        if _NEVER_QUANTISED.search(module) or any(map(ignored, names)):
            return None
        return next(filter(None, map(declared, names)), None)

    return expected
