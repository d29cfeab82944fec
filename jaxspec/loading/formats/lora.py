"""PEFT's LoRA adapters, which are merged into the base model's weights as those are read."""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxspec.errors import CheckpointError, listed_problems
from jaxspec.loading.config import Config
from jaxspec.loading.formats.tensors import FLOATS, StoredTensor, Tensors

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_MERGE_FIRST = (
    "Merge it with PEFT's merge_and_unload, save the result in a new folder, and load that."
)
_READ = """peft_type base_model_name_or_path revision r lora_alpha use_rslora rank_pattern
    alpha_pattern target_modules exclude_modules layers_to_transform init_lora_weights
    ensure_weight_tying"""
_HARMLESS = """task_type auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out bias
    modules_to_save layers_pattern megatron_config megatron_core eva_config qalora_group_size
    runtime_config"""
"""These say how the adapter was trained, or which tensors its file holds."""
_UNSUPPORTED = """use_dora lora_bias use_qalora use_bdlora layer_replication alora_invocation_tokens
    trainable_token_indices target_parameters loftq_config corda_config astra_config lora_ga_config
    velora_config monteclora_config arrow_config kasa_config"""
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base weights as they are. PiSSA's does not."""
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


def check_adapter(config: Config) -> None:
    """Refuse an adapter that is no plain LoRA, and warn of settings that are unknown."""
    if config.values.get("peft_type") != "LORA":
        config.refuse("peft_type", f"is not supported, only LORA is. {_MERGE_FIRST}")
    if config.values.get("init_lora_weights", True) not in _KEEP_THE_BASE:
        config.refuse("init_lora_weights", f"changes the base model's weights. {_MERGE_FIRST}")
    for key, value in config.values.items():
        if value and key in _UNSUPPORTED.split():
            config.refuse(key, f"is not supported. {_MERGE_FIRST}")
        if value and key not in f"{_READ} {_HARMLESS}".split():
            warnings.warn(f"{config.origin}: {key} is unknown, and is ignored.", stacklevel=2)


