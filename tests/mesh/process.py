"""One of two processes that share a mesh: `python -m tests.mesh.process PORT INDEX FOLDER`."""

import dataclasses
import itertools
import json
import sys
import time
from pathlib import Path

import jax
import pytest

import jaxspec
from jaxspec.layers.params import fingerprint, named_tensors
from jaxspec.loading.formats.tensors import FusedTensor
from tests.mesh.test_decoding import OPTIONS as DECODING
from tests.mesh.test_decoding import PROMPTS, generate
from tests.mesh.test_weights import held
from tests.support import GOLDEN, any_draft, bits, tiny_hybrid, tiny_target
from tests.training.test_runs import OPTIONS, RECIPE, SHAPES


def decode(target):
    out = generate(target, draft=any_draft("model", target), tree=jaxspec.Tree(3, 2, 8), batch=4)
    return {
        "drafted": [bits(c) for c in out],
        "plain": [bits(c) for c in generate(target)],
        "accepted": min(c.accepted_length for c in out),
    }


def stream(target):
    tokens = [[] for _ in PROMPTS]
    for piece in jaxspec.stream(target, PROMPTS, batch=4, **DECODING):
        tokens[piece.index] += piece.tokens
    return [tokens, [c.tokens for c in generate(target)]]


def serve(target):
    """The second process is late with each request, and neither gives a seed."""
    with jaxspec.Engine(target, batch=2) as engine:
        requests = []
        for ids in PROMPTS:
            time.sleep(0.05 * jax.process_index())
            requests.append(engine.submit(ids, **DECODING))
        engine.update_weights(dict(itertools.islice(named_tensors(target), 3)))
        out = [request.result() for request in requests]
        assert engine.generate(PROMPTS, **DECODING) == out
    return {"bits": [bits(c) for c in out], "seeds": [c.seed for c in out]}


def load(mesh):
    """The share of a checkpoint that this process read, and that each of its devices holds."""
    read, original = [], FusedTensor.__getitem__

    def counted(self, index):
        read.append((part := original(self, index)).nbytes)
        return part

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedTensor, "__getitem__", counted)
        target = jaxspec.load_target(GOLDEN / "target", mesh=mesh)
    whole = sum(x.nbytes for x in jax.tree.leaves(target))
    return [size / whole for size in (sum(read), *held(target))]


def save(target, folder):
    loaded = jaxspec.load_target(jaxspec.save(target, folder), mesh=target.spec.mesh)
    with pytest.raises(jaxspec.CheckpointError, match="overwrite"):
        jaxspec.save(target, folder)
    if jax.process_index():
        with pytest.raises(jaxspec.PlanError, match="Process 1 cannot write"):
            jaxspec.save(tiny_target(), folder / "alone")
    return [fingerprint(loaded), fingerprint(target)]


def train(target, folder):
    recipe = dataclasses.replace(RECIPE, **SHAPES["dspark"])
    return fingerprint(jaxspec.train_draft(target, folder, recipe=recipe, steps=4, **OPTIONS))


def main(port, index, folder):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    # Each process has one half of the model, or else one half of the batch.
    grid = jax.make_mesh((2, 2), ("data", "model")).devices
    halves, copies = (jax.sharding.Mesh(x, ("data", "model")) for x in (grid.T, grid))
    results = {
        "shares": load(halves),
        "dense": decode(tiny_target(mesh=copies)),
        "streamed": stream(tiny_target(mesh=copies)),
        "served": serve(tiny_target(mesh=copies)),
        "hybrid": decode(tiny_hybrid(mesh=halves)),
        "saved": save(tiny_hybrid(mesh=halves), Path(folder, "saved")),
        "trained": train(tiny_target(dtype="float32", mesh=halves), Path(folder, "run")),
    }
    Path(folder, f"{index}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
