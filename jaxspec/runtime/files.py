"""Atomic writes: after a crash, a file or a folder is either whole or as it was before."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxspec.errors import CheckpointError

PARTIAL = ".partial"
"""The suffix of a file that is still being written."""
_NEW, _OLD, _LOCK = "new", "old", "lock"


def folder_path(folder: str | os.PathLike[str]) -> Path:
    """Check an output folder, which need not exist yet, and return its absolute path."""
    if not isinstance(folder, str | os.PathLike) or folder == "" or "\0" in str(folder):
        raise CheckpointError(f"folder={folder!r:.80} is not usable. Pass a path.")
    path = Path(os.path.realpath(os.path.expanduser(folder)))
    if os.path.exists(path) and not os.path.isdir(path):
        raise CheckpointError(f"{path} is a file. Pass a new or empty folder.")
    return path


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn an `OSError` of the block, such as a full disk, into one `CheckpointError`."""
    try:
        yield
    except BrokenPipeError:  # from a progress bar, and not from the folder
        raise
    except OSError as error:
        raise CheckpointError(
            f"{folder} cannot be written: {error.strerror or error}. Free some space or check the "
            "permissions, and repeat the call. What was saved there before is unharmed."
        ) from None


def cache_folder(name: str) -> Path:
    """Return one of jaxspec's folders in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxspec", name)


def write_bytes(
    path: Path,
    content: bytes,
    *,
    stage: str = PARTIAL,
    before_rename: Callable[[], object] = lambda: None,
) -> None:
    """Write or replace a file atomically, by renaming a temporary file.

    Args:
        stage: The suffix of the temporary file. Concurrent writers each need their own.
        before_rename: Called once the content is on disk, just before the rename.
    """
    partial = path.with_name(path.name + stage)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        before_rename()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_bytes(path, (json.dumps(values, indent=2) + "\n").encode())


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block ends without an error.

    The work happens in `NAME.partial-*` beside `path`. Its writer holds a lock inside it, by which
    `clear_abandoned` knows that the writer is alive.
    """
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"{path.name}{PARTIAL}-", dir=path.parent))
    try:
        with filelock.FileLock(scratch / _LOCK):
            (scratch / _NEW).mkdir()
            yield scratch / _NEW
            if path.exists():
                path.rename(scratch / _OLD)
            (scratch / _NEW).rename(path)
    finally:
        _remove_scratch(scratch, path)


def _remove_scratch(scratch: Path, path: Path) -> None:
    """Remove a writer's folder, after putting back what it had moved aside and not replaced."""
    if (scratch / _OLD).exists() and (scratch / _NEW).exists() and not path.exists():
        shutil.move(scratch / _OLD, path)
    shutil.rmtree(scratch, ignore_errors=True)


def clear_abandoned(path: Path) -> None:
    """Remove what killed calls of `replacing_folder` have left beside `path`."""
    import filelock

    for scratch in path.parent.glob(f"{glob.escape(path.name)}{PARTIAL}-*/"):
        # A timeout, which is an OSError, means that the writer is alive.
        with contextlib.suppress(OSError):
            if {entry.name for entry in scratch.iterdir()} <= {_NEW, _OLD, _LOCK}:
                with filelock.FileLock(scratch / _LOCK, timeout=0):
                    _remove_scratch(scratch, path)
