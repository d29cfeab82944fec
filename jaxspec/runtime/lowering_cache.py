"""A cache of lowered Pallas kernels, in memory and inside the folder of JAX's persistent compilation cache.

JAX's cache is keyed by the lowered program, so it saves no tracing or lowering. For Mosaic GPU
kernels both run in Python, and they take much of the start-up time.
"""

import contextlib
import functools
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

import pallas_kernels
from jaxspec.runtime.devices import default_device
from jaxspec.runtime.files import write_bytes
from pallas_kernels.deltanet.reference import DeltaSteps

FOLDER = "jaxspec-kernels-1"
"""The name of the cache's folder, which ends in the version of the file format.

Each file holds a SHA-256 checksum, followed by a serialised `jax.export.Exported`.
"""

MAX_BYTES = 256 * 10**6
"""The size above which the least recently used kernels are deleted. One plan needs 1 to 2 MB."""
_SOURCES = Path(pallas_kernels.__file__).parent
_COMPILERS = ThreadPoolExecutor(thread_name_prefix="jaxspec-kernels")

jax.export.register_namedtuple_serialization(DeltaSteps, serialized_name="jaxspec.DeltaSteps")


def _source_digest() -> str:
    """Hash the name and the content of every kernel source file, in all subfolders."""
    files = [(str(p.relative_to(_SOURCES)), p.read_bytes()) for p in sorted(_SOURCES.rglob("*.py"))]
    return hashlib.sha256(repr(files).encode()).hexdigest()


_AT_IMPORT = _source_digest()


@functools.cache
def code_version() -> tuple[str, ...]:
    """Return the source hashes and library versions that determine a kernel's code.

    The references are imported with jaxspec and the kernels only on first use. A file may be edited
    in between, so the sources are hashed at both times.
    """
    return _AT_IMPORT, _source_digest(), jax.__version__, jaxlib.__version__


def _folder() -> Path | None:
    """Return the cache's folder, or None if there is no local JAX cache or no source to hash."""
    settings = jax.config.values
    place = settings["jax_compilation_cache_dir"]
    if not place or "://" in place or not settings["jax_enable_compilation_cache"]:
        return None
    return Path(place, FOLDER) if (_SOURCES / "backend.py").is_file() else None


def _read(path: Path) -> bytes | None:
    """Return a cached kernel and mark it as recently used, or None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:  # any fault other than a missing file is reported by `_write`
        return None
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        warnings.warn(f"The cached kernel {path} is damaged, so it is lowered again.", stacklevel=1)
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
    """Delete the least recently used files until the rest fit in `MAX_BYTES`."""
    files, total = {}, 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            files[path] = path.stat()
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        if (total := total + files[path].st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


def _compile_ahead(kernel: jax.export.Exported, shapes: list[Any]) -> None:
    """Start to compile a new kernel, while its program is still being traced.

    XLA compiles a program's kernels one after another, but skips those that the process has already
    compiled. The result is dropped. So is an error, which the program's own compilation meets again.
    """
    device = default_device()

    def compile_alone() -> None:
        with jax.default_device(device):
            alone = jax.jit(kernel.call, compiler_options={"xla_gpu_autotune_level": 0})
            alone.lower(*shapes).compile()

    if device.platform == "gpu":
        with contextlib.suppress(RuntimeError):  # the pool closes when the main thread ends
            _COMPILERS.submit(compile_alone)


@functools.lru_cache(maxsize=1024)
def _loaded(
    operation: functools.partial[Any],
    folder: Path | None,
    settings: str,
    structure: Any,
    leaves: Any,
) -> Callable[..., Any]:
    """Load an operation's lowering from `folder`, or lower it and save it there. `folder` may be None.

    `structure` and `leaves` are the operation's flattened arguments, with a `ShapeDtypeStruct` in
    place of each array. The returned function takes just those arrays. Under `vmap` it traces the
    operation itself, and bypasses the cache.
    """
    shapes = [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]

    def run(*arrays: Any) -> Any:
        given = iter(arrays)
        filled = [next(given) if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves]
        arguments, options = jax.tree.unflatten(structure, filled)
        return operation(*arguments, **options)

    run.__name__ = name = operation.func.__name__
    module, device = operation.func.__module__, default_device().device_kind
    key = repr((code_version(), module, device, operation.args, settings, structure, leaves))
    path = folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()}" if folder else None
    if (content := _read(path) if path else None) is None:
        kernel = jax.export.export(jax.jit(run), platforms=["cuda"])(*shapes)
        _compile_ahead(kernel, shapes)
        content = bytes(kernel.serialize())
        if path:
            _write(path, content)
    # A new kernel is deserialised too, so that JAX's cache sees the same program on the next run.
    call = jax.custom_batching.custom_vmap(jax.export.deserialize(bytearray(content)).call)

    @call.def_vmap
    def _(size: int, batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        results = jax.vmap(run, [0 if flag else None for flag in batched])(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return jax.jit(functools.wraps(run)(lambda *arrays: call(*arrays)))


def with_lowering_cache(operation: functools.partial[Any]) -> Callable[..., Any]:
    """Wrap a kernel so that it is lowered only once for each shape.

    That holds across processes while JAX's compilation cache is in a local folder. The kernel's
    arguments other than arrays go into the cache key, so they must be hashable, and their `repr`
    must show all that they hold.
    """

    code_version()  # hashes the sources just after the kernels are imported

    def is_array(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array | np.ndarray)

    def call(*arguments: Any, **options: Any) -> Any:
        # An export is for one device, and cannot go inside `shard_map`.
        if not jax.sharding.get_abstract_mesh().empty:
            return operation(*arguments, **options)
        leaves, structure = jax.tree.flatten((arguments, options))
        abstract = tuple(
            jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x for x in leaves
        )
        flags = sorted(item for item in jax.config.values.items() if "cache" not in item[0])
        kernel = _loaded(operation, _folder(), repr(flags), structure, abstract)
        return kernel(*filter(is_array, leaves))

    return call
