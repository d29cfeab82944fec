"""NVFP4 and FP8 checkpoints, and a release with its draft."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec
from jaxspec import CheckpointError, PlanError, Tree, make_plan
from jaxspec.layers.params import named_tensors
from jaxspec.loading.formats import quantised
from jaxspec.loading.formats.safetensors import read_header
from pallas_kernels import XLA
from pallas_kernels.quantised import Fp4, Fp8, Fp8Blocks, QuantisedMatrix, take_rows
from tests.loading.releases import VOCAB, write_release
from tests.support import (
    GOLDEN,
    TINY,
    add_tokenizer,
    bits,
    golden_copy,
    plain,
    prompt,
    slow,
    tiny_hybrid,
)
from tests.targets.test_transformer import first_chunk

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.visual*"]}
MIXED = {
    "q_proj": "block",
    "k_proj": "packed",
    "gate|down": "block",
    "up|head": "channel",
    "_z": "tensor",
    "qkv|out": "modelopt",
}
DOWN = "model.language_model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("file", "module", "name"),
    [
        ("modelopt", "proj", "expected"),
        ("compressed_tensors", "proj", "expected"),
        ("compressed_tensors", "fp8_proj", "fp8_expected"),
    ],
)
def test_the_golden_tensors_match(file, module, name):
    tensors = read_header(GOLDEN / "nvfp4" / f"{file}.safetensors")
    scheme, wanted = quantised.stored_scheme(module, tensors), tensors[name].read()
    arrays = (
        tensors[f"{module}.{suffix}"].read() for suffix in quantised.layout(scheme, (32, 128))
    )
    weight = jax.device_put(QuantisedMatrix((quantised.assemble(scheme, *arrays),), (32, 128)))
    np.testing.assert_allclose(take_rows(weight, jnp.arange(32), "float32"), wanted, rtol=1e-6)
    np.testing.assert_allclose(
        XLA.matmul(jnp.eye(128, dtype=jnp.bfloat16), weight)[0].T, wanted, rtol=1e-6
    )


def random_model(settings, **changes):
    return jaxspec.load_target(TINY | changes | {"quantization_config": settings}, weights="random")


@pytest.mark.parametrize(
    "settings", [NVFP4, slow({"quant_method": "fp8", "weight_block_size": [128, 128]})]
)
def test_a_product_in_blocks_is_right_and_invariant(settings, monkeypatch):
    monkeypatch.setattr("pallas_kernels.quantised.DEQUANTISED_AT_ONCE", 1)
    weight = (
        random_model(settings, hidden_size=272, intermediate_size=304, num_hidden_layers=1)
        .stack.layers[0]
        .mlp.up.get_value()
    )
    x = jnp.asarray(np.random.default_rng(0).normal(size=(9, 272)), jnp.bfloat16)
    whole = np.asarray(XLA.matmul(x, weight)[0])
    dequantised = np.asarray(take_rows(weight, jnp.arange(304), "float32"))
    np.testing.assert_allclose(whole, np.asarray(x, np.float32) @ dequantised.T, atol=0.02)
    assert 0.5 < whole.std() < 2
    for rows in (slice(4, 5), slice(2, 6)):
        np.testing.assert_array_equal(XLA.matmul(x[rows], weight)[0], whole[rows])


@pytest.mark.slow
def test_the_loop_holds_no_unpacked_copy():
    shape = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 4}
    target = jaxspec.load_target(TINY | shape | {"quantization_config": NVFP4}, weights="abstract")
    plan = make_plan(target, batch=1, max_context=64)

    def run(target, tokens):
        return jaxspec.decode(
            plan, target, None, jaxspec.prefill(plan, target, None, tokens, jnp.array([3]))
        )

    memory = jax.jit(run).lower(target, np.ones((1, 3), np.int32)).compile().memory_analysis()
    weights = 4 * 3 * 2048 * 16384
    assert memory.argument_size_in_bytes < 0.6 * weights
    assert memory.temp_size_in_bytes < 0.4 * weights  # unpacked, they would take 2 bytes each


@pytest.mark.slow
def test_each_module_has_the_form_that_its_tensors_say(tmp_path):
    """The config says NVFP4 throughout, and is wrong."""
    target = jaxspec.load_target(
        write_release(tmp_path / "a", MIXED, quantization_config=NVFP4), "float32"
    )
    forms = [type(part) for part in target.stack.layers[1].mixer.qkv.get_value().segments]
    assert forms[:2] == [Fp8Blocks, Fp4]
    assert issubclass(forms[2], jax.Array)
    assert [type(part) for part in target.stack.layers[0].mixer.inputs.get_value().segments] == [
        Fp4,
        Fp8,
    ]
    assert target.stop_ids == (60, 62)
    reference = jaxspec.load_target(
        write_release(tmp_path / "b", MIXED, dequantised=True), "float32"
    )
    ours, theirs = (
        first_chunk(make_plan(t, batch=1, max_context=64), t, np.array(prompt(30)))[2]
        for t in (target, reference)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_quantised_target_is_saved_packed(tmp_path):
    target = jaxspec.load_target(write_release(tmp_path / "release", MIXED))
    loaded = jaxspec.load_target(jaxspec.save(target, tmp_path / "saved"))
    assert loaded.spec == target.spec
    for (name, x), (other, y) in zip(named_tensors(target), named_tensors(loaded), strict=True):
        assert (name, x.dtype, np.asarray(x).tobytes()) == (other, y.dtype, np.asarray(y).tobytes())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """An NVFP4 release with no MTP head, and a draft in RadixArk's format."""
    folder = tmp_path_factory.mktemp("pair")
    target = jaxspec.load_target(
        write_release(folder / "target", {"": "modelopt"}, quantization_config=NVFP4)
    )
    config = json.loads((GOLDEN / "specforge-dspark" / "config.json").read_text())
    nested = config["dflash_config"] | {"target_layer_ids": [-1, 0, 1], "mask_token_id": 63}
    tables = {
        n: x[:VOCAB]
        for n, x in load_file(GOLDEN / "specforge-dspark" / "model.safetensors").items()
        if "markov_w" in n
    }
    changes = {
        "dflash_config": nested,
        "dspark_config": nested,
        "vocab_size": VOCAB,
        "num_target_layers": 2,
    }
    return target, jaxspec.load_draft(
        golden_copy(folder, "specforge-dspark", tables, **changes, **nested), target
    )