def _matches(config: Config, key: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error:
        config.refuse(key, f"holds {pattern!r}, which is no regular expression. Fix it.")


def _setting(config: Config, patterns: str, module: str, read: Callable[..., Any], key: str) -> Any:
    """Read a module's rank or alpha: that of the first of `patterns` that matches, or `key`."""
    section = config.section(patterns)
    own = (p for p in section.values if _matches(config, patterns, rf"(.*\.)?({p})", module))
    return read(section, pattern) if (pattern := next(own, None)) else read(config, key, 8)


def _is_listed(config: Config, key: str, module: str) -> bool:
    """Whether `key` names a module: by a regular expression, or in a list of the ends of names."""
    if (pattern := config.values.get(key)) == "all-linear":
        return re.search(r"_proj(_\w+)?$", module) is not None
    if isinstance(pattern, str):
        return _matches(config, key, pattern, module)
    return any(f".{module}".endswith(f".{end}") for end in config.strings(key))


def _is_adapted(config: Config, module: str) -> bool:
    """Whether the config gives a module a pair of factors."""
    layers = config.integers("layers_to_transform", [])
    in_layers = not layers or any(f".{layer}." in module for layer in layers)
    is_named = module in config.values.get("target_modules", ())
    owners = itertools.accumulate(module.split("."), "{}.{}".format)
    is_whole = any(_is_listed(config, "modules_to_save", owner) for owner in owners)
    excluded = is_whole or _is_listed(config, "exclude_modules", module)
    return _is_listed(config, "target_modules", module) and (in_layers or is_named) and not excluded


def _may_have_factors(config: Config, module: str) -> bool:
    is_tied = config.flag("ensure_weight_tying") and module.endswith(("lm_head", "embed_tokens"))
    return is_tied or "target_modules" not in config or _is_adapted(config, module)


def _merged(base: StoredTensor, left: StoredTensor, right: StoredTensor, scale: float) -> Any:
    """Return `base + scale * left @ right` as a lazy tensor. The sum is rounded only once."""

    def read() -> np.ndarray:
        total = left.read().astype(np.float32) @ right.read().astype(np.float32)
        total *= np.float32(scale)
        total += base.read().astype(np.float32, copy=False)
        return total

    return StoredTensor(left.path, base.shape, "F32", read)


def _transposed(tensor: StoredTensor) -> StoredTensor:
    return StoredTensor(tensor.path, tensor.shape[::-1], tensor.dtype, lambda: tensor.read().T)


def merge(
    base: Tensors, adapter: Tensors, config: Config, rename: Callable[[str], str | None]
) -> Tensors:
    """Return the base's tensors with the adapter merged in, or raise if the two do not match.

    Besides the factors A and B, an adapter's file may hold whole tensors, which replace the base's.
    `rename` maps the adapter's names to those of `base`, and returns None for parts that do not run.
    """
    tensors, pairs, problems = dict(base), dict[str, dict[str, StoredTensor]](), list[str]()
    unexpected = []
    for stored, tensor in adapter.items():
        name = stored.removeprefix("base_model.model.")
        factor = _FACTOR.fullmatch(name)
        weight = rename(f"{factor[1]}.weight" if factor else name.replace(".base_layer.", "."))
        if weight is None:
            continue
        if weight not in base or (factor and not _may_have_factors(config, factor[1])):
            unexpected.append(f"{stored} is not part of this model")
        elif factor and factor[3]:  # an embedding's factors are stored transposed
            side = "B" if factor[3] == "A" else "A"
            pairs.setdefault(factor[1], {})[side] = _transposed(tensor)
        elif factor:
            pairs.setdefault(factor[1], {})[factor[2]] = tensor
        elif tensor.shape != base[weight].shape:
            shapes = f"{list(tensor.shape)}, not {list(base[weight].shape)}"
            problems.append(f"{stored} has the shape {shapes}, as after resizing the vocabulary")
        else:
            tensors[weight] = tensor
    weights = {module: str(rename(f"{module}.weight")) for module in pairs}
    for module, pair in pairs.items():
        rank = _setting(config, "rank_pattern", module, Config.integer, "r")
        alpha = _setting(config, "alpha_pattern", module, Config.number, "lora_alpha")
        own = tensors[weights[module]]
        wanted = {"A": (rank, *own.shape[1:]), "B": (own.shape[0], rank)}
        if found := _wrong_factors(module, pair, wanted):
            problems += found
            continue
        scale = alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
        tensors[weights[module]] = _merged(own, pair["B"], pair["A"], scale)
    if not config.values.get("exclude_modules"):  # which may spell names otherwise than `base`
        others = (
            base.keys() - weights.values()
        )  # a stack of experts is no module, and has no suffix
        bare = (name.removesuffix(".weight") for name in others if name.endswith(".weight"))
        problems += [f"{m}.lora_A is missing" for m in sorted(bare) if _is_adapted(config, m)]
    if problems or unexpected or not adapter:
        raise CheckpointError(
            f"The adapter's tensors do not match {config.origin} and the base model: "
            f"{listed_problems(problems, unexpected) or 'its file holds none'}. Use the adapter's own "
            f"base model and files. Otherwise: {_MERGE_FIRST}"
        )
    return tensors


def _wrong_factors(module: str, pair: Tensors, wanted: Mapping[str, tuple[int, ...]]) -> list[str]:
    problems = []
    for side, shape in wanted.items():
        if (factor := pair.get(side)) is None:
            problems.append(f"{module}.lora_{side} is missing")
        elif factor.shape != shape or factor.dtype not in FLOATS:
            found = f"{factor.dtype} of the shape {list(factor.shape)}"
            problems.append(f"{module}.lora_{side} is {found}, not floats of {list(shape)}")
    return problems
