"""A training run's folder. If the process is killed at any moment, the same call resumes the run.

`training.json` holds the format version, the settings and the history. `state/` holds the
conversations and the latest Orbax checkpoint. The finished draft is exported beside them.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.loading.config import REQUIRED, Config
from jaxspec.loading.formats.orbax import check_version, load_arrays, save_arrays
from jaxspec.loading.source import TRAINING_RECORD
from jaxspec.runtime.files import PARTIAL, write_json
from jaxspec.sampling.parameters import FILTERS, Sampling

FORMAT, VERSION = "jaxspec-training", 2
"""A run of version 1 resumes as it began. It tokenises with `tokenizer.json` as that file stands,
and its new EAGLE-3 has `norm_before_residual` in place of a norm for each tap."""
_DEFAULT_SETTINGS = {"optimiser": "adam"} | {name: getattr(Sampling, name) for name in FILTERS}
"""The values assumed for settings that an older `training.json` lacks."""
STATE, _LOCK = "state", ".lock"
_RESTART = "pass another folder, or overwrite=True (--overwrite) to discard the run"


def refusal(path: Path, problem: str, fix: str) -> CheckpointError:
    """The error for a run that cannot be resumed. It also says how to start afresh."""
    return CheckpointError(f"The run in {path} {problem}. {fix}, or {_RESTART}.")


class RunFolder:
    """An open run. `record` is the content of `training.json`."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self._path, self.record, self._state = path, record, path / STATE

    def note(self, **changes: Any) -> None:
        """Update `record`, and rewrite `training.json` atomically."""
        self.record |= changes
        write_json(self._path / TRAINING_RECORD, self.record)

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", entry.name) for entry in self._state.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def _remove_checkpoints_except(self, step: int | None) -> None:
        """Remove every other checkpoint, including one that a killed process left half written."""
        for entry in self._state.glob("step-*"):
            if entry.name != f"step-{step}":
                shutil.rmtree(entry)

    def save(self, arrays: Mapping[str, Any], step: int, done: float) -> None:
        """Save the checkpoint of `step`. `done` is the completed fraction of the schedule."""
        if step not in self._steps():
            contents = {**arrays, "done": np.array([done], np.float64)}
            save_arrays(self._state / f"step-{step}", contents)
        self._remove_checkpoints_except(step)

    def restore(self, like: Mapping[str, Any]) -> dict[str, Any] | None:
        """Load the latest checkpoint, or return None if there is none.

        The result holds the arguments of `save` by name. `like` gives the arrays' shapes.
        """
        if (step := max(self._steps(), default=None)) is None:
            self._remove_checkpoints_except(None)
            return None
        expected = {**like, "done": np.zeros(1, np.float64)}
        arrays = load_arrays(self._state / f"step-{step}", expected)
        self._remove_checkpoints_except(step)
        return {"done": float(arrays.pop("done")[0]), "step": step, "arrays": arrays}


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Describe each setting that differs from the stored one, without showing hashes."""
    digests = {"target": "another target", "draft": "another draft", "prompts": "other prompts"}
    changed = {name: value for name, value in given.items() if stored.get(name) != value}
    return [digests.get(n, f"{n}={stored.get(n)}, not {value}") for n, value in changed.items()]


def _check_is_run_or_empty(path: Path) -> None:
    names = {entry.name for entry in path.iterdir()} - {_LOCK, TRAINING_RECORD + PARTIAL}
    if TRAINING_RECORD in names:
        check_version(Config.read(path / TRAINING_RECORD), FORMAT, VERSION)
    elif names:
        raise CheckpointError(
            f"{path} holds {min(names)}, and no training run. Pass a new or empty folder."
        )


def version_to_run(path: Path, overwrite: bool) -> int:
    """Return the version of the run that a call would resume, or the newest for a new run."""
    if overwrite or not os.path.exists(path / TRAINING_RECORD):
        return VERSION
    return Config.read(path / TRAINING_RECORD).integer("version")


def _record_to_resume(path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Read and validate `training.json`. Refuse a run that was started with other settings."""
    stored = Config.read(path / TRAINING_RECORD)
    before = _DEFAULT_SETTINGS | dict(stored.section("settings", REQUIRED).values)
    if differences := _differences(before, settings):
        raise CheckpointError(
            f"The run in {path} was started with {'; '.join(differences)}. Repeat its settings to "
            f"resume it, or {_RESTART}."
        )
    stored.flag("finished", REQUIRED)
    stored.number("seconds", 0.0)
    stored.number("minutes", 0.0)
    stored.integer("conversations", None)
    history = stored.values.get("history")
    intact = isinstance(history, list) and all(isinstance(e, dict) and "step" in e for e in history)
    if not intact:
        stored.refuse("history", f"is damaged. Restore the file, or {_RESTART}.")
    return dict(stored.as_given)


@contextlib.contextmanager
def open_run(path: Path, settings: Mapping[str, Any], overwrite: bool) -> Iterator[RunFolder]:
    """Start a run, or resume the one with these settings, and lock out other processes."""
    import filelock

    settings = json.loads(json.dumps(settings))
    path.mkdir(parents=True, exist_ok=True)
    _check_is_run_or_empty(path)
    lock = filelock.FileLock(path / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"Another process is training in {path}. Wait for it, or pass another folder."
        ) from None
    try:
        discarded = path / (STATE + PARTIAL)
        shutil.rmtree(discarded, ignore_errors=True)
        if (path / TRAINING_RECORD).exists() and not overwrite:
            run = RunFolder(path, _record_to_resume(path, settings))
        else:
            # An earlier draft stays until the new one replaces it.
            if (path / STATE).exists():
                (path / STATE).rename(discarded)
            run = RunFolder(path, {"format": FORMAT, "version": VERSION})
            run.note(settings=settings, finished=False, history=[])
            shutil.rmtree(discarded, ignore_errors=True)
        yield run
    finally:
        lock.release()
