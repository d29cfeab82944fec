"""The folder that `jaxspec.save` writes: its manifest, and its tensors in Orbax shards.

Tensors are stored under their published names, so the format does not depend on how a module joins them.
"""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxspec.loading.config import REFETCH, REQUIRED, Config
from jaxspec.loading.source import MANIFEST, Source
from jaxspec.loading.tensors import DTYPES
from jaxspec.storage import check_version, load_arrays

FORMAT, VERSION = "jaxspec-model", 1
SHARD = r"weights-\d{5}"

Kind = Literal["model", "draft", "ngram", "mtp"]
Entries = dict[str, jax.ShapeDtypeStruct]
_CODES = {np.dtype(dtype): code for code, dtype in DTYPES.items()}


class Manifest(NamedTuple):
    kind: Kind
    shards: dict[str, Entries]
    confidence_threshold: float = 0.0

    def as_json(self) -> dict[str, Any]:
        shards = {
            shard: {n: {"dtype": _CODES[x.dtype], "shape": x.shape} for n, x in entries.items()}
            for shard, entries in self.shards.items()
        }
        return {
            "format": FORMAT,
            "version": VERSION,
            "kind": self.kind,
            "confidence_threshold": self.confidence_threshold or None,
            "shards": shards,
        }


def _entry(entry: Config) -> jax.ShapeDtypeStruct:
    shape = entry.integers("shape")
    if min(shape, default=1) < 1:
        entry.refuse("shape", f"is damaged. {REFETCH}")
    return jax.ShapeDtypeStruct(tuple(shape), DTYPES[entry.choice("dtype", tuple(DTYPES))])


def read_manifest(source: Source) -> Manifest | None:
    """The manifest, or None for a checkpoint in a published format."""
    if source.file(MANIFEST) is None:
        return None
    record = source.json(MANIFEST)
    check_version(record, FORMAT, VERSION)
    listed, shards = record.section("shards", REQUIRED), {}
    for shard in listed.values:
        if not re.fullmatch(SHARD, shard):
            listed.refuse(shard, "names no shard in the checkpoint's folder.")
        entries = listed.section(shard)
        shards[shard] = {name: _entry(entries.section(name)) for name in entries.values}
    threshold = record.number("confidence_threshold", 0.0)
    if threshold >= 1:
        record.refuse("confidence_threshold", "must be below 1.")
    return Manifest(record.choice("kind", get_args(Kind)), shards, threshold)


class SavedTensor(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize


def saved_tensors(source: Source, manifest: Manifest) -> dict[str, SavedTensor]:
    """Every tensor. At most two shards are in host memory at a time."""
    folder = source.fetch([f"{shard}/" for shard in manifest.shards]).absolute()

    @functools.lru_cache(maxsize=1)
    def arrays(shard: str) -> dict[str, np.ndarray]:
        return load_arrays(folder / shard, manifest.shards[shard])

    def read(shard: str, name: str) -> np.ndarray:
        return arrays(shard)[name]

    return {
        name: SavedTensor(
            folder / shard, x.shape, _CODES[x.dtype], functools.partial(read, shard, name)
        )
        for shard, entries in manifest.shards.items()
        for name, x in entries.items()
    }
