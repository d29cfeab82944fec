"""Kernels kept beside JAX's persistent cache. They are lowered for CUDA here, and not run."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import kept
from tests.kernels.conftest import needs_kernels
from tests.test_examples import ROOT

pytestmark = needs_kernels

ROWS = jax.ShapeDtypeStruct((8, 64), jnp.float32)
WEIGHT = jax.ShapeDtypeStruct((64,), jnp.bfloat16)
NEW_PROCESS = """
from tests.kernels.test_kept import kept, lowered
read = kept._read
kept._read = lambda path: print("hit" if read(path) else "miss") or read(path)
print(lowered())
"""


def norm(rows, weight, eps=1e-6):
    return pallas_kernels.pallas().add_norm(rows, None, weight, eps)


def lowered(function=norm, rows=ROWS, anew=True):
    """With `anew`, as a new process would lower it."""
    if anew:
        kept._loaded.cache_clear()
    traced = jax.jit(lambda *arrays: function(*arrays)).trace(rows, WEIGHT)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def folder(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / kept.FOLDER
    jax.config.update("jax_compilation_cache_dir", before)


def test_a_new_process_gets_the_same_program_from_the_kept_kernel(tmp_path):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", NEW_PROCESS]
    cold, warm = (
        subprocess.check_output(command, env=environment, cwd=ROOT, text=True).split("\n", 1)
        for _ in range(2)
    )
    assert (cold[0], warm[0]) == ("miss", "hit")
    assert "mosaic_gpu_v2" in cold[1]
    assert cold[1] == warm[1]


def test_whatever_makes_a_kernel_is_in_its_key(folder, monkeypatch):
    texts = {lowered(), lowered()}
    texts.add(lowered(lambda rows, weight: norm(rows, weight, np.float64(1e-5))))
    texts.add(lowered(rows=ROWS.update(shape=(16, 64))))
    assert len(texts) == len(list(folder.iterdir())) == 3
    with jax.default_matmul_precision("highest"):
        lowered(anew=False)
    monkeypatch.setattr(kept, "_code", lambda: "edited")
    lowered()
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-1] + b"?"])
def test_a_damaged_kernel_is_made_again(folder, damage):
    lowered()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with pytest.warns(UserWarning, match="is damaged"):
        assert "mosaic_gpu_v2" in lowered()
    assert kept._read(path)


def test_a_cache_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file in the way")
    with pytest.warns(UserWarning, match="JAX_COMPILATION_CACHE_DIR"):
        assert "mosaic_gpu_v2" in lowered()


def test_nothing_is_kept_while_the_cache_is_off(folder):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert "mosaic_gpu_v2" in lowered()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not folder.exists()


def test_a_kept_kernel_can_be_mapped(folder):
    text = lowered(jax.vmap(norm, (0, None)), ROWS.update(shape=(3, 8, 64)))
    assert "mosaic_gpu_v2" in text
    assert "tensor<3x8x64xbf16>" in text
