"""`load_draft`: detecting a draft's kind, loading it, and checking it against its target."""

import functools
from collections.abc import Callable, Sequence
from typing import get_args

from jaxspec.drafts.block import BlockDraft
from jaxspec.drafts.eagle3 import Eagle3Draft
from jaxspec.drafts.model import ModelDraft
from jaxspec.drafts.mtp import OWN_HEAD
from jaxspec.drafts.ngram import NgramDraft
from jaxspec.errors import CheckpointError, PlanError, is_integer
from jaxspec.layers.params import Weights
from jaxspec.loading.assistant import is_assistant, read_assistant
from jaxspec.loading.bundled import bundled_folder
from jaxspec.loading.config import Config
from jaxspec.loading.formats import drafts as formats
from jaxspec.loading.formats.draft_fields import check_fields
from jaxspec.loading.formats.orbax import read_manifest
from jaxspec.loading.mtp import read_mtp
from jaxspec.loading.source import MANIFEST, MASK_EMBEDDING, TRAINING_RECORD, Source, SourceLike
from jaxspec.loading.storage import DraftStorage, Fp8Weights
from jaxspec.loading.target import read_target
from jaxspec.loading.weight_files import list_tensors
from jaxspec.loading.weights import LoadOptions, WeightsMode, build
from jaxspec.parallel.mesh import no_ambient_mesh
from jaxspec.protocols import Draft, Taps, Target
from jaxspec.specs import TargetSpec
from jaxspec.targets.transformer import HEAD


@no_ambient_mesh()
def load_draft(
    source: SourceLike | Target,
    target: Target,
    *,
    revision: str | None = None,
    taps: Sequence[int] | None = None,
    confidence_threshold: float | None = None,
    weights: WeightsMode = "checkpoint",
    seed: int = 1,
    progress: bool = True,
    storage: DraftStorage = "checkpoint",
) -> Draft:
    """Load a draft for `target`, in the target's dtype and on its mesh. The format is detected.

    Args:
        source: One of the following.

            - A hub id or folder that holds a DSpark, DFlash, DFlash2 or EAGLE-3 draft, a Gemma 4
              assistant, or a smaller language model.
            - A smaller model from `load_target`.
            - `"ngram"`, for prompt lookup.
            - `"bundled"`, for the DSpark draft for SmolLM2-135M-Instruct that ships with jaxspec.
            - `"mtp"`, for the target's own MTP head, or `"mtp:<hub id or folder>"` for the head of
              another release of the same model.
        target: The model that the draft will serve.
        revision: As for `load_target`.
        taps: Which of the target's hidden states the draft reads, overriding its config. 0 is the
            embedding, and `t` is the output of the first `t` layers.
        confidence_threshold: For a DSpark, cut each chain before its first token whose confidence
            is below this. 0 keeps every token. The default is the value that the draft was saved
            with, or else 0.
        weights: As for `load_target`.
        seed: As for `load_target`.
        progress: As for `load_target`.
        storage: `"checkpoint"` keeps the draft's weights as its files have them. `"fp8"` quantises its
            matrices as they load, and gives it an FP8 copy of the target's LM head if it reads that.
            Like any change of draft, this can change the accepted length, but not the output.

    Raises:
        CheckpointError: The draft cannot be found, read or run, or was made for another target.
        PlanError: The draft cannot be sharded evenly over the target's mesh.

    Example:
        >>> draft = load_draft("HuggingFaceTB/SmolLM2-135M-Instruct", target)
    """
    if not _is_target(target):
        raise CheckpointError(
            f"target={target!r:.80} is no model. Pass what load_target returned, or a CustomTarget."
        )
    threshold = 0.0 if confidence_threshold is None else confidence_threshold
    if not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise CheckpointError(
            f"confidence_threshold={confidence_threshold!r} is out of bounds. Pass a number that is "
            "at least 0 and below 1."
        )
    if revision is not None and (source in ("ngram", "mtp", "bundled") or _is_target(source)):
        raise CheckpointError(f"revision={revision!r} needs a hub id. Leave it out.")
    if source == "bundled":
        source = bundled_folder(target, trained=weights == "checkpoint")
    files, form, options = None, None, LoadOptions(weights, seed, progress, target.spec.mesh)
    if isinstance(source, str) and source.startswith("mtp:"):
        source, files = "mtp", Source(source.removeprefix("mtp:"), revision)
    elif source not in ("ngram", "mtp") and not _is_target(source):
        files = Source(source, revision)  # type: ignore[arg-type]
        manifest = read_manifest(files)
        if manifest and manifest.kind in ("ngram", "mtp"):
            source = manifest.kind
        elif not is_assistant(files.config):
            form = formats.detect_format(files.config)
        if manifest and confidence_threshold is None:
            threshold = manifest.confidence_threshold
    if threshold and (form is None or form.kind == "eagle3"):
        raise CheckpointError(
            "Only a DSpark has a confidence head. Leave out confidence_threshold."
        )
    _check_storage(storage, source)
    if storage == "fp8":
        shared = {HEAD: target.head} if form else {OWN_HEAD: target.head}
        options = options._replace(store=functools.partial(Fp8Weights, shared=shared))
    if files is not None and form is not None:
        _check_supported(files, form)
        config = files.config
        if taps is not None:
            config = formats.with_taps(config, form, checked_taps(taps, target))
        make = draft_maker(config, form, target, threshold)
        find = functools.partial(list_tensors, rename=formats.draft_tensor_name)
        return build(make, files, target.spec.dtype, options, find)
    if taps is not None:
        raise CheckpointError("This draft has no taps to choose. Leave out taps.")
    if source == "ngram":
        return NgramDraft()
    if source == "mtp":
        return read_mtp(files, target, options)
    if files is not None and is_assistant(files.config):
        return read_assistant(files, target, options)
    model: Target = source  # type: ignore[assignment]
    if files is not None:
        model = read_target(files, target.spec.dtype, options)
    if model.spec.mesh != target.spec.mesh:
        raise PlanError(
            "The draft model is not on the target's mesh. Pass the same mesh to both calls of "
            "load_target, or the model's hub id or folder to load_draft."
        )
    _check_tokens(files.name if files else "The draft model", model, target)
    return ModelDraft(model, target)


