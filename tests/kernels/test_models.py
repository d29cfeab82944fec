"""Whole models on the kernels: lowered for CUDA at real sizes, and run at a tiny one."""

import functools
import re
import runpy

import jax
import numpy as np
import pytest

import jaxspec
import pallas_kernels
from jaxspec import Tree
from jaxspec.decoding.admission import prefill_chunk
from jaxspec.decoding.messages import blank
from jaxspec.decoding.packing import prefill_packed
from jaxspec.decoding.stretch import run_stretch
from jaxspec.engine.plans import EXTRAS, PoolOptions, paged_plan, with_extras
from jaxspec.runtime import backends
from tests.engine.test_state_machine import SLIDING
from tests.kernels.conftest import ON_HOPPER, checked_pallas, fake_gpu, needs_kernels
from tests.support import (
    HYBRID,
    TINY,
    ScriptedDraft,
    abstract_store,
    any_draft,
    bits,
    block_draft,
    exhaustive,
    mesh,
    packing,
    padded,
    plain,
    prompt,
    slow,
    state_bits,
)
from tests.targets.families import EXPERTS, FAMILIES
from tests.targets.test_families import assert_plain_bits
from tests.test_examples import ROOT

pytestmark = needs_kernels

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
MXFP4 = {"quant_method": "mxfp4"}
SMALLEST = dict(zip(KEYS, (64, 64, 2, 1, 64), strict=True)) | {"num_hidden_layers": 1}
WIDE_HEADS = {"num_hidden_layers": 2, "global_head_dim": 512, "num_global_key_value_heads": 2}
PHI3_MINI = {"model_type": "phi3", "head_dim": 96}
PHI4_MINI = {"model_type": "phi3", "head_dim": 128, "partial_rotary_factor": 0.75}
DELTA = HYBRID | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def lowered_for_cuda(plan, target, draft):
    def run(target, draft, tokens):
        state = jaxspec.prefill(plan, target, draft, tokens, tokens[:, 0])
        return jaxspec.decode(plan, target, draft, state).tokens

    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    export = jax.export.export(jax.jit(run), platforms=["cuda"], disabled_checks=unchecked)
    return export(target, draft, np.ones((plan.batch, 4), np.int32)).mlir_module()


@pytest.mark.parametrize(
    ("family", "shape", "vocab_size", "batch", "devices"),
    [
        ("llama", (576, 1536, 9, 3, 64), 49152, 1, None),
        ("qwen2", (3584, 18944, 28, 4, 128), 152064, 3, None),
        ("qwen3", (5120, 17408, 24, 4, 256), 248320, 32, None),
        ("qwen3", (4096, 12288, 32, 8, 128), 151936, 2, (2, 2)),
    ],
)
def test_the_loop_lowers_for_cuda(family, shape, vocab_size, batch, devices):
    sizes = dict(zip(KEYS, shape, strict=True)) | {"vocab_size": vocab_size}
    config = TINY | sizes | {"model_type": family}
    target = jaxspec.load_target(config, weights="abstract", mesh=devices and mesh(*devices))
    draft = block_draft(target, weights="abstract", **sizes)
    options = {"batch": batch, "max_context": 256, "backend": pallas_kernels.pallas()}
    plan = jaxspec.make_plan(target, draft, Tree(topk=4 if batch < 3 else 1), **options)

    module = lowered_for_cuda(plan, target, draft)
    assert "mosaic_gpu_v2" in module
    assert "dot_general" not in module
    assert ("all_gather" in module) == bool(devices)
    for group in ("round", "draft_scratch"):  # the kernel's outputs are the plan's buffers
        far, near = (plan.buffers[f"{group}.attention_{name}"].shape for name in ("far", "near"))
        assert all(f"tensor<{'x'.join(map(str, shape))}xbf16>" in module for shape in (far, near))


