"""Finding a checkpoint's files, in a local folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import Config, read_text

SourceLike = str | os.PathLike[str] | Mapping[str, Any]

INDEX = "model.safetensors.index.json"
MANIFEST = "jaxspec.json"
TRAINING_RECORD = "training.json"
MODELOPT = "hf_quant_config.json"
COMPANIONS = (
    MODELOPT,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_SMALL_FILES = ["config.json", *COMPANIONS, INDEX, MANIFEST]


class Source:
    """A checkpoint's config and files, given as a hub id, a folder, a config file or a config dict.

    For a hub id, the constructor downloads only the small files. Weights are downloaded by `fetch`,
    so a config that is not supported is refused before any large download.
    """

    def __init__(self, source: SourceLike, revision: str | None = None) -> None:
        self.folder: Path | None = None
        self.hub_id: str | None = None
        if isinstance(source, Mapping):
            self.name, self.config = "the given config", Config(source, "config")
            return
        if not isinstance(source, str | os.PathLike) or source == "":
            raise CheckpointError(f"source={source!r} is not usable. Pass a hub id or a folder.")
        self.name, path = os.fspath(source), Path(os.path.expanduser(source))
        if not path.exists():
            if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
                raise CheckpointError(
                    f"{source} does not exist. Pass a checkpoint folder, or a hub id such as "
                    "HuggingFaceTB/SmolLM2-135M-Instruct."
                )
            self.hub_id, path = source, _download(source, revision, _SMALL_FILES)
        elif revision is not None:
            raise CheckpointError(f"revision={revision!r} needs a hub id, but {path} is local.")
        if path.is_dir():
            self.folder, path = path, path / "config.json"
            if not path.exists() and self.file(TRAINING_RECORD):
                raise CheckpointError(
                    f"The training run in {self.folder} has not finished. Repeat the call that "
                    "started it, without overwrite, and it resumes."
                )
            if not path.exists():
                raise CheckpointError(f"{path} is missing. Pass the folder that holds config.json.")
        elif path.suffix != ".json":
            raise CheckpointError(f"{path} is a file. Pass the folder that holds config.json.")
        self.config = Config.read(path)

    def file(self, name: str) -> Path | None:
        """Return the path of one of the small files, or None if the checkpoint lacks it."""
        return self.folder / name if self.folder and (self.folder / name).exists() else None

    def json(self, name: str) -> Config:
        """Read one of the small JSON files. The result is empty if the checkpoint lacks it."""
        path = self.file(name)
        return Config.read(path) if path else Config({}, name)

    def companions(self) -> tuple[tuple[str, str], ...]:
        """Return the name and text of each tokenizer, generation and quantisation file present."""
        return tuple((name, read_text(path)) for name in COMPANIONS if (path := self.file(name)))

    def fetch(self, names: list[str]) -> Path:
        """Download the named files if needed, and return the folder. Missing files are no error."""
        if self.folder is None:
            raise CheckpointError(
                f"{self.name} is a config alone, with no weights. Pass the checkpoint's folder, "
                "or weights='random' (--random-weights on the command line)."
            )
        if self.hub_id and not all((self.folder / name).is_file() for name in names):
            _download(self.hub_id, self.folder.name, names)  # the folder's name is the commit
        return self.folder


def _download(hub_id: str, revision: str | None, names: list[str]) -> Path:
    """Download the named files into the hub's cache, and return the snapshot's folder."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    bar = Silent if names is _SMALL_FILES else None  # every load checks these, so show no bar
    try:
        return Path(
            snapshot_download(hub_id, revision=revision, allow_patterns=names, tqdm_class=bar)
        )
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
    raise CheckpointError(f"{hub_id} {problem}")
