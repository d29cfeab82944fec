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

    The files are kept as text, so that this object is hashable and can be a module's static data.
    """

    config_text: str = dataclasses.field(repr=False)
    companions: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    hub_id: str | None = None
    folder: Path | None = None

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

    def files(self, dtype: str) -> dict[str, str]:
        """Return the text of each file to save, by name, with the config's dtype set to `dtype`."""
        config = self.config | {"dtype": dtype}
        config.pop("auto_map", None)  # it names Python files, which are never copied
        if "torch_dtype" in config:
            config["torch_dtype"] = dtype
        return dict(self.companions) | {"config.json": json.dumps(config, indent=2) + "\n"}
