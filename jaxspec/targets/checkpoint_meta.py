"""What a model keeps of its checkpoint besides the weights, so that it can be written again."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def _plain(value: Any) -> Any:
    """A config given as a dict may hold more than JSON does."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


@dataclasses.dataclass(frozen=True)
class CheckpointMeta:
    """A config and the small files beside it, as text, so that it can be a module's static data."""

    config_text: str = dataclasses.field(repr=False)
    companions: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    hub_id: str | None = None
    folder: Path | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], *rest: Any) -> "CheckpointMeta":
        return cls(json.dumps(dict(config), default=_plain), *rest)

    def address(self) -> tuple[Any, str | None]:
        """The source and the revision from which more of the checkpoint can be read."""
        if self.folder is None:
            return self.config, None
        # A download's folder is named for its commit.
        return (self.hub_id, self.folder.name) if self.hub_id else (self.folder, None)

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_text)

    def files(self, dtype: str) -> dict[str, str]:
        """The text of each file, for weights that are now in `dtype`."""
        config = self.config | {"dtype": dtype}
        config.pop("auto_map", None)  # it names Python files, which are never copied
        if "torch_dtype" in config:
            config["torch_dtype"] = dtype
        return dict(self.companions) | {"config.json": json.dumps(config, indent=2) + "\n"}
