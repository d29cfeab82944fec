"""Every program must be compiled without XLA's early launches, where a GPU has them."""

import contextlib
import functools
import threading
import types
import warnings

import jax
import jax.extend.core
import numpy as np
import pytest

import jaxspec
from jaxspec.decoding.messages import blank
from jaxspec.decoding.stretch import run_stretch
from jaxspec.engine.plans import PoolOptions, paged_plan
from jaxspec.runtime import devices, xla_options
from jaxspec.runtime.program import Program
from tests.kernels.conftest import ON_HOPPER
from tests.support import abstract_store, bits, block_draft, prompt, tiny_target

OFF = {"xla_gpu_enable_pdl": False}
TOKENS, LENGTHS = np.int32([[3, 4, 5]]), np.int32([3])


@pytest.fixture
def on_hopper(monkeypatch):
    """The CPU's compiler takes the option too."""
    monkeypatch.setattr(xla_options, "_launches_early", lambda: True)
    monkeypatch.delenv("XLA_FLAGS", raising=False)


@pytest.fixture
def options_seen(monkeypatch):
    """The options of each program that is compiled, by its name."""
    from jax._src.interpreters.pxla import MeshComputation

    real, seen = MeshComputation.compile, {}

    def compile(lowered, compiler_options=None, **rest):
        name = lowered._name.removeprefix("jit(").removesuffix(")")
        seen[name] = dict(lowered._compiler_options_kvs) | (compiler_options or {})
        return real(lowered, compiler_options, **rest)

    monkeypatch.setattr(MeshComputation, "compile", compile)
    return seen


@pytest.fixture(scope="module")
def core():
    target = tiny_target(num_hidden_layers=1)
    return jaxspec.make_plan(target, batch=1, max_context=16), target, None


@pytest.mark.parametrize(
    ("platform", "capability", "options"),
    [("gpu", "9.0", OFF), ("gpu", "10.0", OFF), ("gpu", "8.6", {}), ("gpu", "gfx942", {})],
)
def test_the_options_follow_the_device(monkeypatch, platform, capability, options):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert jaxspec.compiler_options() == jaxspec.compiler_options("portable") == options
    matmuls = xla_options._MATMUL_OPTIONS if "." in capability else {}
    assert jaxspec.compiler_options("xla") == options | matmuls


def test_only_a_plan_on_the_xla_backend_gets_the_matmul_options(monkeypatch, options_seen):
    monkeypatch.setattr(xla_options, "compute_capability", lambda _: (8, 0))
    target = tiny_target(num_hidden_layers=1, intermediate_size=40)
    jaxspec.generate(target, [[3]], max_new_tokens=2)
    jaxspec.prefill(
        jaxspec.make_plan(target, batch=1, max_context=16), target, None, TOKENS, LENGTHS
    )
    fixed = {
        name for name, options in options_seen.items() if options == xla_options._MATMUL_OPTIONS
    }
    assert {"prefill_chunk", "run_stretch", "first_state"} <= fixed
    assert "_random" not in fixed


