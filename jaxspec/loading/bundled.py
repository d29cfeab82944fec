"""The trained draft that ships with the package."""

import json
from importlib import resources
from pathlib import Path

import jax

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import fingerprint
from jaxspec.loading.source import TRAINING_RECORD
from jaxspec.protocols import Target
from jaxspec.targets.custom import CustomTarget

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RELATIVE_PATH = Path("checkpoints", "smollm2-135m-dspark")
_SHAPE = {"layers": 30, "hidden_size": 576, "vocab_size": 49152}


def _folder() -> Path:
    """Find the draft's folder: inside the package in a wheel, or next to it in a checkout."""
    package = Path(str(resources.files("jaxspec")))
    for folder in (package / _RELATIVE_PATH, package.parent / _RELATIVE_PATH):
        if (folder / TRAINING_RECORD).is_file():
            return folder
    raise CheckpointError(f"This installation lacks {_RELATIVE_PATH}. Install jaxspec again.")


def bundled_folder(target: Target, trained: bool) -> Path:
    """Return the bundled draft's folder, after checking that the draft suits `target`.

    The target's shape must always match. If the draft's `trained` weights are wanted, the target
    must also have the weights that the draft was trained on.
    """
    folder, problem = _folder(), None
    if any(getattr(target.spec, name) != size for name, size in _SHAPE.items()):
        problem = "another shape"
    elif trained and isinstance(target, CustomTarget):
        problem = "weights that cannot be compared with that model's"
    elif trained and isinstance(target.embedding, jax.Array):
        record = json.loads((folder / TRAINING_RECORD).read_bytes())
        problem = "other weights" if fingerprint(target) != record["settings"]["target"] else None
    if problem:
        raise CheckpointError(
            f"The bundled draft was trained for {TARGET}, and this target has {problem}. Pass "
            "'ngram', or train a draft for it with train_draft (jaxspec train)."
        )
    return folder
