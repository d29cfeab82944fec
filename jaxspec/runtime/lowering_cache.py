"""A disk cache of lowered Pallas kernels, inside the folder of JAX's persistent compilation cache.

JAX's cache is keyed by the lowered program, so it saves no tracing or lowering. For Mosaic GPU kernels
both run in Python, and they take most of the start-up time.
"""

import contextlib
import functools
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

import pallas_kernels
from jaxspec.runtime.files import write_bytes
from pallas_kernels.deltanet.reference import DeltaSteps

FOLDER = "jaxspec-kernels-1"
"""It ends in the format's version. A file is a SHA-256 digest, and then a `jax.export.Exported`."""

MAX_BYTES = 256 * 10**6
"""Above this size, the kernels that were used least recently are deleted. A plan's take 1 to 2 MB."""
_SOURCES = Path(pallas_kernels.__file__).parent

jax.export.register_namedtuple_serialization(DeltaSteps, serialized_name="jaxspec.DeltaSteps")


def _source_digest() -> str:
    """A hash of the name and the content of every kernel source file, in all subfolders."""
    files = [(str(p.relative_to(_SOURCES)), p.read_bytes()) for p in sorted(_SOURCES.rglob("*.py"))]
    return hashlib.sha256(repr(files).encode()).hexdigest()


_AT_IMPORT = _source_digest()


@functools.cache
def _code_version() -> tuple[str, ...]:
    """Everything that can change a kernel's code.

    The references are imported with jaxspec and the kernels only on first use. A file may be edited in
    between, so the sources are hashed at both times.
    """
    return _AT_IMPORT, _source_digest(), jax.__version__, jaxlib.__version__


def _folder() -> Path | None:
    """The cache's folder, or None without a local JAX cache or without source files to hash."""
    settings = jax.config.values
    place = settings["jax_compilation_cache_dir"]
    if not place or "://" in place or not settings["jax_enable_compilation_cache"]:
        return None
    return Path(place, FOLDER) if (_SOURCES / "backend.py").is_file() else None


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:  # any fault other than a missing file is reported by `_write`
        return None
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        warnings.warn(f"The cached kernel {path} is damaged, so it is made again.", stacklevel=1)
        return None
    with contextlib.suppress(OSError):  # a read-only cache is never evicted anyway
        os.utime(path)
    return content[32:]


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(content).digest() + content, stage=f".{uuid.uuid4().hex}")
        _evict(path.parent)
    except OSError as error:
        warnings.warn(
            f"Kernels cannot be cached in {path.parent}: {error.strerror}. Fix that, or move the "
            "cache with JAX_COMPILATION_CACHE_DIR.",
            stacklevel=1,
        )


def _evict(folder: Path) -> None:
    """Keep the most recently used files that fit in `MAX_BYTES`."""
    files, total = {}, 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            files[path] = path.stat()
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        if (total := total + files[path].st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


@functools.lru_cache(maxsize=1024)
def _loaded(
    operation: functools.partial[Any], folder: Path, settings: str, structure: Any, leaves: Any
) -> Callable[..., Any]:
    """The operation as a function of its arrays, for which `leaves` holds `ShapeDtypeStruct`s."""
    shapes = [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]

    def run(*arrays: Any) -> Any:
        given = iter(arrays)
        filled = [next(given) if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves]
        arguments, options = jax.tree.unflatten(structure, filled)
        return operation(*arguments, **options)

    run.__name__ = name = operation.func.__name__
    module, device = operation.func.__module__, jax.local_devices()[0].device_kind
    key = repr((_code_version(), module, device, settings, structure, leaves))
    path = folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()}"
    if (content := _read(path)) is None:
        content = bytes(jax.export.export(jax.jit(run), platforms=["cuda"])(*shapes).serialize())
        _write(path, content)
    # A new kernel goes the same way as a cached one, so that XLA's cache sees one program.
    call = jax.custom_batching.custom_vmap(jax.export.deserialize(bytearray(content)).call)

    @call.def_vmap
    def _(size: int, batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        results = jax.vmap(run, [0 if flag else None for flag in batched])(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return jax.jit(functools.wraps(run)(lambda *arrays: call(*arrays)))


def with_lowering_cache(operation: functools.partial[Any]) -> Callable[..., Any]:
    """The same operation, lowered only once for each shape while JAX's cache is in a local folder.

    Its arguments other than arrays must be hashable, and print all that they hold.
    """

    _code_version()

    def is_array(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | np.ndarray)

    def call(*arguments: Any, **options: Any) -> Any:
        # An export is for one device, and cannot go inside `shard_map`.
        if (folder := _folder()) is None or not jax.sharding.get_abstract_mesh().empty:
            return operation(*arguments, **options)
        leaves, structure = jax.tree.flatten((arguments, options))
        abstract = tuple(
            jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x for x in leaves
        )
        settings = repr(
            sorted(item for item in jax.config.values.items() if "cache" not in item[0])
        )
        return _loaded(operation, folder, settings, structure, abstract)(*filter(is_array, leaves))

    return call
