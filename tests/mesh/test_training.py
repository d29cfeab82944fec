"""Data-parallel training."""

import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec
from jaxspec import PlanError
from jaxspec.training.learner import Learner
from tests.support import GOLDEN, block_draft, exhaustive, mesh, tiny_target
from tests.training.test_runs import OPTIONS, RECIPE, SHAPES, Killed, kill_at, record


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", exhaustive("fine-tuned")])
def test_a_mesh_learns_what_one_device_does(tmp_path, kind):
    def train(folder, mesh):
        target = (
            jaxspec.load_target(GOLDEN / "target", mesh=mesh)
            if kind == "fine-tuned"
            else tiny_target(dtype="float32", mesh=mesh)
        )
        if kind == "fine-tuned":
            draft, changes = (
                jaxspec.load_draft(GOLDEN / "speculators-dspark", target),
                {"anchors": 4},
            )
        else:
            draft, changes = kind, SHAPES[kind] | {"vocab_size": 48}
        recipe = dataclasses.replace(RECIPE, **changes)
        trained = jaxspec.train_draft(
            target, folder, draft=draft, recipe=recipe, steps=4, **OPTIONS
        )
        assert trained.spec.target.mesh == target.spec.mesh
        return record(folder)["history"][-1], load_file(folder / "model.safetensors")

    (alone, weights), (together, others) = (
        train(tmp_path / "a", None),
        train(tmp_path / "b", mesh(2, 2)),
    )
    for figure in ("loss", "gradient_norm", "accepted_length"):
        assert together[figure] == pytest.approx(alone[figure], rel=1e-3)
    for name, weight in weights.items():
        assert np.isclose(others[name], weight, atol=1e-3).mean() > 0.99, name


@pytest.mark.slow
@pytest.mark.exhaustive  # CI runs it all the same, on the newest jax
def test_a_run_resumes_on_another_mesh(tmp_path):
    def train(folder, mesh):
        recipe = dataclasses.replace(RECIPE, **SHAPES["dspark"])
        target = tiny_target(dtype="float32", mesh=mesh)
        jaxspec.train_draft(target, folder, recipe=recipe, steps=6, save_seconds=0, **OPTIONS)
        return load_file(folder / "model.safetensors")

    for earlier in (mesh(2, 2), mesh(2, 1)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
            kill_at(patch, Learner, "update", 3)
            train(tmp_path / "moved", earlier)
    with pytest.MonkeyPatch.context() as patch:
        kill_at(patch, Learner, "update", 3)  # only two steps are left
        moved = train(tmp_path / "moved", None)
    for name, weight in train(tmp_path / "alone", None).items():
        assert np.isclose(moved[name], weight, atol=1e-3).mean() > 0.99, name


def test_a_batch_that_the_devices_do_not_divide_is_refused(tmp_path):
    recipe = dataclasses.replace(RECIPE, batch=6)
    with pytest.raises(PlanError, match="4 devices do not divide the recipe's batch=6"):
        jaxspec.train_draft(
            tiny_target(mesh=mesh(2, 2)), tmp_path / "run", recipe=recipe, **OPTIONS
        )
    assert not (tmp_path / "run").exists()


def test_a_draft_of_another_target_is_not_fine_tuned(tmp_path):
    with pytest.raises(PlanError, match="loaded for another target"):
        jaxspec.train_draft(
            tiny_target(mesh=mesh(2, 2)), tmp_path, draft=block_draft(tiny_target()), **OPTIONS
        )
