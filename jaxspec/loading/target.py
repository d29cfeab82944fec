"""`load_target`: reading a checkpoint's config, tokenizer and weights into a target model."""

import functools
import warnings
from typing import get_args

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import lossless_names
from jaxspec.loading.config import Config, read_text
from jaxspec.loading.families import family_of
from jaxspec.loading.families.common import Family
from jaxspec.loading.formats import lora
from jaxspec.loading.formats.fused import splitter, unfused
from jaxspec.loading.formats.tensors import Tensors
from jaxspec.loading.location import Location
from jaxspec.loading.lossless_storage import LosslessWeights, TargetStorage
from jaxspec.loading.rope import read_max_context
from jaxspec.loading.source import ADAPTER, GENERATION, MANIFEST, MODELOPT, Source, SourceLike
from jaxspec.loading.tokenizer import Files, load_tokenizer, tokenizer_files
from jaxspec.loading.weight_files import list_tensors, read_file
from jaxspec.loading.weights import LoadOptions, WeightsMode, build
from jaxspec.parallel.mesh import checked_mesh, no_ambient_mesh
from jaxspec.protocols import Target
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from jaxspec.targets.transformer import EMBEDDING, HEAD, Transformer, TransformerConfig
from jaxspec.text.tokenizer import Tokenizer


@no_ambient_mesh()
def load_target(
    source: SourceLike,
    dtype: DTypeLike | None = None,
    *,
    revision: str | None = None,
    weights: WeightsMode = "checkpoint",
    seed: int = 0,
    progress: bool = True,
    mesh: Mesh | None = None,
    storage: TargetStorage = "checkpoint",
) -> Target:
    """Load a language model, with its tokenizer if it has one, onto a device or a mesh.

    NVFP4 and FP8 weights stay quantised in memory. `dtype` then applies to the other weights and to
    the activations.

    Args:
        source: A hub id, or a folder that holds a published checkpoint or one from `save`. A PEFT
            LoRA adapter, beside its base or naming it, is merged into the weights. With random or
            abstract weights, it can also be a config's path or a config dict.
        dtype: `"bfloat16"` or `"float32"`. The default is bfloat16 if the config says so, and
            float32 otherwise.
        revision: A branch, tag or commit on the hub.
        weights: `"checkpoint"` reads the weights. `"random"` generates them on the device, for
            benchmarks. `"abstract"` gives only their shapes, for `make_plan` and `jax.eval_shape`.
        seed: The seed of random weights.
        progress: Whether to show a progress bar in a terminal or notebook while the tensors load.
        mesh: The devices to use in place of the default device. The `"data"` axis shards the batch.
            The `"model"` axis is tensor parallel, and shards the heads, the MLP and the vocabulary.
            Drafts, decoding and training use the target's mesh.
        storage: `"checkpoint"` keeps the weights in the checkpoint's format. `"lossless"` keeps
            bfloat16 matrices exactly in 12 bits a weight, which makes small batches faster.

    Raises:
        CheckpointError: The checkpoint cannot be found, read or run.
        PlanError: The model cannot be sharded evenly over the mesh.

    Example:
        >>> target = load_target("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    """
    options = LoadOptions(weights, seed, progress, checked_mesh(mesh))
    if storage not in get_args(TargetStorage):
        raise CheckpointError(f"storage={storage!r} is unknown. Pass 'checkpoint' or 'lossless'.")
    if storage == "lossless":
        options = options._replace(store=LosslessWeights)
    target = read_target(Source(source, revision), dtype, options)
    if storage == "lossless" and not lossless_names(target):
        warnings.warn(
            "storage='lossless' changes nothing for this model. It packs only unquantised linear "
            "layers, outside the experts, with a multiple of 256 inputs, and a multiple of 64 outputs "
            "from 256 up.",
            stacklevel=3,
        )
    return target


def read_target(source: Source, dtype: DTypeLike | None, options: LoadOptions) -> Transformer:
    """Build the model that a `Source` holds. `load_draft` also uses this, for a smaller model."""
    family, files = family_of(source.config), tokenizer_files(source)
    if source.adapter:
        lora.check_adapter(source.adapter.json(ADAPTER))
        _check_unquantised(source, "quantization_config" in source.config or source.file(MODELOPT))
    tokenizer = load_tokenizer(source, family, files)
    config = _read_config(source, family, tokenizer, files)
    make = functools.partial(Transformer, config, tokenizer=tokenizer)

    def find(source: Source) -> Tensors:
        return unfused(_tensors(source, family, config.tied), splitter(family, config.stack))

    return build(make, source, _dtype_name(source.config, family, dtype), options, find)