def test_an_fp8_draft_lowers_for_cuda_at_the_8b_widths():
    shapes = runpy.run_path(str(ROOT / "benchmarks" / "qwen3_8b.py"))
    one_layer = {"num_hidden_layers": 1, "target_layer_ids": [0]}
    target = jaxspec.load_target(shapes["TARGET"] | one_layer, weights="abstract")
    draft = jaxspec.load_draft(
        shapes["DSPARK"] | one_layer, target, weights="abstract", storage="fp8"
    )
    plan = jaxspec.make_plan(
        target, draft, batch=1, max_context=256, backend=pallas_kernels.pallas()
    )
    module = lowered_for_cuda(plan, target, draft)
    assert "dot_general" not in module
    assert not re.search(
        r"stablehlo\.(pad|convert|concatenate).*f8E4M3FN", module
    )  # no copy of a weight


def test_an_engines_programs_lower_for_cuda():
    sizes = dict(zip(KEYS, (4096, 12288, 32, 8, 128), strict=True))
    target = jaxspec.load_target(TINY | sizes | {"num_hidden_layers": 1}, weights="abstract")
    draft = jaxspec.load_draft("ngram", target)
    dense = jaxspec.make_plan(
        target, draft, batch=1, max_context=256, backend=pallas_kernels.pallas()
    )
    plan = paged_plan(dense, PoolOptions(True, True, 1, constraints=1), 0, 1e12)
    plan = with_extras(packing(plan), EXTRAS)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    for function, order in (
        (prefill_chunk, "chunk_order"),
        (lambda plan, target, _, *rest: prefill_packed(plan, target, *rest, 256), "packed_order"),
        (functools.partial(run_stretch, rule="shared"), "stretch_order"),
    ):
        run = jax.jit(functools.partial(function, plan))
        export = jax.export.export(run, platforms=["cuda"], disabled_checks=unchecked)
        module = export(target, draft, abstract_store(plan), blank(plan, order)[0]).mlir_module()
        assert "mosaic_gpu_v2" in module
        assert "dot_general" not in module


@pytest.mark.parametrize(
    ("settings", "devices"),
    [(NVFP4, (1, 2)), ({"quant_method": "fp8", "weight_block_size": [128, 128]}, None)],
)
def test_a_quantised_hybrid_lowers_for_cuda_at_the_27b_widths(settings, devices):
    config = runpy.run_path(ROOT / "benchmarks" / "qwen3_27b.py")["TARGET"]
    config |= {"num_hidden_layers": 4, "mtp_num_hidden_layers": 1, "quantization_config": settings}
    target = jaxspec.load_target(config, weights="abstract", mesh=devices and mesh(*devices))
    draft = jaxspec.load_draft("mtp", target, weights="abstract")
    options = {"batch": 1, "max_context": 256, "backend": pallas_kernels.pallas()}
    module = lowered_for_cuda(jaxspec.make_plan(target, draft, Tree(2), **options), target, draft)
    for kernel in ("quantised_matmul", "delta_verify", "delta_commit"):
        assert kernel in module


@pytest.mark.parametrize(
    "changes",
    [
        EXPERTS | {"model_type": "qwen3_moe", "moe_intermediate_size": 768, "num_experts": 128},
        exhaustive(
            EXPERTS
            | {
                "model_type": "qwen3_moe",
                "moe_intermediate_size": 512,
                "quantization_config": NVFP4,
            }
        ),
        FAMILIES["gpt_oss"]
        | dict(zip(KEYS, (2880, 2880, 64, 8, 64), strict=True))
        | {"layer_types": ["sliding_attention"], "quantization_config": MXFP4},
        exhaustive({"model_type": "gemma3_text", "head_dim": 256}),
        exhaustive(FAMILIES["gemma4"] | WIDE_HEADS),
    ],
)
def test_other_families_lower_for_cuda_with_no_matmul_of_xlas(changes):
    sizes = dict(zip(KEYS, (2048, 6144, 32, 4, 128), strict=True)) | {"num_hidden_layers": 1}
    target = jaxspec.load_target(TINY | sizes | changes, weights="abstract")
    plan = jaxspec.make_plan(target, batch=1, max_context=256, backend=pallas_kernels.pallas())
    module = lowered_for_cuda(plan, target, None)
    assert "mosaic_gpu_v2" in module
    assert "dot_general" not in module
    assert not re.search(r"stablehlo\.(pad|concatenate).*xui8>", module)  # no copy of the experts


