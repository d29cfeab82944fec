"""Write a release's fixtures. Run it in a checkout of that release, with this folder copied in.

python -m tests.release.freeze tests/release/COMMIT
"""

import ast
import contextlib
import json
import os
import pickle
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jaxspec
from tests.release import calls
from tests.support import HYBRID, TINY, add_tokenizer

ROOT = Path(__file__).parents[2]
SMALL = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "dtype": "float32"}


def random_target(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return jaxspec.load_target(add_tokenizer(Path(folder), 32), weights="random")


def train_until_interrupted(target, folder, run):
    def fsync(_):
        if (folder / "state" / f"step-{calls.INTERRUPTED_AT}").exists():
            raise KeyboardInterrupt

    with mock.patch.object(os, "fsync", fsync), contextlib.suppress(KeyboardInterrupt):
        calls.train(target, folder, run)


def imports():
    """Every `from ... import ...` of ours in the docs and examples, and each public name's module."""
    found = {(x.__module__, x.__name__) for x in calls.public_objects().values()}
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.*")]
    for file in files:
        for line in re.findall(
            r"from (?:jaxspec|pallas_kernels)\S* import [\w, ]+", file.read_text()
        ):
            (statement,) = ast.parse(line).body
            found |= {(statement.module, alias.name) for alias in statement.names}
    return [f"from {module} import {name}" for module, name in sorted(found)]


def freeze(folder):
    target, hybrid = random_target(TINY | SMALL), random_target(TINY | HYBRID | SMALL)
    hybrid = jaxspec.load_target(jaxspec.save(hybrid, folder / "hybrid"))
    for run in calls.RUNS:
        calls.train(target, folder / f"finished-{run}", run)
        train_until_interrupted(target, folder / f"interrupted-{run}", run)
    draft = jaxspec.load_draft(folder / "finished-dspark-muon", target)
    mtp = jaxspec.load_draft("mtp", hybrid, weights="random")
    for name, model in {"target": target, "draft": draft, "mtp": mtp}.items():
        jaxspec.save(model, folder / name)
    for lock in folder.glob("*/.lock"):
        lock.unlink()
    for marker in folder.rglob("commit_success.txt"):  # Orbax notes the absolute path there
        marker.write_text(marker.read_text().replace(f"{folder}/", ""))

    (folder / "results.pickle").write_bytes(pickle.dumps(calls.results(target, draft)))
    tokens = {f"target, {case}": calls.decode(target, draft, case) for case in calls.DECODING}
    tokens["hybrid, one seed"] = calls.decode(hybrid, mtp, "one seed")
    objects = calls.public_objects()
    interface = {
        "imports": imports(),
        "parameters": {name: calls.parameters(x) for name, x in objects.items()},
        "members": {name: calls.members(x) for name, x in objects.items() if calls.members(x)},
        "flags": calls.flags(),
    }
    for name, values in (("tokens", tokens), ("interface", interface)):
        text = json.dumps(values, indent=1)
        innermost = r"[\[{][^\[\]{}]*(?:\[\][^\[\]{}]*)?[\]}]"  # one line for each
        (folder / f"{name}.json").write_text(
            re.sub(innermost, lambda m: " ".join(m[0].split()), text) + "\n"
        )


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).absolute())
