"""The format that `jaxspec.save` writes: a JSON manifest, and the tensors in Orbax shards.

Tensors are stored under their published names, so the format does not depend on how a module fuses
them.
"""

import contextlib
import functools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import REFETCH, REQUIRED, Config
from jaxspec.loading.formats.tensors import DTYPES, StoredTensor
from jaxspec.loading.source import MANIFEST, Source

FORMAT, VERSION = "jaxspec-model", 1
SHARD = r"weights-\d{5}"

Kind = Literal["model", "draft", "ngram", "mtp"]
Entries = dict[str, jax.ShapeDtypeStruct]
_CODES = {np.dtype(dtype): code for code, dtype in DTYPES.items()}


class Manifest(NamedTuple):
    """The contents of `jaxspec.json`: the kind of model, and the tensors in each shard."""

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
    """Read and validate the manifest. Return None for a checkpoint in a published format."""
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


def saved_tensors(source: Source, manifest: Manifest) -> dict[str, StoredTensor]:
    """List the saved tensors. Reading them keeps at most two shards in host memory at a time."""
    folder = source.weights.fetch([f"{shard}/" for shard in manifest.shards]).absolute()

    @functools.lru_cache(maxsize=1)
    def arrays(shard: str) -> dict[str, np.ndarray]:
        return load_arrays(folder / shard, manifest.shards[shard])

    def read(shard: str, name: str) -> np.ndarray:
        return arrays(shard)[name]

    return {
        name: StoredTensor(
            folder / shard, x.shape, _CODES[x.dtype], functools.partial(read, shard, name)
        )
        for shard, entries in manifest.shards.items()
        for name, x in entries.items()
    }


def check_version(record: Config, name: str, newest: int) -> None:
    """Raise unless `record` has the format `name`, in a version no later than `newest`."""
    record.choice("format", (name,))
    if record.integer("version") > newest:
        record.refuse("version", f"is newer than {newest}, which this jaxspec reads. Upgrade it.")


def _single_process_options() -> dict[str, Any]:
    """Return the options that stop Orbax from waiting for every process of `jax.distributed`."""
    return {"primary_host": jax.process_index(), "active_processes": {jax.process_index()}}


@contextlib.contextmanager
def _without_echoes(path: Path) -> Iterator[None]:
    """Keep Orbax from repeating, in dozens of tracebacks, an error that it also raises.

    Each of its threads logs the error. TensorStore and asyncio then report every operation that was
    still under way, possibly after the block has ended. So after a failure, the filters stay.
    """
    usual, threads, tasks = sys.unraisablehook, *map(logging.getLogger, ("absl", "asyncio"))

    def hook(report: Any) -> None:
        if str(report.exc_value) != "Event loop is closed":
            usual(report)

    def is_unrelated(record: logging.LogRecord) -> bool:
        text = f"{record.getMessage()} {record.exc_info}"
        return record.levelno < logging.ERROR or str(path) not in text

    sys.unraisablehook = hook
    threads.addFilter(is_unrelated)
    tasks.addFilter(is_unrelated)
    yield
    sys.unraisablehook = usual
    threads.removeFilter(is_unrelated)
    tasks.removeFilter(is_unrelated)


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """Yield `path`, by way of a link to its parent if Orbax would misread its name.

    Orbax uses the path as a glob pattern, and writes a broken checkpoint if that matches nothing.
    """
    if not re.search(r"[*?[\\]", path.parent.as_posix()):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "parent")).symlink_to(path.parent.absolute(), True)
        yield link / path.name


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write a new Orbax checkpoint from process 0 alone. The folder appears once it is complete.

    A failure to write raises `OSError`.
    """
    try:
        with _plainly_named(path) as plain_path:
            _save(plain_path, jax.device_get(dict(arrays)))
    except ValueError as error:  # TensorStore has the system's error only in its message
        if (code := re.search(r"os_error_code='(\d+)'", str(error))) is None:
            raise OSError(_first_line(error)) from None
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _save(path: Path, on_host: dict[str, Any]) -> None:
    import orbax.checkpoint as older
    from orbax.checkpoint import v1 as orbax

    if jax.process_count() == 1:
        with _without_echoes(path):
            orbax.save(path, on_host)
        return
    # The v1 `save` compares its path with every other process's, whatever the options say.
    single_process = older.options.MultiprocessingOptions(**_single_process_options())
    options = {"multiprocessing_options": single_process}
    handler = older.PyTreeCheckpointHandler(**options)
    with _without_echoes(path), older.Checkpointer(handler, **options) as writer:
        writer.save(path, on_host)


def load_arrays(path: Path, like: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Read an Orbax checkpoint onto the host. `like` gives each array's shape and dtype."""
    from orbax.checkpoint import v1 as orbax

    context = orbax.Context()
    for name, option in _single_process_options().items() if jax.process_count() > 1 else ():
        setattr(context.multiprocessing, name, option)
    try:
        with context, _plainly_named(path) as plain_path, _without_echoes(plain_path):
            empty = {name: np.empty(x.shape, x.dtype) for name, x in like.items()}
            return orbax.load(plain_path, empty)
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, even bare Exception
        raise CheckpointError(
            f"{path} is damaged or incomplete ({_first_line(error)}). Copy the whole folder again."
        ) from None
