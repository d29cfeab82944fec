import dataclasses
import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxspec
import pallas_kernels
from jaxspec.runtime import backends, first_use
from pallas_kernels import XLA, self_check
from pallas_kernels.self_check import TOLERANCE, check_kernels
from tests.kernels.conftest import KERNEL_SETS, ON_HOPPER, fake_gpu, kernel_set, needs_kernels
from tests.kernels.test_models import SMALLEST
from tests.support import TINY


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KERNEL_SETS)
def test_the_kernels_pass_their_own_check(name):
    with kernel_set(name) as kernels:
        for finding in check_kernels(kernels):
            # The interpreter's products are NumPy's, whose order of summation depends on the shape.
            assert finding.passed if ON_HOPPER else finding.error < TOLERANCE, finding


def one_column_off(residual, *arguments):
    return XLA.add_norm(jnp.roll(residual, 1, axis=1), *arguments)


def one_bit_off_in_a_batch(residual, *arguments):
    return XLA.add_norm(residual * (1 + 2**-20 * (len(residual) > 1)), *arguments)


def not_compiled(*_):
    raise RuntimeError("no such instruction")


@pytest.fixture
def new_gpu(monkeypatch, tmp_path):
    """An RTX 5090 whose kernels are the references, but for `add_norm`. Only that kernel is checked."""
    norms = [case for case in self_check._cases() if case[0] == "norm"]
    monkeypatch.setattr(self_check, "_cases", lambda: norms)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first_use._failure.cache_clear()
    monkeypatch.setattr(backends, "on_cpu", lambda: False)

    def install(add_norm, capability="12.0"):
        kernels = dataclasses.replace(XLA, name="portable", add_norm=add_norm)
        monkeypatch.setattr(pallas_kernels, "pallas", lambda **_: kernels)
        for module in (backends, first_use):
            monkeypatch.setattr(module, "default_device", lambda: fake_gpu(capability))
        return jaxspec.load_target(TINY | SMALLEST, weights="abstract")

    return install


def backend_of(target, backend="auto"):
    return jaxspec.make_plan(target, batch=1, max_context=8, backend=backend).backend


@needs_kernels
@pytest.mark.parametrize(
    ("add_norm", "cause"),
    [
        (one_column_off, "norm has a relative error"),
        (one_bit_off_in_a_batch, "norm is not batch-invariant"),
        (not_compiled, "norm raised RuntimeError: no such instruction"),
    ],
)
def test_a_planted_fault_fails_the_first_use(new_gpu, tmp_path, add_norm, cause):
    target = new_gpu(add_norm)
    assert backend_of(target) == "xla"
    with pytest.warns(UserWarning, match=cause):
        backends.warn_if_inexact("auto", target.spec)
    for backend in ("pallas", "portable"):
        with pytest.raises(jaxspec.PlanError, match=cause):
            backend_of(target, backend)
    assert not list(tmp_path.iterdir())


@needs_kernels
def test_a_pass_is_remembered_for_that_gpu_alone(new_gpu):
    target = new_gpu(XLA.add_norm)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda: backends.warn_if_inexact("auto", target.spec))  # inside a trace
    assert backend_of(new_gpu(not_compiled)) == "portable"
    assert backend_of(new_gpu(not_compiled, "8.9")) == "xla"


@needs_kernels
def test_a_pass_that_cannot_be_recorded_still_counts(new_gpu, tmp_path):
    (tmp_path / "jaxspec").touch()
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert backend_of(new_gpu(XLA.add_norm)) == "portable"
