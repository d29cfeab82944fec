"""Loading the assistant that is published as a draft for each Gemma 4 model."""

import dataclasses
import functools

from jaxspec.drafts.assistant import AssistantConfig, AssistantDraft
from jaxspec.errors import CheckpointError
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import gemma4
from jaxspec.loading.source import Source
from jaxspec.loading.weight_files import list_tensors
from jaxspec.loading.weights import LoadOptions, build
from jaxspec.protocols import Target
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from jaxspec.targets.transformer import EMBEDDING, HEAD, Transformer

_OTHER_TARGET = "Use the assistant that was published for this target."


def is_assistant(config: Config) -> bool:
    return config.values.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def _read_stack(stored: Config, target: Transformer) -> StackSpec:
    """Read the assistant's layers, and check that the target has a KV cache for each of them."""
    config = gemma4.FAMILY.language_config(stored)
    for owner, key, expected in (
        (stored, "backbone_hidden_size", target.spec.hidden_size),
        (config, "vocab_size", target.spec.vocab_size),
    ):
        if owner.integer(key) != expected:
            owner.refuse(key, f"does not match the target's {expected}. {_OTHER_TARGET}")
    config.choice("enable_moe_block", (False,), False)
    stack = gemma4.read_stack(config.with_values({"num_kv_shared_layers": 0}))
    caches = [group.cache for group in target.stack.spec.cache_groups]
    for group in stack.cache_groups:
        if group.cache not in caches:
            raise CheckpointError(
                f"{stored.origin}: layer {group.layers[0]} reads a {group.cache}, and no layer of the "
                f"target has one. {_OTHER_TARGET}"
            )
    layers = tuple(
        dataclasses.replace(layer, mixer=dataclasses.replace(layer.attention, queries_only=True))
        for layer in stack.layers
    )
    return dataclasses.replace(stack, layers=layers)


def read_assistant(source: Source, target: Target, options: LoadOptions) -> AssistantDraft:
    stored, model_types = source.config, gemma4.FAMILY.architectures
    if (
        not isinstance(target, Transformer)
        or target.meta.config.get("model_type") not in model_types
    ):
        raise CheckpointError(
            f"{source.name} drafts only for Gemma 4. Pass another draft or target."
        )
    if stored.flag("use_ordered_embeddings"):
        advice = "Use an assistant for a Gemma 4 other than E2B and E4B."
        stored.refuse(
            "use_ordered_embeddings",
            f"asks for a clustered LM head, which is not supported. {advice}",
        )
    head, unused = (
        (EMBEDDING, HEAD) if stored.flag("tie_word_embeddings", True) else (HEAD, EMBEDDING)
    )
    config = AssistantConfig(_read_stack(stored, target), head, CheckpointMeta.of(stored.as_given))
    find = functools.partial(list_tensors, rename=lambda name: None if name == unused else name)
    return build(
        lambda w: AssistantDraft(config, w, target), source, target.spec.dtype, options, find
    )
