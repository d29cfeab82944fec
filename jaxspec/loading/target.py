"""`load_target`: reading a checkpoint's config, tokenizer and weights into a target model."""

import functools

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import Config
from jaxspec.loading.families import family_of
from jaxspec.loading.families.common import Family
from jaxspec.loading.rope import read_max_context
from jaxspec.loading.source import Source, SourceLike
from jaxspec.loading.tokenizer import load_tokenizer
from jaxspec.loading.weights import LoadOptions, WeightsMode, build, list_tensors
from jaxspec.parallel.mesh import checked_mesh, no_ambient_mesh
from jaxspec.protocols import Target
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from jaxspec.targets.transformer import Transformer, TransformerConfig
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
) -> Target:
    """Load a Llama or Qwen model, with its tokenizer if it has one, onto a device or a mesh.

    NVFP4 and FP8 weights stay quantised in memory. `dtype` then applies to the other weights and to
    the activations.

    Args:
        source: A hub id, or a folder that holds a published checkpoint or one from `save`. With
            random or abstract weights, it can also be a config's path or a config dict.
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

    Raises:
        CheckpointError: The checkpoint cannot be found, read or run.
        PlanError: The model cannot be sharded evenly over the mesh.

    Example:
        >>> target = load_target("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    """
    options = LoadOptions(weights, seed, progress, checked_mesh(mesh))
    return read_target(Source(source, revision), dtype, options)


def read_target(source: Source, dtype: DTypeLike | None, options: LoadOptions) -> Transformer:
    """Build the model that a `Source` holds. `load_draft` also uses this, for a smaller model."""
    tokenizer, family = load_tokenizer(source), family_of(source.config)
    config = _read_config(source, family, tokenizer)
    make = functools.partial(Transformer, config, tokenizer=tokenizer)
    find = functools.partial(list_tensors, rename=family.tensor_name)
    return build(make, source, _dtype_name(source.config, family, dtype), options, find)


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
    source: Source, family: Family, tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[int, ...]:
    """Return the stop tokens: `eos_token_id` from the generation config, or else from the model's.

    In the second case, some families also stop at the tokenizer's end tokens.
    """
    key, owners, found = "eos_token_id", [source.json("generation_config.json")], set()
    if key not in owners[0]:
        owners = [source.config, family.text_config(source.config)]
        if tokenizer is not None and family.stops_at_eos_token:
            found = {token for token in tokenizer.end_ids if token < vocab_size}
    for owner in owners:
        found |= set(owner.integers(key, []))
        if not all(0 <= token < vocab_size for token in found):
            owner.refuse(key, f"is outside the vocabulary. Use ids below {vocab_size}.")
    return tuple(sorted(found))


def _read_config(source: Source, family: Family, tokenizer: Tokenizer | None) -> TransformerConfig:
    """Read the model's architecture, limits and metadata.

    The checkpoint's folder is recorded only if an MTP head may be loaded from it later. It is
    static data, so it stops equal models from different folders from sharing compiled programs.
    """
    config = family.text_config(source.config)
    stack, vocab_size = family.read_stack(config), config.integer("vocab_size")
    folder = source.folder.absolute() if source.folder and family.has_mtp else None
    return TransformerConfig(
        stack=stack,
        vocab_size=vocab_size,
        max_context=read_max_context(config),
        tied=source.config.flag("tie_word_embeddings", config.flag("tie_word_embeddings")),
        stop_ids=_stop_ids(source, family, tokenizer, vocab_size),
        meta=CheckpointMeta.of(source.config.as_given, source.companions(), source.hub_id, folder),
    )
