"""`save`: writing a target or a draft as an Orbax checkpoint."""

import collections
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxspec.drafts.assistant import AssistantDraft
from jaxspec.drafts.block import BlockDraft
from jaxspec.drafts.eagle3 import Eagle3Draft
from jaxspec.drafts.model import ModelDraft
from jaxspec.drafts.mtp import MtpDraft
from jaxspec.drafts.ngram import NgramDraft
from jaxspec.errors import CheckpointError
from jaxspec.layers.params import named_tensors
from jaxspec.loading.export import draft_tensors
from jaxspec.loading.formats.orbax import SHARD, Kind, Manifest, save_arrays
from jaxspec.loading.source import COMPANIONS, MANIFEST
from jaxspec.parallel.mesh import mesh_of, no_ambient_mesh, to_host
from jaxspec.parallel.multihost import check_writer, is_leader, on_leader
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.files import (
    clear_abandoned,
    folder_path,
    replacing_folder,
    write_bytes,
    write_json,
    writing_to,
)
from jaxspec.targets.checkpoint_meta import CheckpointMeta

SHARD_BYTES = 2**30

Tensors = Iterable[tuple[str, Any]]


@no_ambient_mesh()
def save(model: Target | Draft, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a target or a draft as an Orbax checkpoint, which `load_target` or `load_draft` opens.

    The folder holds the weights in their current dtype and quantisation, the config, the tokenizer,
    and a draft's taps and confidence threshold. It appears only once it is complete. Sharded
    weights are gathered first, so the checkpoint does not depend on the mesh.

    Args:
        model: A model from `load_target`, `load_draft` or `train_draft`.
        folder: A new or empty folder.
        overwrite: Whether to replace a checkpoint that `save` wrote to the folder before. Other
            files are never replaced.

    Returns:
        The folder's absolute path.

    Raises:
        CheckpointError: The folder is in use, or cannot be written. It is left as it was.

    Example:
        >>> target = load_target(save(target, "my-target"))
    """
    kind, files, tensors = _contents(model)
    path, mesh = folder_path(folder), mesh_of(model)
    threshold = model.config.confidence_threshold if isinstance(model, BlockDraft) else 0.0
    check_writer(mesh)

    def prepare() -> None:
        with writing_to(path):
            clear_abandoned(path)
            _check_free(path, overwrite)

    on_leader(mesh, prepare)
    gathered = ((name, to_host(array)) for name, array in tensors)

    def write() -> None:
        try:
            _write(path, Manifest(kind, {}, threshold), files, gathered, overwrite)
        finally:
            if mesh is not None and mesh.is_multi_process:
                _exhaust(gathered)

    if not is_leader(mesh):  # every process takes part in every gather, even if the writing fails
        _exhaust(gathered)
    on_leader(mesh, write)
    return path


def _exhaust(tensors: Tensors) -> None:
    """Consume the remaining tensors, so that this process takes part in their all-gathers."""
    collections.deque(tensors, maxlen=0)


def _write(
    path: Path, manifest: Manifest, files: dict[str, str], tensors: Tensors, overwrite: bool
) -> None:
    with writing_to(path), replacing_folder(path) as new:
        shards = {}
        for index, arrays in enumerate(_shards(tensors)):
            shard = f"weights-{index:05}"
            save_arrays(new / shard, arrays)
            shards[shard] = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in arrays.items()}
        for name, text in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            write_bytes(new / name, text.encode())
        write_json(new / MANIFEST, manifest._replace(shards=shards).as_json())
        _check_free(path, overwrite)  # again, since writing may have taken minutes


def _contents(model: Any) -> tuple[Kind, dict[str, str], Tensors]:
    """Return what to save for a model: its kind, the text of its small files, and its tensors."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model)):
        raise CheckpointError("Abstract weights cannot be saved. Load without weights='abstract'.")
    if isinstance(model, NgramDraft | MtpDraft):  # their shapes follow from the target
        kind: Kind = "mtp" if isinstance(model, MtpDraft) else "ngram"
        return kind, {"config.json": "{}\n"}, named_tensors(model)
    if isinstance(model, BlockDraft | Eagle3Draft):
        assert model.spec.target is not None
        return "draft", model.config.meta.files(model.spec.target.dtype), draft_tensors(model)
    if isinstance(model, AssistantDraft):
        assert model.spec.target is not None
        return "draft", model.meta.files(model.spec.target.dtype), named_tensors(model)
    model = model.model if isinstance(model, ModelDraft) else model
    if isinstance(getattr(model, "meta", None), CheckpointMeta):
        return "model", model.meta.files(model.spec.dtype), named_tensors(model)
    raise CheckpointError(
        f"A {type(model).__name__} cannot be saved. Pass what load_target, load_draft or "
        "train_draft returned, and then the folder."
    )


def _shards(tensors: Tensors) -> Iterator[dict[str, Any]]:
    """Group tensors into shards of at most `SHARD_BYTES`. A larger tensor gets its own shard."""
    shard: dict[str, Any] = {}
    for name, array in tensors:
        if shard and sum(x.nbytes for x in shard.values()) + array.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = array
    if shard:
        yield shard


def _check_free(path: Path, overwrite: bool) -> None:
    """Raise unless `path` is new, is empty, or holds only a checkpoint that may be overwritten."""
    if path.exists() and (
        path.is_mount() or path.samefile(".") or not os.access(path.parent, os.W_OK)
    ):
        raise CheckpointError(
            f"{path} cannot be replaced as a whole: it is the working folder or a mount point, or its "
            "parent is read-only. Pass a new folder inside it."
        )
    names = sorted(entry.name for entry in path.iterdir()) if path.exists() else []
    ours = (MANIFEST, "config.json", *COMPANIONS)
    saved = MANIFEST in names
    others = [n for n in names if not saved or not (n in ours or re.fullmatch(SHARD, n))]
    if others:
        raise CheckpointError(
            f"{path} holds {others[0]}, which jaxspec.save did not write. Pass a new or empty folder."
        )
    if names and not overwrite:
        raise CheckpointError(
            f"{path} holds a checkpoint. Pass another folder, or overwrite=True to replace it."
        )
