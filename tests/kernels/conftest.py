import jax
import pytest

import pallas_kernels
from pallas_kernels.backend import jax_has_kernels

ON_HOPPER = pallas_kernels.device_obstacle(jax.devices()[0]) is None
needs_kernels = pytest.mark.skipif(not jax_has_kernels(), reason="the kernels need jax 0.11.2")


def interpreter():
    """None on a Hopper GPU, or else the interpreter's settings, with bounds and race checks."""
    if ON_HOPPER:
        return None
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.InterpretGPUParams(detect_races=True)


def checked_pallas():
    return pallas_kernels.pallas(interpreter())


@pytest.fixture(params=["xla", pytest.param("pallas", marks=needs_kernels)])
def kernels(request, capfd):
    if request.param == "xla" and jax.default_backend() != "cpu":
        pytest.skip("the references promise equal bits on the CPU only")
    yield pallas_kernels.XLA if request.param == "xla" else checked_pallas()
    jax.effects_barrier()
    printed = capfd.readouterr().out  # jax 0.11.2 only prints a race
    assert "RACE DETECTED" not in printed, printed[:2000]
