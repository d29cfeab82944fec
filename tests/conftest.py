import contextlib
import gc
import os
import re
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests import shapes

shapes.install()
pytest.register_assert_rewrite(
    "tests.support", "tests.kernels.arrays", "tests.drafts.golden_rounds"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
jax.config.update("jax_num_cpu_devices", 4)  # for tests/mesh
# PyTorch's first cosine in a process can be off by 1e-4 if several threads enter MKL together.
os.environ["MKL_NUM_THREADS"] = "1"
gc.set_threshold(200_000, 50, 100)  # tracing makes millions of objects, and little garbage


def pytest_configure(config):
    """Nearly all the suite's time is compilation, so its workers share what they compile."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jaxspec-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if os.environ.get("JAXSPEC_TESTS_OWN_THE_MACHINE") and hasattr(config, "workerinput"):
        yield_to_the_compiler()


def pytest_collection_modifyitems(items):
    """Two tests take minutes, so they start first and the others run beside them."""
    items.sort(key=lambda item: not re.search("notebook_runs|two_processes", item.name))


def yield_to_the_compiler():
    """Run this thread at idle priority, which makes XLA compile about a quarter faster on busy cores.

    XLA builds a new MLIR context for a fusion unless its thread pool has finished with an earlier one.
    The pool starts with the first compilation, and keeps its priority.
    """
    jax.jit(lambda x: x * os.getpid())(1.0)  # a program that no cache holds
    with contextlib.suppress(AttributeError, OSError):  # only Linux has this policy
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    """Hundreds of live executables would exhaust a process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """The XLA compilations that happen during a test."""
    seen = []

    def listen(event, _seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
