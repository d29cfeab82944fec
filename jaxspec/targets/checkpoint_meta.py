"""What a model keeps of its checkpoint besides the weights, so that it can be written again."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def _plain(value: Any) -> Any:
    """A config given as a dict may hold more than JSON does."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


class CheckpointMeta:
    """A config and the text of the small files beside it. Immutable, and quick to compare."""

    def __init__(
        self,
        config: Mapping[str, Any],
        files: Mapping[str, str] | None = None,
        hub_id: str | None = None,
        folder: Path | None = None,
    ) -> None:
        self.hub_id, self._folder = hub_id, folder
        self._config = json.dumps(dict(config), default=_plain)
        self._files = dict(files or {})
        identity = json.dumps([self._config, self._files, hub_id, str(folder)])
        self._digest = hashlib.sha256(identity.encode()).digest()

    def address(self) -> tuple[Any, str | None]:
        """The source and the revision from which more of the checkpoint can be read."""
        if self._folder is None:
            return self.config, None
        # A download's folder is named for its commit.
        return (self.hub_id, self._folder.name) if self.hub_id else (self._folder, None)

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self._config)

    def files(self, dtype: str) -> dict[str, str]:
        """The text of each file, for weights that are now in `dtype`."""
        config = self.config
        config.pop("auto_map", None)  # it names Python files, which are never copied
        config |= {
            key: dtype for key in ("dtype", "torch_dtype") if key in config or key == "dtype"
        }
        return self._files | {"config.json": json.dumps(config, indent=2) + "\n"}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointMeta) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __deepcopy__(self, memo: Any) -> "CheckpointMeta":
        return self

    def __repr__(self) -> str:
        return f"Origin({', '.join(['config.json', *self._files])})"
