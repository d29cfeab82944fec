"""Finding a checkpoint's files, in a local folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import Config

_HUB_ID = r"(\w[\w.-]*/)?\w[\w.-]*"
_FOREIGN = {
    "*.gguf": "GGUF",
    "*.onnx": "ONNX",
    "consolidated*.pth": "Meta's own",
    "*.msgpack": "Flax's",
    "*.h5": "TensorFlow's",
    "*.mlpackage": "Core ML",
}
"""The formats that people mistake for a checkpoint, by the names of their files."""


class Location:
    """A local folder or a hub repository. Files on the hub are downloaded only when asked for.

    Args:
        first: The files to download at once, as names or patterns.
    """

    def __init__(
        self, place: str | os.PathLike[str], revision: str | None, first: Sequence[str]
    ) -> None:
        self.name, self.folder = os.fspath(place), Path(os.path.expanduser(place))
        self.hub_id: str | None = None
        if os.path.exists(self.folder):
            if revision is not None:
                raise CheckpointError(
                    f"revision={revision!r} needs a hub id, but {self.folder} is local."
                )
        elif isinstance(place, str) and re.fullmatch(_HUB_ID, place):
            self.hub_id, self.folder = place, _download(place, revision, first, silent=True)
        else:
            raise CheckpointError(
                f"{place} does not exist. Pass a checkpoint folder, or a hub id such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct."
            )

    def file(self, name: str) -> Path | None:
        """Return the path of a file that is on disk, or None if it is not."""
        return self.folder / name if os.path.lexists(self.folder / name) else None

    def json(self, name: str) -> Config:
        """Read a JSON file that is on disk. The result is empty if there is none."""
        path = self.file(name)
        return Config.read(path) if path else Config({}, name)

    def fetch(self, names: Sequence[str], silent: bool = False) -> Path:
        """Download the named files if needed, and return the folder. Missing files are no error."""
        if self.hub_id and not all((self.folder / name).is_file() for name in names):
            # The folder's name is the commit. The hub's client warns if no name at all exists.
            _download(self.hub_id, self.folder.name, [*names, "config.json"], silent)
        return self.folder

    def fetched(self, name: str, silent: bool = False) -> Path | None:
        """Download one file if needed, and return its path, or None if there is no such file."""
        self.fetch([name], silent)
        return self.file(name)

    def foreign_format(self) -> str:
        """Return a sentence on the unsupported format that this is or holds. It may be empty."""
        for pattern, kind in _FOREIGN.items():
            named = self.hub_id and pattern.lstrip("*.") in self.hub_id.lower()
            if named or self.folder.match(pattern) or any(self.folder.glob(pattern)):
                return (
                    f" It is in {kind} format, which is not supported: pass the transformers "
                    "checkpoint of the same model."
                )
        return ""


def _download(hub_id: str, revision: str | None, names: Sequence[str], silent: bool) -> Path:
    """Download the named files into the hub's cache, and return the snapshot's folder."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    options: dict[str, Any] = {"allow_patterns": [*names], "tqdm_class": Silent if silent else None}
    try:
        return Path(snapshot_download(hub_id, revision=revision, **options))
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}. Pass a branch, tag or commit that exists."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            "is neither a folder nor a model on the Hugging Face Hub. Check its spelling; for a "
            "private model, run `hf auth login`."
        )
    except Exception as error:  # the hub's transport errors have no common base across versions
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:160]}"
        problem = (
            f"is not a folder, is not in the cache, and could not be downloaded ({reason}). Check "
            "the name, the network and HF_HUB_OFFLINE, or pass a folder that holds the checkpoint."
        )
        if snapshot := getattr(error, "snapshot_path", None):
            lacking = re.search(r"missing \((.*?)\)\. ", str(error))
            problem = (
                f"is in the cache without {lacking[1] if lacking else 'some files'}, and the hub "
                f"cannot be reached ({reason}). Load it once with the network and without "
                f"HF_HUB_OFFLINE, or pass the folder {snapshot} to use only what is there."
            )
    raise CheckpointError(f"{hub_id} {problem}")
