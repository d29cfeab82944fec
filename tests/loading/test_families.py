"""What is particular to Phi's and SmolLM3's checkpoints. The oracle tests compare their logits."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec
from jaxspec import CheckpointError, PlanError, Tree
from jaxspec.layers.params import named_tensors
from jaxspec.loading.formats.fused import parts_of
from jaxspec.loading.updates import updated_target
from pallas_kernels.quantised import dequantised
from tests.loading.releases import quantise
from tests.loading.test_quantised_drafts import stored
from tests.support import TINY, any_draft, bits, mesh, plain, prompt, tiny_target
from tests.targets.test_transformer import LONG_ROPE, NO_IDS, PHI

TINY_PHI = TINY | PHI | NO_IDS | {"dtype": "float32"}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def phi(**options):
    return jaxspec.load_target(TINY_PHI, **{"weights": "random"} | options)


def as_published(target):
    tensors = {name: np.asarray(x) for name, x in named_tensors(target)}
    for fused, parts in FUSED.items():
        for name in [name for name in tensors if parts[0] in name]:
            rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(rows)
    return tensors


def write(folder, tensors):
    (folder / "config.json").write_text(json.dumps(TINY_PHI))
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_fused_tensors_load_on_a_mesh_update_a_target_and_are_saved(tmp_path):
    target = phi()
    folder, wanted = write(tmp_path, as_published(target)), stored(target)
    assert stored(jaxspec.load_target(folder, mesh=mesh(1, 2))) == wanted
    assert stored(updated_target(phi(seed=1), as_published(target))) == wanted
    saved = jaxspec.save(jaxspec.load_target(folder), tmp_path / "saved")
    assert stored(jaxspec.load_target(saved)) == wanted


@pytest.mark.parametrize("scheme", ["tensor", "channel", "modelopt", "packed"])
def test_a_fused_layer_may_be_quantised(tmp_path, scheme):
    tensors, module = as_published(phi()), "model.layers.0.self_attn.qkv_proj."
    packed, values = quantise(scheme, tensors.pop(module + "weight"))
    target = jaxspec.load_target(
        write(tmp_path, tensors | {module + n: x for n, x in packed.items()})
    )
    loaded = dequantised(target.stack.layers[0].mixer.qkv.get_value())
    np.testing.assert_allclose(loaded, values, rtol=1e-6)


def test_block_scales_split_only_at_the_edges_of_blocks():
    name = "mlp.ab.weight_scale_inv"
    parts = parts_of(name, (3, 5), {"ab": {"a": 256, "b": 128}})
    assert list(parts.values()) == [slice(0, 2), slice(2, 3)]
    with pytest.raises(CheckpointError, match="whole blocks of 128"):
        parts_of(name, (3, 5), {"ab": {"a": 192, "b": 192}})


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [("qkv_proj", 63, r"qkv_proj.weight has the shape \[63, 32\]"), ("q_proj", 32, "holds both")],
)
def test_a_fused_tensor_that_does_not_fit_is_refused(tmp_path, name, rows, message):
    other = {f"model.layers.0.self_attn.{name}.weight": np.ones((rows, 32), np.float32)}
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(write(tmp_path, as_published(phi()) | other))


def test_a_context_beyond_long_ropes_switch_is_refused_by_name():
    target, advice = phi(weights="abstract"), "LongRoPE.*beyond 256.*1024, copy long_factor"
    for call in (
        lambda: jaxspec.make_plan(target, batch=1, max_context=257),
        lambda: jaxspec.generate(target, [prompt(250)], max_new_tokens=7),
        lambda: jaxspec.score(target, [prompt(250)], [prompt(7)]),
    ):
        with pytest.raises(PlanError, match=advice):
            call()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (PHI | {"rope_scaling": LONG_ROPE | {"short_factor": [1, 2]}}, "has 2 factors. It needs 3"),
        (PHI | {"rope_scaling": LONG_ROPE | {"long_factor": [1, 0, 2]}}, "positive numbers"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "each of the 2 layers"),
        ({"model_type": "mistral3"}, 'model_type="mistral3" is not supported'),
    ],
)
def test_unsupported_configs(changes, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(TINY | NO_IDS | changes, weights="abstract")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm3", pytest.param("phi3", marks=pytest.mark.exhaustive)])
def test_a_tree_in_a_batch_with_a_shared_prefix_gives_the_plain_bits(family):
    changes = {"smollm3": {"no_rope_layer_interval": 2}, "phi3": {"partial_rotary_factor": 0.75}}
    target = tiny_target(model_type=family, **changes[family] | NO_IDS)
    prompts = [prompt(70), prompt(70) + prompt(9)]
    options = {"draft": any_draft("model", target), "tree": Tree(3, 2, 6), "stop_ids": ()}
    out = jaxspec.generate(target, prompts, max_new_tokens=30, **options)
    assert [bits(c) for c in out] == [bits(plain(target, ids, 30)) for ids in prompts]
    assert (out[1].cached_tokens, out[1].accepted_length > 1.2) == (64, True)
