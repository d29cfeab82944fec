"""Atomic writes: after a crash, a file is either whole or as it was before."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxspec.errors import CheckpointError

PARTIAL = ".partial"
"""The suffix of a file that is still being written."""


def folder_path(folder: str | os.PathLike[str]) -> Path:
    """Check an output folder, which need not exist yet, and return its absolute path."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise CheckpointError(f"folder={folder!r:.80} is not usable. Pass a path.")
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{path} is a file. Pass a new or empty folder.")
    return path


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
