"""Listing a checkpoint's tensors, from the files that transformers would read."""

from collections.abc import Callable
from pathlib import Path

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import Config
from jaxspec.loading.formats.orbax import read_manifest, saved_tensors
from jaxspec.loading.formats.safetensors import read_header
from jaxspec.loading.formats.tensors import StoredTensor, Tensors
from jaxspec.loading.formats.torch import read_pickle
from jaxspec.loading.location import Location
from jaxspec.loading.source import MANIFEST, WEIGHT_FILES, Source

Rename = Callable[[str], str | None]


def read_file(path: Path) -> dict[str, StoredTensor]:
    return read_header(path) if path.suffix == ".safetensors" else read_pickle(path)


def list_tensors(source: Source, rename: Rename = lambda name: name) -> Tensors:
    """List a checkpoint's tensors under the names from `rename`, which returns None to skip one."""
    tensors, stored_as = {}, dict[str, str]()
    for stored, tensor in _stored_tensors(source, rename).items():
        if (name := rename(stored)) is None:
            continue
        if stored_as.setdefault(name, stored) != stored:
            raise CheckpointError(
                f"{source.name} holds both {stored_as[name]} and {stored}, which are names of one "
                "tensor. Remove one of them."
            )
        tensors[name] = tensor
    return tensors


def _stored_tensors(source: Source, rename: Rename) -> Tensors:
    """List the tensors under their stored names, from the first format that the checkpoint has."""
    if manifest := read_manifest(source):
        if other := next(filter(source.weights.file, WEIGHT_FILES), None):
            raise CheckpointError(
                f"{source.name} holds both {other} and weights from jaxspec.save. Remove that file, "
                f"or remove {MANIFEST} to load it."
            )
        return saved_tensors(source, manifest)
    place, chosen = source.weights, source.config.string("transformers_weights", None)
    if chosen and (Path(chosen).is_absolute() or ".." in Path(chosen).parts):
        source.config.refuse("transformers_weights", "must name a file in the checkpoint's folder.")
    names = [chosen] if chosen else WEIGHT_FILES
    for name in names:
        is_index = name.endswith(".index.json")
        if path := place.fetched(name, silent=is_index):
            return _read_shards(place, path, rename) if is_index else read_file(path)
    advice = place.foreign_format() or " Download the weights, or convert them to safetensors."
    raise CheckpointError(
        f"{place.name} has {'no' if chosen else 'neither'} {' nor '.join(names)}.{advice}"
    )


def _read_shards(place: Location, path: Path, rename: Rename) -> Tensors:
    """List the tensors of a sharded checkpoint. Only shards with a wanted tensor are fetched."""
    index = Config.read(path).section("weight_map")
    for name, shard in index.values.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            index.refuse(name, "must name a file in the checkpoint's folder.")
    listed = {name: shard for name, shard in index.values.items() if rename(name) is not None}
    shards = sorted(set(listed.values()))
    folder = place.fetch(shards)
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        raise CheckpointError(
            f"{folder} lacks {', '.join(missing)}, which {path.name} lists. Download every shard."
        )
    headers = {shard: read_file(folder / shard) for shard in shards}
    for name, shard in listed.items():
        if name not in headers[shard]:
            raise CheckpointError(
                f"{folder / shard} lacks the tensor {name}, which {path.name} places there. "
                "Download the index and its shards from one revision."
            )
    unlisted = {name: t for header in headers.values() for name, t in header.items()}
    return unlisted | {name: headers[shard][name] for name, shard in listed.items()}
