"""The metadata that a model keeps from its checkpoint, so that it can be saved again."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def _json_fallback(value: Any) -> Any:
    """Convert a value that JSON cannot encode, which a config passed as a dict may contain."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


@dataclasses.dataclass(frozen=True)
class CheckpointMeta:
    """A checkpoint's config, its other small files (`companions`), and where it came from.

    This is static data of a module, so it is part of the key of every program that takes the model.
    None of it changes what a program computes, and so any two of these objects are equal.
    """

    config_text: str = dataclasses.field(repr=False, compare=False)
    companions: tuple[tuple[str, str], ...] = dataclasses.field(
        default=(), repr=False, compare=False
    )
    name: str = dataclasses.field(default="", compare=False)
    """The hub id or the absolute path by which other programs can find the model, if it has one."""
    hub_id: str | None = dataclasses.field(default=None, compare=False)
    folder: Path | None = dataclasses.field(default=None, compare=False)
    """The folder of the weights. For an adapter, this and `hub_id` are those of its base."""

    @classmethod
    def of(cls, config: Mapping[str, Any], *rest: Any) -> "CheckpointMeta":
        return cls(json.dumps(dict(config), default=_json_fallback), *rest)

    def address(self) -> tuple[Any, str | None]:
        """Return the source and revision from which more of the checkpoint can be read.

        If no folder was recorded, the source is the config alone.
        """
        if self.folder is None:
            return self.config, None
        # The hub's cache names a snapshot's folder after its commit, which serves as the revision.
        return (self.hub_id, self.folder.name) if self.hub_id else (self.folder, None)

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_text)

    def saved_config(self, dtype: str) -> dict[str, Any]:
        """Return the config to save beside weights in `dtype`."""
        config = self.config | {"dtype": dtype}
        for key in ("auto_map", "transformers_weights"):  # they name files that are not copied
            config.pop(key, None)
        return config | ({"torch_dtype": dtype} if "torch_dtype" in config else {})

    def files(self, dtype: str) -> dict[str, str]:
        """Return the text of each file to save, by name."""
        config = json.dumps(self.saved_config(dtype), indent=2) + "\n"
        return dict(self.companions) | {"config.json": config}
