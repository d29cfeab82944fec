import contextlib
import types

import jax
import pytest

import pallas_kernels
from jaxspec.runtime.devices import on_hopper
from pallas_kernels.backend import jax_has_kernels
from pallas_kernels.instruction_sets import AMPERE, HOPPER, HOPPER_SET, portable_set

ON_HOPPER = on_hopper()
needs_kernels = pytest.mark.skipif(not jax_has_kernels(), reason="the kernels need jax 0.11.2")


def interpreter():
    """None on a Hopper GPU, or else the interpreter's settings, with bounds and race checks."""
    if ON_HOPPER:
        return None
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.InterpretGPUParams(detect_races=True)


def checked_pallas(instructions=HOPPER_SET):
    return pallas_kernels.pallas(interpreter(), instructions=instructions)


def fake_gpu(capability):
    return types.SimpleNamespace(
        platform="gpu",
        device_kind=f"a GPU of compute capability {capability}",
        compute_capability=capability,
        client=types.SimpleNamespace(platform_version="cuda 13000"),
    )


@contextlib.contextmanager
def lowering_for(capability, smem_bytes):
    """Make Mosaic lower as it would on that GPU. Hopper can also run what is lowered for an older one."""
    from jax.experimental.mosaic.gpu import core, utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "_infer_arch", lambda: capability)
        patch.setattr(core, "_SMEM_SIZE_BOUND", smem_bytes)
        yield


@contextlib.contextmanager
def kernel_set(name):
    """Hopper's kernels, the portable ones as from Hopper on, or the portable ones as on Ampere."""
    if name == "pallas":
        yield checked_pallas()
    elif name == "portable":
        with lowering_for(HOPPER, 99 * 1024):
            yield checked_pallas(portable_set(HOPPER))
    elif ON_HOPPER:
        with lowering_for(AMPERE, 99 * 1024):
            yield checked_pallas(portable_set(AMPERE))
    else:  # the interpreter has no cp.async
        yield checked_pallas(portable_set(AMPERE)._replace(tma=True))


RARELY = [] if ON_HOPPER else [pytest.mark.slow, pytest.mark.exhaustive]
KERNEL_SETS = [
    pytest.param("pallas", marks=needs_kernels),
    *(pytest.param(name, marks=[needs_kernels, *RARELY]) for name in ("portable", "ampere")),
]


@pytest.fixture(params=["xla", *KERNEL_SETS])
def kernels(request, capfd):
    if request.param == "xla":
        if jax.default_backend() != "cpu":
            pytest.skip("the references promise equal bits on the CPU only")
        yield pallas_kernels.XLA
        return
    with kernel_set(request.param) as kernels:
        yield kernels
    jax.effects_barrier()
    printed = capfd.readouterr().out  # jax 0.11.2 only prints a race
    assert "RACE DETECTED" not in printed, printed[:2000]