def _check_storage(storage: object, source: object) -> None:
    if storage not in get_args(DraftStorage):
        raise CheckpointError(f"storage={storage!r:.60} is unknown. Pass 'checkpoint' or 'fp8'.")
    if storage == "fp8" and source == "ngram":
        raise CheckpointError("The ngram draft has no weights to quantise. Use it as it is.")
    if storage == "fp8" and _is_target(source):
        raise CheckpointError(
            "storage='fp8' quantises a model as it loads. Pass its hub id or folder, and not a "
            "loaded model."
        )


def _check_supported(source: Source, form: formats.DraftFormat) -> None:
    """Refuse a trained draft whose config or files ask for arithmetic that jaxspec lacks."""
    is_ours = bool(source.file(MANIFEST) or source.file(TRAINING_RECORD))
    check_fields(source.config, form.scales, is_ours)
    if source.adapter:
        raise CheckpointError(f"{source.name} is an adapter for a draft. Merge it with PEFT first.")
    if source.base and form.kind != "eagle3" and source.base.fetched(MASK_EMBEDDING, silent=True):
        raise CheckpointError(
            f"{source.name} holds {MASK_EMBEDDING}, a trained embedding of the mask token, which is "
            "not supported. Use a draft without it."
        )


def draft_maker(
    config: Config, form: formats.DraftFormat, target: Target, threshold: float = 0.0
) -> Callable[[Weights], BlockDraft | Eagle3Draft]:
    """Read a draft's config, and return a function that builds the draft from a `Weights`."""
    if form.kind == "eagle3":
        eagle = formats.read_eagle3(config, form, target.spec)
        return lambda weights: Eagle3Draft(eagle, weights, target)
    block = formats.read_block(config, form, target.spec, threshold)
    return lambda weights: BlockDraft(block, weights, target)


def _is_target(value: object) -> bool:
    return isinstance(getattr(value, "spec", None), TargetSpec)


def checked_taps(taps: Sequence[int], target: Target) -> Taps:
    """Return the user's `taps` as a tuple, after checking them against the target's layer count."""
    layers = target.spec.layers
    taps = taps.tolist() if hasattr(taps, "tolist") else taps
    listed = isinstance(taps, Sequence) and bool(taps)
    if not listed or not all(is_integer(tap) and 0 <= tap <= layers for tap in taps):
        raise CheckpointError(
            f"taps={taps!r} is out of bounds. List whole numbers from 0 to {layers}."
        )
    return tuple(map(int, taps))


def _check_tokens(name: str, model: Target, target: Target) -> None:
    """Check that every id in both vocabularies means the same token. Their padding may differ."""
    advice = "Use a draft model with the target's tokenizer."
    if model.tokenizer is None or target.tokenizer is None:
        if model.spec.vocab_size != target.spec.vocab_size:
            raise CheckpointError(
                f"{name} has vocab_size={model.spec.vocab_size} and the target "
                f"{target.spec.vocab_size}, and without a tokenizer.json in both nothing shows that "
                f"their ids agree. {advice}"
            )
        return
    ours, theirs = model.tokenizer.tokens(), target.tokenizer.tokens()
    for index in sorted(ours.keys() & theirs.keys()):
        if ours[index] != theirs[index]:
            raise CheckpointError(
                f"{name} has another tokenizer than the target: its id {index} is {ours[index]!r}, "
                f"and the target's is {theirs[index]!r}. {advice}"
            )
