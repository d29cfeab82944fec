"""Lowered kernels, kept beside JAX's persistent cache.

That cache is keyed by a lowered program, so it spares no tracing or lowering. For Mosaic GPU kernels
both run in Python, and take most of a start.
"""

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

from pallas_kernels.delta import Steps

FOLDER = "jaxspec-kernels-1"
"""It ends in the format's version. A file is a SHA-256 digest, and then a `jax.export.Exported`."""

jax.export.register_namedtuple_serialization(Steps, serialized_name="pallas_kernels.delta.Steps")


def _sources() -> str:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_AT_IMPORT = _sources()


@functools.cache
def _code() -> tuple[str, ...]:
    """So that no edit or upgrade meets an old kernel. Their modules load later than this one."""
    return _AT_IMPORT, _sources(), jax.__version__, jaxlib.__version__


def _folder() -> Path | None:
    settings = jax.config.values
    place = settings["jax_compilation_cache_dir"]
    if not place or "://" in place or not settings["jax_enable_compilation_cache"]:
        return None
    return Path(place, FOLDER) if Path(__file__).with_suffix(".py").is_file() else None


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:  # if it is more than absent, writing it will say so
        return None
    if hashlib.sha256(content[32:]).digest() == content[:32]:
        return content[32:]
    warnings.warn(f"The cached kernel {path} is damaged, so it is made again.", stacklevel=1)
    return None


def _write(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}")  # other processes may be writing it too
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        os.replace(partial, path)
    except OSError as error:
        warnings.warn(
            f"Kernels cannot be cached in {path.parent}: {error.strerror}. Mend that, or move the "
            "cache with JAX_COMPILATION_CACHE_DIR.",
            stacklevel=1,
        )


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
    key = repr((_code(), jax.local_devices()[0].device_kind, settings, structure, leaves))
    path = folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()}"
    if (content := _read(path)) is None:
        content = bytes(jax.export.export(jax.jit(run), platforms=["cuda"])(*shapes).serialize())
        _write(path, content)
    # A new kernel goes the same way as a kept one, so that XLA's cache sees one program.
    call = jax.custom_batching.custom_vmap(jax.export.deserialize(bytearray(content)).call)

    @call.def_vmap
    def _(size: int, batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        results = jax.vmap(run, [0 if flag else None for flag in batched])(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return jax.jit(functools.wraps(run)(lambda *arrays: call(*arrays)))


def kept(operation: functools.partial[Any]) -> Callable[..., Any]:
    """The same operation, lowered only once for each shape while JAX's cache is in a local folder.

    Its arguments other than arrays must be hashable, and print all that they hold.
    """

    _code()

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