def _check_unquantised(source: Source, quantised: object) -> None:
    if quantised:
        raise CheckpointError(
            f"The adapter {source.name} cannot be merged, because its base model "
            f"{source.weights.name} is quantised. Set base_model_name_or_path in {ADAPTER} to the "
            "unquantised model, in a folder that holds no other weights."
        )


def _tensors(source: Source, family: Family, tied: bool) -> Tensors:
    """List the model's tensors, with any adapter merged in.

    A file may keep either name of a tied table. An adapter may change the two differently.
    """
    tensors = dict(list_tensors(source, family.tensor_name))
    if tied and EMBEDDING not in tensors and HEAD in tensors:
        tensors[EMBEDDING] = tensors.pop(HEAD)
    if source.adapter is None:
        return tensors
    _check_unquantised(source, any("weight_scale" in name for name in tensors))
    if tied and EMBEDDING in tensors:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    adapter, config = _adapter_tensors(source.adapter), source.adapter.json(ADAPTER)
    return lora.merge(tensors, adapter, config, family.tensor_name)


def _adapter_tensors(adapter: Location) -> Tensors:
    for name in lora.WEIGHT_FILES:
        if path := adapter.fetched(name):
            return read_file(path)
    raise CheckpointError(
        f"{adapter.name} has {ADAPTER}, but neither {' nor '.join(lora.WEIGHT_FILES)}. Download the "
        f"adapter's weights, or remove {ADAPTER} if the weights beside it are already merged."
    )


def _dtype_name(config: Config, family: Family, dtype: DTypeLike | None) -> str:
    if dtype is None:
        values = family.text_config(config).values | config.values
        stored = values.get("dtype", values.get("torch_dtype"))
        return "bfloat16" if stored == "bfloat16" else "float32"  # float32 holds float16 exactly
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in ("bfloat16", "float32"):
        raise CheckpointError(f"dtype={name!r} is not supported. Pass 'bfloat16' or 'float32'.")
    return name


def _stop_ids(
    source: Source, configs: list[Config], tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[int, ...]:
    """Return vLLM's stop tokens: the tokenizer's `eos_token`, and the checkpoint's `eos_token_id`.

    That is read from the generation config. Only without that file, or if nothing else gives a stop
    token, does the first of `configs` that has it count.
    """
    key, end = "eos_token_id", tokenizer.end_id if tokenizer else None
    found, owner = {end} if end is not None and end < vocab_size else set(), source.json(GENERATION)
    if key not in owner and not (found and source.file(GENERATION)):
        owner = next((config for config in configs if key in config), owner)
    found |= set(owner.integers(key, []))
    if not all(0 <= token < vocab_size for token in found):
        owner.refuse(key, f"is outside the vocabulary. Use ids below {vocab_size}.")
    return tuple(sorted(found))


def _meta(source: Source, stored: Config, files: Files) -> CheckpointMeta:
    others = {name: path for name in (MODELOPT, GENERATION) if (path := source.file(name))}
    companions = tuple((name, read_text(path)) for name, path in (others | files).items())
    if (base := source.base) is None:
        return CheckpointMeta.of(stored.as_given)
    named = source.adapter or base
    name = named.hub_id or str(named.folder.absolute())
    return CheckpointMeta.of(stored.as_given, companions, name, base.hub_id, base.folder.absolute())


def _read_config(
    source: Source, family: Family, tokenizer: Tokenizer | None, files: Files
) -> TransformerConfig:
    """Read the model's architecture, limits and metadata."""
    stored, config = source.config, family.language_config(source.config)
    # transformers applies these to every family. Other fields it ignores, and so does jaxspec.
    config.choice("is_causal", (True,), True)
    if config.values.get("per_layer_config") and not family.reads_per_layer_config:
        config.refuse("per_layer_config", "is not supported. Use a model whose layers are alike.")
    # Only a published checkpoint gets its family's default stop token, which `save` then records.
    if source.base and not source.file(MANIFEST) and "eos_token_id" in family.defaults:
        stored = stored.with_defaults({"eos_token_id": family.defaults["eos_token_id"]})
    stack, vocab_size = family.read_stack(config), config.integer("vocab_size")
    max_context, context_advice = read_max_context(config)
    return TransformerConfig(
        stack=stack,
        vocab_size=vocab_size,
        max_context=max_context,
        context_advice=context_advice,
        tied=stored.flag("tie_word_embeddings", config.flag("tie_word_embeddings")),
        stop_ids=_stop_ids(source, [stored, family.text_config(stored)], tokenizer, vocab_size),
        meta=_meta(source, stored, files),
        embedding_scale=stack.hidden**0.5 if family.scales_embedding else 1.0,
        logit_cap=config.number("final_logit_softcapping", None) if family.caps_logits else None,
    )