def test_auto_takes_the_kernels_wherever_they_can_run(monkeypatch):
    monkeypatch.setattr(backends, "default_device", lambda: fake_gpu("9.0"))
    narrow = DELTA | {"linear_key_head_dim": 64}
    for changes in ({}, {"quantization_config": NVFP4}, DELTA, narrow):
        target = jaxspec.load_target(TINY | SMALLEST | changes, weights="abstract")
        plan = jaxspec.make_plan(target, batch=1, max_context=8)
        assert plan.backend == ("xla" if changes is narrow else "pallas")
    for changes, obstacle in (
        (narrow, "128 wide, not 64 and 128"),
        (FAMILIES["gemma4"], "head_dim .* not 16"),
        ({"num_attention_heads": 65}, "at most 64 query heads"),
    ):
        target = jaxspec.load_target(
            TINY | SMALLEST | {"num_hidden_layers": 2} | changes, weights="abstract"
        )
        with pytest.raises(jaxspec.PlanError, match=obstacle):
            jaxspec.make_plan(target, batch=1, max_context=8, backend="pallas")


def test_the_device_chooses_the_set_of_kernels(monkeypatch):
    monkeypatch.setattr(backends, "check_obstacle", lambda _: None)
    narrow, wide = (
        jaxspec.load_target(TINY | SMALLEST | changes, weights="abstract")
        for changes in ({}, FAMILIES["gemma4"] | WIDE_HEADS)
    )
    for capability, target, asked, chosen in (
        ("9.0", wide, "auto", "pallas"),
        ("9.0", narrow, "portable", "portable"),
        ("8.0", narrow, "auto", "portable"),
        ("12.0", narrow, "pallas", "portable"),
        ("12.0", wide, "auto", "xla"),
        ("7.5", narrow, "auto", "xla"),
        ("gfx942", narrow, "auto", "xla"),
    ):
        monkeypatch.setattr(backends, "default_device", functools.partial(fake_gpu, capability))
        assert jaxspec.make_plan(target, batch=1, max_context=8, backend=asked).backend == chosen
    monkeypatch.setattr(backends, "default_device", lambda: fake_gpu("9.0"))
    with pytest.raises(jaxspec.PlanError, match="head_dim of at most 256, not 512"):
        jaxspec.make_plan(wide, batch=1, max_context=8, backend="portable")


@pytest.mark.parametrize("changes", [PHI3_MINI, PHI4_MINI, {"model_type": "phi3"}])
def test_the_plan_names_an_operation_that_takes_its_reference(monkeypatch, changes):
    monkeypatch.setattr(backends, "default_device", lambda: fake_gpu("9.0"))
    target = jaxspec.load_target(TINY | SMALLEST | changes, weights="abstract")
    title = str(jaxspec.make_plan(target, batch=1, max_context=8)).splitlines()[0]
    assert title.endswith("pallas backend" + ", with RoPE in XLA" * ("head_dim" in changes))


