"""Checkpoints with experts: stacked or one by one, quantised, damaged, and with an MTP head."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec
from jaxspec import CheckpointError
from jaxspec.layers.params import named_tensors
from pallas_kernels import XLA
from tests.kernels.arrays import normal
from tests.loading.releases import quantise, under
from tests.loading.test_quantised_drafts import stored
from tests.support import bits, exhaustive, mesh, plain, prompt
from tests.targets.families import config_of, tiny_family

FAMILY, SETTINGS = "qwen3_5_moe", {"dtype": "float32"}
EXPERTS = "model.layers.0.mlp.experts."


def tensors_of(model):
    return {name: np.asarray(x) for name, x in named_tensors(model)}


def one_by_one():
    return tensors_of(tiny_family(FAMILY, **SETTINGS))


def stacked(tensors):
    """As Qwen3.5 is published."""
    tensors = dict(tensors)
    for prefix in {
        name.partition("0.down_proj")[0] for name in tensors if "experts.0.down" in name
    }:
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(6)])
            for part in ("gate", "up", "down")
        )
        tensors |= under(prefix, {"gate_up_proj": np.concatenate([gate, up], 1), "down_proj": down})
    return tensors


def write(folder, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(FAMILY, **SETTINGS)))
    save_file(tensors, folder / "model.safetensors")
    return folder


def quantised(scheme, pattern=r"experts\.\d"):
    """The checkpoint's tensors, and the values that they stand for."""
    tensors, values = one_by_one(), one_by_one()
    for name in filter(re.compile(pattern).search, values):
        parts, values[name] = quantise(scheme, tensors.pop(name))
        tensors |= under(name.removesuffix("weight"), parts)
    return tensors, values


def test_stacked_experts_and_their_mtp_head_load_as_single_ones_do(tmp_path):
    target = tiny_family(FAMILY, **SETTINGS)
    head = jaxspec.load_draft("mtp", target, weights="random")
    folder = write(tmp_path, stacked(one_by_one() | tensors_of(head)))
    loaded = jaxspec.load_target(folder, mesh=mesh(1, 2))
    assert stored(loaded) == stored(target)
    assert stored(jaxspec.load_draft("mtp", loaded)) == stored(head)


@pytest.mark.parametrize(
    "scheme", ["packed", "block", exhaustive("modelopt"), exhaustive("tensor")]
)
def test_quantised_experts_compute_with_their_values_and_are_saved(tmp_path, scheme):
    targets = [
        jaxspec.load_target(write(tmp_path / n, x))
        for n, x in zip("ab", quantised(scheme), strict=True)
    ]
    run = jax.jit(lambda mlp: mlp(XLA, normal(0, 9, 32, dtype=np.float32)))
    np.testing.assert_allclose(*(run(x.stack.layers[0].mlp) for x in targets), atol=1e-5)
    assert len(jax.tree.leaves(targets[0].stack.layers[0].mlp.experts)) <= 9
    saved = jaxspec.save(targets[0], tmp_path / "saved")
    assert stored(jaxspec.load_target(saved)) == stored(targets[0])


@pytest.mark.parametrize("scheme", [exhaustive("modelopt"), exhaustive("channel")])
def test_quantised_experts_decode_on_a_mesh_with_an_fp8_mtp_head(tmp_path, scheme):
    folder, ids = write(tmp_path, quantised(scheme)[0]), prompt(20)
    target = jaxspec.load_target(folder, mesh=mesh(1, 2))
    reference = plain(target, ids, 12)
    assert reference.logprobs == pytest.approx(
        plain(jaxspec.load_target(folder), ids, 12).logprobs, abs=1e-4
    )
    draft = jaxspec.load_draft("mtp", target, weights="random", storage="fp8")
    assert bits(plain(target, ids, 12, draft=draft)) == bits(reference)


def test_a_config_may_name_a_layers_experts_as_a_whole():
    layers = {"model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    target = jaxspec.load_target(config_of(FAMILY, quantization_config=settings), weights="random")
    packed = {name for name, x in named_tensors(target) if x.dtype == np.uint8}
    assert len(packed) == 18
    assert all(name.startswith("model.layers.1.mlp.experts.") for name in packed)


def changed(name, change):
    tensors = stacked(one_by_one())
    return tensors | {EXPERTS + name: change(tensors[EXPERTS + name]).copy()}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: changed("down_proj", lambda x: x[:5]), "experts.5.down_proj.weight is missing"),
        (lambda: changed("down_proj", lambda x: x[0]), r"\[32, 32\], but it needs 3 axes"),
        (lambda: changed("gate_up_proj", lambda x: x[:, 1:]), r"shape \[31, 32\], not \[32, 32\]"),
        (lambda: one_by_one() | stacked(one_by_one()), "holds both"),
        (lambda: quantised("tensor", r"experts\.2")[0], "experts.2.gate_proj.weight is fp8, but"),
    ],
)
def test_experts_that_do_not_fit_are_refused(tmp_path, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(write(tmp_path, tensors()))