@pytest.mark.slow
@pytest.mark.parametrize("depth", [5, 6, 7])
def test_a_release_and_its_draft_give_the_plain_output(pair, depth):
    target, draft = pair
    out = plain(target, prompt(70), 150, draft=draft, tree=Tree(depth))
    assert bits(out) == bits(plain(target, prompt(70), 150))


def test_depth_8_is_refused(pair):
    with pytest.raises(PlanError, match=r"depth=8 is out of bounds.*at most 7"):
        jaxspec.generate(pair[0], [[1]], draft=pair[1], tree=Tree(8))


def test_an_mtp_head_comes_from_the_release_or_from_another(pair, tmp_path):
    with pytest.raises(CheckpointError, match=r"no MTP head.*'mtp:'"):
        jaxspec.load_draft("mtp", pair[0])
    base = write_release(tmp_path, {r"mtp.*up": "block"}, mtp=True)
    own = jaxspec.load_draft("mtp", jaxspec.load_target(base))
    (base / "model-00001-of-00003.safetensors").unlink()  # it holds nothing of the head
    borrowed = jaxspec.load_draft(f"mtp:{base}", pair[0])
    assert isinstance(borrowed.layer.mlp.up.get_value(), QuantisedMatrix)
    np.testing.assert_array_equal(borrowed.fc[...], own.fc[...])
    (base / "model.safetensors.index.json").unlink()
    save_file(
        {name: np.asarray(x) for name, x in named_tensors(own)}, base / "model_mtp.safetensors"
    )
    np.testing.assert_array_equal(jaxspec.load_draft(f"mtp:{base}", pair[0]).fc[...], own.fc[...])
    for source, target, message in (
        (GOLDEN / "target", pair[0], "has no MTP"),
        (base, tiny_hybrid(), "other shapes"),
    ):
        with pytest.raises(CheckpointError, match=message):
            jaxspec.load_draft(f"mtp:{source}", target, weights="abstract")


def test_without_a_generation_config_a_chat_turn_still_ends(tmp_path):
    folder = add_tokenizer(write_release(tmp_path, eos_token_id=61), size=VOCAB)
    (folder / "generation_config.json").unlink()
    assert jaxspec.load_target(folder, weights="abstract").stop_ids == (2, 61)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_draft_trains_on_a_quantised_hybrid(pair, tmp_path):
    recipe = jaxspec.Recipe(
        layers=1, block_size=3, vocab_size=48, batch=8, length=24, anchors=8, learning_rate=0.01
    )
    jaxspec.train_draft(
        pair[0], tmp_path, prompts=[prompt(3, s) for s in range(40)], steps=60, recipe=recipe
    )
    history = json.loads((tmp_path / "training.json").read_text())["history"]
    assert history[-1]["loss"] < history[1]["loss"]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"pre_quant_scale": np.ones(160, np.float32)}, "pre_quant_scale is not part"),
        ({"weight_zero_point": np.ones(1, np.int8)}, "weight_zero_point is not part"),
        ({"weight_packed": np.ones((32, 20), np.int32)}, "weight_packed in .* is I32, not U8"),
        ({"weight_scale": np.ones((32, 5), np.uint8)}, "weight_scale in .* is U8, not F8_E4M3"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"weight_scale": None, "weight_scale_2": None}, "down_proj.weight in .* is U8, not BF16"),
        ({"weight": np.ones((32, 160), np.uint8)}, r"shape \[32, 160\], not \[32, 80\]"),
    ],
)
def test_tensors_of_another_scheme_are_refused_by_name(tmp_path, tensors, message):
    tensors = {f"{DOWN}.{suffix}": x for suffix, x in tensors.items()}
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(write_release(tmp_path, {"": "modelopt"}, tensors=tensors))


def group(**weights):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights}},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"\[64, 64\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (group(type="int", num_bits=4), '"int"'),
        (group(type="float", num_bits=4, group_size=32), '"group_size": 32'),
        (group(type="float", num_bits=8) | {"transform_config": {"a": 1}}, "transform_config"),
        (group(type="float", num_bits=8) | {"ignore": ["re:("]}, "no regular expression"),
    ],
)
def test_another_scheme_is_refused_from_the_config(settings, message):
    with pytest.raises(CheckpointError, match=message):
        random_model(settings)
