"""The portable kernels, lowered for GPUs that are not at hand, within the shared memory of each."""

import re
import runpy

import jax
import numpy as np
import pytest

import jaxspec
import pallas_kernels
from pallas_kernels.instruction_sets import portable_set
from pallas_kernels.quantised import Fp8, QuantisedMatrix
from tests.kernels.conftest import kernel_set, lowering_for, needs_kernels
from tests.kernels.test_models import KEYS, MXFP4, NVFP4, lowered_for_cuda
from tests.support import TINY, exhaustive, slow
from tests.targets.families import EXPERTS, FAMILIES
from tests.test_examples import ROOT

pytestmark = needs_kernels

SMEM_KB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (10, 0): 227, (12, 0): 99}
"""The most shared memory of a thread block, from NVIDIA's CUDA programming guide."""


def shapes(name, **changes):
    return runpy.run_path(ROOT / "benchmarks" / f"{name}.py")["TARGET"] | changes


MODELS = {
    "8B": lambda: shapes("qwen3_8b", num_hidden_layers=1),
    "27B": lambda: shapes("qwen3_27b", num_hidden_layers=4, quantization_config=NVFP4),
    "experts": lambda: (
        TINY
        | dict(zip(KEYS, (2048, 6144, 32, 4, 128), strict=True))
        | EXPERTS
        | {"model_type": "qwen3_moe", "moe_intermediate_size": 768, "num_hidden_layers": 1}
    ),
    "gpt-oss": lambda: (
        TINY
        | FAMILIES["gpt_oss"]
        | dict(zip(KEYS, (2880, 2880, 64, 8, 64), strict=True))
        | {
            "layer_types": ["sliding_attention"],
            "quantization_config": MXFP4,
            "num_hidden_layers": 1,
        }
    ),
}


@pytest.fixture
def mosaic_modules(monkeypatch):
    """The text of each kernel that is lowered."""
    from jax.experimental.mosaic.gpu import core

    modules, lower = [], core._lower_as_gpu_kernel

    def recorded(*arguments, **options):
        lowered = lower(*arguments, **options)
        modules.append(str(lowered[0]))
        return lowered

    jax.clear_caches()
    monkeypatch.setattr(core, "_lower_as_gpu_kernel", recorded)
    return modules


def lower(model, capability, kilobytes, depth=7):
    config = MODELS[model]() | {"max_position_embeddings": 32768}
    target = jaxspec.load_target(config, weights="abstract")
    draft, kernels = (
        jaxspec.load_draft("ngram", target),
        pallas_kernels.pallas(instructions=portable_set(capability)),
    )
    options = {"batch": 1, "max_context": 16384, "backend": kernels, "memory_limit": 1e12}
    with lowering_for(capability, kilobytes * 1024):
        return lowered_for_cuda(
            jaxspec.make_plan(target, draft, jaxspec.Tree(depth), **options), target, draft
        )


@pytest.mark.parametrize(
    ("model", "capability", "depth"),
    [
        slow("8B", (8, 9), 7),
        exhaustive("8B", (10, 0), 7),
        slow("27B", (8, 0), 7),
        slow("27B", (12, 0), 31),
        exhaustive("27B", (8, 6), 31),
        exhaustive("experts", (12, 0), 3),
        exhaustive("gpt-oss", (8, 9), 3),
    ],
    ids=str,
)
def test_a_model_lowers_with_only_what_the_gpu_has(mosaic_modules, model, capability, depth):
    lower(model, capability, SMEM_KB[capability], depth)
    text = "".join(mosaic_modules)
    assert f"mosaic_gpu.arch_major = {capability[0]}" in text
    assert "mma.sync" in text
    assert "wgmma" not in text
    from_hopper = set(
        re.findall(r"cp\.async\.bulk|mbarrier|fence\.proxy|stmatrix|elect\.sync", text)
    )
    assert bool(from_hopper) == (capability >= (9, 0)), from_hopper
    assert ("L2::evict_first" in text) == (capability >= (9, 0))
    assert ("e4m3x2" in text) == (model == "27B" and capability >= (8, 9))


def test_a_kernel_beyond_the_shared_memory_is_refused():
    jax.clear_caches()
    with pytest.raises(ValueError, match="shared memory"):
        lower("8B", (12, 0), 48)


def test_ampere_widens_every_fp8_value_exactly():
    codes = np.arange(256, dtype=np.uint8)
    values = np.where(codes & 127 == 127, 0, codes).astype(np.uint8).view(jax.numpy.float8_e4m3fn)
    weight = np.tile(values.reshape(32, 8), (2, 16))
    matrix = QuantisedMatrix((Fp8(weight, np.ones((64, 1), np.float32)),), weight.shape)
    with kernel_set("ampere") as kernels:
        out = kernels.matmul(np.eye(8, 128, dtype=jax.numpy.bfloat16), matrix)
    np.testing.assert_array_equal(out[0], weight[:, :8].astype(np.float32).T)
