"""The cache of lowered kernels. They are lowered for CUDA here, and not run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from jaxspec.runtime import lowering_cache
from tests.kernels.conftest import needs_kernels
from tests.test_examples import ROOT

pytestmark = needs_kernels

ROWS = jax.ShapeDtypeStruct((8, 64), jnp.float32)
WEIGHT = jax.ShapeDtypeStruct((64,), jnp.bfloat16)
NEW_PROCESS = """
from tests.runtime.test_lowering_cache import lowering_cache, lowered
read = lowering_cache._read
lowering_cache._read = lambda path: print("hit" if read(path) else "miss") or read(path)
print(lowered())
"""


def norm(rows, weight, eps=1e-6):
    return pallas_kernels.pallas(wrap=lowering_cache.with_lowering_cache).add_norm(
        rows, None, weight, eps
    )


def lowered(function=norm, rows=ROWS, anew=True):
    """With `anew`, as a new process would lower it."""
    if anew:
        lowering_cache._loaded.cache_clear()
    traced = jax.jit(lambda *arrays: function(*arrays)).trace(rows, WEIGHT)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def folder(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / lowering_cache.FOLDER
    jax.config.update("jax_compilation_cache_dir", before)


def test_a_new_process_gets_the_cached_kernel_until_the_kernel_is_edited(tmp_path):
    """The processes run in a folder with a copy of the kernels, which they import first."""
    copy = shutil.copytree(Path(pallas_kernels.__file__).parent, tmp_path / "pallas_kernels")
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
    options = {
        "env": os.environ | settings | {"PYTHONPATH": str(ROOT)},
        "cwd": tmp_path,
        "text": True,
    }

    def run():
        return subprocess.check_output([sys.executable, "-c", NEW_PROCESS], **options).split(
            "\n", 1
        )

    cold, warm = run(), run()
    kernel = copy / "norm" / "kernel.py"
    kernel.write_text(kernel.read_text().replace('"add_norm"', '"edited_norm"'))
    edited = run()
    assert (cold[0], warm[0], edited[0]) == ("miss", "hit", "miss")
    assert "mosaic_gpu_v2" in cold[1]
    assert cold[1] == warm[1]
    assert ("edited_norm" in cold[1], "edited_norm" in edited[1]) == (False, True)


def test_the_least_recently_used_kernels_make_room(folder, monkeypatch):
    def lower(rows):
        before = set(folder.glob("*"))
        lowered(rows=ROWS.update(shape=(rows, 64)))
        return next(iter(set(folder.glob("*")) - before), None)

    first, second = lower(8), lower(16)
    monkeypatch.setattr(lowering_cache, "MAX_BYTES", 2.5 * first.stat().st_size)
    for age, path in enumerate((first, second)):
        os.utime(path, (age, age))
    assert lower(8) is None
    third = lower(24)
    assert set(folder.iterdir()) == {first, third}


def test_whatever_makes_a_kernel_is_in_its_key(folder, monkeypatch):
    texts = {lowered(), lowered()}
    texts.add(lowered(lambda rows, weight: norm(rows, weight, np.float64(1e-5))))
    texts.add(lowered(rows=ROWS.update(shape=(16, 64))))
    assert len(texts) == len(list(folder.iterdir())) == 3
    with jax.default_matmul_precision("highest"):
        lowered(anew=False)
    monkeypatch.setattr(lowering_cache, "code_version", lambda: "edited")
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
    assert lowering_cache._read(path)


def test_a_cache_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file in the way")
    with pytest.warns(UserWarning, match="JAX_COMPILATION_CACHE_DIR"):
        assert "mosaic_gpu_v2" in lowered()


def test_nothing_is_saved_while_the_cache_is_off(folder):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert "mosaic_gpu_v2" in lowered()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not folder.exists()


def test_only_a_new_kernel_is_compiled_ahead_and_it_is_the_programs_own(folder, monkeypatch):
    """XLA finds a compiled kernel by its hash."""
    ahead = []
    monkeypatch.setattr(lowering_cache, "_compile_ahead", lambda kernel, _: ahead.append(kernel))
    program, _ = lowered(), lowered()
    (kernel,) = ahead
    (kernel_hash,) = re.findall(r'kernel_hash = "(?:[^"\\]|\\.)+"', kernel.mlir_module())
    assert kernel_hash in program


def test_a_cached_kernel_can_be_mapped(folder):
    text = lowered(jax.vmap(norm, (0, None)), ROWS.update(shape=(3, 8, 64)))
    assert "mosaic_gpu_v2" in text
    assert "tensor<3x8x64xbf16>" in text