def test_more_rows_than_a_grids_short_axes_hold_can_be_launched():
    target = jaxspec.load_target(TINY | SMALLEST, weights="abstract")
    draft = block_draft(target, weights="abstract", **SMALLEST)
    options = {"max_context": 16, "backend": pallas_kernels.pallas(), "memory_limit": 1e12}
    plan = jaxspec.make_plan(target, draft, Tree(7, 4, 256), batch=4096, **options)

    def run(target, draft, tokens):
        state = jaxspec.prefill(plan, target, draft, tokens, tokens[:, 0])
        return jaxspec.step(plan, target, draft, state)[1].tokens

    assert jax.eval_shape(run, target, draft, np.ones((4096, 4), np.int32)).shape == (4096, 256)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        slow(DELTA | {"quantization_config": NVFP4}),
        exhaustive(
            FAMILIES["qwen3_moe"]
            | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        ),
        exhaustive({"model_type": "gemma3_text", "sliding_window": 20}),
        exhaustive(PHI3_MINI),
        exhaustive(PHI4_MINI),
        exhaustive(FAMILIES["gemma4"] | WIDE_HEADS),
        exhaustive(
            FAMILIES["gpt_oss"]
            | {"layer_types": ["sliding_attention"], "quantization_config": MXFP4}
        ),
    ],
)
def test_a_tree_gives_the_plain_bits(capfd, changes):
    target = jaxspec.load_target(TINY | SMALLEST | changes, weights="random")
    ids, options = prompt(62), {"backend": checked_pallas()}
    reference = plain(target, ids, 4, **options)
    on_xla = plain(target, ids, 1, backend="xla")
    assert reference.logprobs[0] == pytest.approx(on_xla.logprobs[0], abs=0.02)
    draft = ScriptedDraft([ids + reference.tokens], [0, 0, 2, 2], [2, 4])
    out = plain(target, ids, 4, draft=draft, tree=Tree(2, 2, 5), **options)
    assert (bits(out), out.num_rounds) == (bits(reference), 1)
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.skipif(not ON_HOPPER, reason="the interpreter is too slow for it")
@pytest.mark.parametrize(
    "changes",
    [
        *({"model_type": name} for name in ("mistral", "phi3", "smollm3")),
        PHI3_MINI,
        PHI4_MINI,
        {"model_type": "gemma3_text", "sliding_window": 20},
        FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 64},
        FAMILIES["qwen3_5_moe"]
        | DELTA
        | {
            "model_type": "qwen3_5_moe_text",
            "moe_intermediate_size": 128,
            "quantization_config": FP8,
        },
        FAMILIES["gemma4_moe"] | WIDE_HEADS | {"moe_intermediate_size": 64},
        FAMILIES["gpt_oss"] | {"num_hidden_layers": 2, "quantization_config": MXFP4},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_a_family_gives_the_plain_bits_in_a_batch_with_a_shared_prefix(changes):
    sizes = SMALLEST | {"max_position_embeddings": 512} | changes
    target = jaxspec.load_target(TINY | sizes, weights="random")
    prompts = [prompt(260), prompt(260) + prompt(9), prompt(9) + prompt(260)]
    for tree in (Tree(3), Tree(3, 2, 6)):
        assert assert_plain_bits(target, tree, prompts, backend="pallas")[1].cached_tokens == 256


@pytest.mark.skipif(not ON_HOPPER, reason="only a GPU shows the order of its sums")
@pytest.mark.parametrize("backend", ["portable", "xla"])
def test_a_hybrid_in_nvfp4_gives_the_plain_bits_on_the_other_backends(backend):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 512}
    config = TINY | SMALLEST | DELTA | sizes | {"quantization_config": NVFP4}
    target = jaxspec.load_target(config, weights="random")
    for tree in (Tree(3), Tree(3, 2, 6)):
        assert_plain_bits(target, tree, [prompt(260), prompt(9), prompt(62)], backend=backend)


@pytest.mark.skipif(not ON_HOPPER, reason="the interpreter is too slow for it")
@pytest.mark.parametrize("changes", [SLIDING | {"num_hidden_layers": 2}, DELTA])
def test_an_engine_on_a_full_pool_gives_the_plain_bits(changes):
    """K4 and K5, through the kernels. The reference is the functional core, on its dense cache."""
    sizes = SMALLEST | {"max_position_embeddings": 1024} | changes
    target = jaxspec.load_target(TINY | sizes, weights="random")
    prompts = [prompt(512)[:cut] + prompt(own) for cut in (0, 256, 512) for own in (1, 40, 256)]
    options = {"sampling": jaxspec.Sampling(top_k=20), "seed": range(9), "stop_ids": ()}
    plan = jaxspec.make_plan(target, batch=9, max_context=1024, backend="pallas")
    state = jaxspec.decode(
        plan, target, None, jaxspec.prefill(plan, target, None, *padded(prompts), **options), 250
    )
    with jaxspec.Engine(
        target, draft=any_draft("model", target), batch=4, cache_tokens=1280
    ) as engine:
        for _ in range(2):
            out = engine.generate(prompts, max_new_tokens=250, top_logprobs=3, **options)
            assert list(map(bits, out)) == [state_bits(state, row) for row in range(9)]
            engine.wait_until_compiled()
        scores = engine.score(prompts, [c.tokens for c in out], top_logprobs=3)
    assert [(x.logprobs, x.top_logprobs) for x in scores] == [
        (c.logprobs, c.top_logprobs) for c in out
    ]
    assert any(c.cached_tokens for c in out)
