"""`Source`: the config and the files that make up a checkpoint, with its adapter if it has one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import Config
from jaxspec.loading.location import Location

SourceLike = str | os.PathLike[str] | Mapping[str, Any]

INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that may hold or list a published checkpoint's weights. The first that exists counts."""
MANIFEST = "jaxspec.json"
TRAINING_RECORD = "training.json"
ADAPTER = "adapter_config.json"
MODELOPT = "hf_quant_config.json"
GENERATION = "generation_config.json"
MASK_EMBEDDING = "mask_embedding.pt"
NAMED_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json")
"""These are downloaded only if the other files do not replace them."""
COMPANIONS = (MODELOPT, GENERATION, *TOKENIZER_FILES, *OLDER_TOKENIZER_FILES, NAMED_TEMPLATES)
"""What `save` may write besides the config and the weights."""
_CONFIGS = ("config.json", MANIFEST, ADAPTER, MODELOPT, GENERATION)
_SMALL_FILES = (*_CONFIGS, *TOKENIZER_FILES, f"{NAMED_TEMPLATES}/*.jinja")


class Source:
    """A checkpoint, given as a hub id, a folder, a config file or a config dict.

    For a hub id, the constructor downloads only the small files, so a config that is not supported
    is refused before any large download.

    Attributes:
        name: The checkpoint as the user named it.
        base: Where the config and the weights are. None for a config alone.
        adapter: Where a PEFT adapter for those weights is, if there is one.
    """

    def __init__(self, source: SourceLike, revision: str | None = None) -> None:
        self.base: Location | None = None
        self.adapter: Location | None = None
        if isinstance(source, Mapping):
            self.name, self.config = "the given config", Config.of(source, "config")
            return
        if not isinstance(source, str | os.PathLike) or source == "":
            raise CheckpointError(f"source={source!r} is not usable. Pass a hub id or a folder.")
        place = Location(source, revision, _SMALL_FILES)
        self.name = place.name
        if place.folder.is_dir():
            self.adapter = place if place.file(ADAPTER) else None
            self.base = _base_of(place) if self.adapter else place
            self.config = _read_config(self.base)
        elif place.folder.suffix == ".json":
            self.config = Config.read(place.folder)
        else:
            advice = place.foreign_format() or " Pass the folder that holds config.json."
            raise CheckpointError(f"{place.folder} is a file.{advice}")

    @property
    def weights(self) -> Location:
        """Where the weights are. Raises `CheckpointError` for a config alone."""
        if self.base is None:
            raise CheckpointError(
                f"{self.name} is a config alone, with no weights. Pass the checkpoint's folder, "
                "or weights='random' (--random-weights on the command line)."
            )
        return self.base

    def file(self, name: str) -> Path | None:
        """Return the path of one of the small files, or None if the checkpoint lacks it."""
        paths = (place.file(name) for place in (self.adapter, self.base) if place)
        return next(filter(None, paths), None)

    def json(self, name: str) -> Config:
        """Read one of the small JSON files. The result is empty if the checkpoint lacks it."""
        path = self.file(name)
        return Config.read(path) if path else Config({}, name)


def _read_config(place: Location) -> Config:
    if path := place.file("config.json"):
        return Config.read(path)
    if place.file(TRAINING_RECORD):
        raise CheckpointError(
            f"The training run in {place.folder} has not finished. Repeat the call that started it, "
            "without overwrite, and it resumes."
        )
    advice = place.foreign_format() or " Pass the folder or the hub id that holds config.json."
    raise CheckpointError(f"{os.path.join(place.name, 'config.json')} is missing.{advice}")


def _base_of(adapter: Location) -> Location:
    """Find an adapter's base model: beside it in a local folder, or else where its config says.

    As in transformers, weights beside an adapter on the hub do not count, since they are often the
    merged ones.
    """
    config, key = adapter.json(ADAPTER), "base_model_name_or_path"
    name = config.string(key, "")
    has_weights = any(map(adapter.file, (*WEIGHT_FILES, MANIFEST)))
    is_beside = name in ("", adapter.hub_id) if adapter.hub_id else has_weights
    if is_beside and adapter.file("config.json"):
        return adapter
    advice = "Set it to the base model's hub id or folder, or copy the adapter's files beside it."
    if not name:
        config.refuse(key, f"is missing. {advice}")
    try:
        is_local = os.path.exists(os.path.expanduser(name))
        base = Location(name, None if is_local else config.string("revision", None), _SMALL_FILES)
    except CheckpointError as error:
        config.refuse(key, f"names a base model that cannot be opened. {advice} The cause: {error}")
    if base.file(ADAPTER):
        config.refuse(key, f"names another adapter, and only one can be merged. {advice}")
    return base
