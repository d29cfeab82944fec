"""No TPU is at hand, so this shows only that the XLA path lowers for one, without a GPU's options."""

import functools
import types

import jax
import pytest

import jaxspec
from jaxspec.decoding.admission import prefill_chunk
from jaxspec.decoding.messages import blank
from jaxspec.decoding.stretch import run_stretch
from jaxspec.engine.plans import EXTRAS, PoolOptions, paged_plan, with_extras
from jaxspec.runtime import xla_options
from tests.support import HYBRID, TINY, abstract_store, block_draft, exhaustive

NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}


@pytest.mark.parametrize(
    "changes",
    [{}, exhaustive(HYBRID | NVFP4 | {"layer_types": list(HYBRID["layer_types"])})],
    ids=["dense", "hybrid"],
)
def test_an_engines_programs_lower_for_a_tpu(monkeypatch, changes):
    tpu = types.SimpleNamespace(platform="tpu", device_kind="TPU", memory_stats=dict)
    monkeypatch.setattr(jax, "local_devices", lambda: [tpu])
    assert jaxspec.compiler_options() == xla_options.loop_options() == {}
    target = jaxspec.load_target(TINY | changes, weights="abstract")
    draft = block_draft(target, weights="abstract")
    dense = jaxspec.make_plan(target, draft, jaxspec.Tree(3, 2, 6), batch=1, max_context=256)
    assert (dense.backend, dense.chunk) == ("xla", 256)
    plan = with_extras(
        paged_plan(dense, PoolOptions(True, True, 1, constraints=1), 0, 1e12), EXTRAS
    )
    stretch = functools.partial(run_stretch, rule="shared")
    for function, order in ((prefill_chunk, "chunk_order"), (stretch, "stretch_order")):
        # Exporting refuses a custom call that a TPU does not have.
        export = jax.export.export(jax.jit(functools.partial(function, plan)), platforms=["tpu"])
        module = export(target, draft, abstract_store(plan), blank(plan, order)[0]).mlir_module()
        assert "dot_general" in module
        assert "gpu" not in module