def test_the_default_device_is_followed(monkeypatch):
    cpu, gpu = (
        jax.devices("cpu")[0],
        types.SimpleNamespace(platform="gpu", compute_capability="9.0"),
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert (jaxspec.compiler_options(), devices.on_cpu()) == (OFF, False)
    with jax.default_device(cpu):
        assert (jaxspec.compiler_options(), devices.on_cpu()) == ({}, True)


def test_the_core_and_generate_apply_the_options(core, on_hopper, options_seen):
    """D4."""
    state = jaxspec.prefill(*core, TOKENS, LENGTHS)
    jaxspec.decode(*core, jaxspec.step(*core, state)[0], 4)
    for name in ("first_state", "_one_round", "run_rounds"):
        assert options_seen.pop(name) == OFF
    jaxspec.generate(core[1], [[3, 4, 5]], max_new_tokens=4)
    for name in ("prefill_chunk", "start_sequence", "run_stretch"):
        assert options_seen[name].items() >= OFF.items()


def test_this_jax_knows_the_options_for_a_gpu():
    options = OFF | xla_options._LOOP_OPTIONS | xla_options._MATMUL_OPTIONS
    options |= xla_options._SIDE_BY_SIDE
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2


def loop_conditions(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "while":
            yield eqn.params["cond_jaxpr"].jaxpr
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from loop_conditions(inner)


def test_no_loop_in_a_cuda_graph_has_a_bare_flag_as_its_condition():
    """D5."""
    target = tiny_target(num_hidden_layers=1)
    draft = block_draft(target)
    plan = jaxspec.make_plan(target, draft, jaxspec.Tree(3, 2, 6), batch=2, max_context=16)
    plan = paged_plan(plan, PoolOptions(True, False, 1), 0, 1e12)
    run = functools.partial(run_stretch, plan, target, draft, rule="shared")
    jaxpr = jax.make_jaxpr(run)(abstract_store(plan), blank(plan, "stretch_order")[0]).jaxpr
    conditions = list(loop_conditions(jaxpr))
    assert len(conditions) >= 2
    assert all(condition.eqns for condition in conditions)


def test_each_jit_without_the_options_warns(core, on_hopper):
    """D4. The arguments are constants, so only the trace itself shows that it is one."""

    def run():
        return jaxspec.prefill(*core, TOKENS, LENGTHS).tokens

    with warnings.catch_warnings(action="error"):
        Program(lambda _: run(), ()).wait()
        jax.jit(lambda: run(), compiler_options=jaxspec.compiler_options()).trace()
        jax.jit(jax.jit(lambda: run()), compiler_options=jaxspec.compiler_options())()
        jax.eval_shape(lambda: run())
    for options in (None, {"xla_embed_ir_in_executable": True}):
        with pytest.warns(
            UserWarning, match=r"jaxspec.compiler_options\(plan\.backend\)"
        ) as caught:
            jax.jit(lambda: run(), compiler_options=options).trace()
        assert caught[0].filename == __file__


SCATTER = """extern "C" __global__ void scatter(int* words, unsigned mask) {
  unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) * 2654435761u;
  for (int i = 0; i < 400; ++i) words[((at = at * 1664525u + 1013904223u) >> 1) & mask] = i;
}"""


@contextlib.contextmanager
def busy_memory():
    """A second stream writes all over 1 GB from a few thread blocks, which delays others' writes."""
    cupy, done = pytest.importorskip("cupy"), threading.Event()
    words, scatter = cupy.zeros(2**28, cupy.int32), cupy.RawKernel(SCATTER, "scatter")
    scatter.compile()

    def write():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            while not done.is_set():
                for _ in range(8):
                    scatter((66,), (256,), (words, np.uint32(len(words) - 1)))
                stream.synchronize()

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.skipif(not ON_HOPPER, reason="only a GPU has other streams")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("sampling", [None, jaxspec.Sampling(top_k=40, top_p=0.95)])
@pytest.mark.parametrize("backend", ["pallas", "xla"])
def test_a_busy_gpu_changes_no_bit(backend, sampling):
    """D4 and D5."""
    sizes = {"hidden_size": 128, "head_dim": 64, "vocab_size": 49152, "dtype": "bfloat16"}
    sizes["max_position_embeddings"] = 4096
    target = tiny_target(**sizes)
    drafting = {"draft": block_draft(target, **sizes), "tree": jaxspec.Tree(7, 4, 16)}
    options = {"sampling": sampling, "max_new_tokens": 64, "stop_ids": (), "backend": backend}

    def run(**more):
        prompts = [prompt(44), prompt(2100, seed=1)]  # XLA's attention loops over a long one
        return [bits(out) for out in jaxspec.generate(target, prompts, **options, **more)]

    quiet = run()
    assert run(**drafting) == quiet
    with busy_memory():
        assert [run(), run(**drafting)] == [quiet, quiet]
        assert [run(batch=1, **drafting) for _ in range(10)] == [quiet] * 10
