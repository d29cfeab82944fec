"""What each device holds, and the meshes that are refused."""

import collections

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxspec
from jaxspec import PlanError, make_plan
from jaxspec.layers.params import named_tensors
from jaxspec.loading.formats.tensors import FusedTensor
from tests.loading.releases import write_release
from tests.support import GOLDEN, TINY, block_draft, mesh, similar_model, tiny_target

DIVISIBLE = {"k_proj": "packed", "up|head|down": "channel", "_z": "tensor", "qkv|o_p": "modelopt"}


def held(tree):
    """The bytes on each device."""
    sizes = collections.Counter()
    for x in jax.tree.leaves(tree):
        for shard in x.addressable_shards:
            sizes[shard.device] += shard.data.nbytes
    return list(sizes.values())


def contents(model):
    return {name: (x.dtype, np.asarray(x).tobytes()) for name, x in named_tensors(model)}


@pytest.fixture(params=["dense", "hybrid", "quantised"])
def checkpoint(request, tmp_path):
    if request.param == "dense":
        return GOLDEN / "target"
    return write_release(tmp_path / "release", DIVISIBLE if request.param == "quantised" else None)


def test_each_device_holds_its_share_of_the_same_weights(checkpoint):
    whole, divided = (jaxspec.load_target(checkpoint, mesh=m) for m in (None, mesh(2, 2)))
    assert contents(divided) == contents(whole)
    planned = make_plan(divided, batch=2, max_context=64).weight_bytes
    assert held(divided) == [planned] * 4
    assert 0.5 < planned / held(whole)[0] < 0.52  # only the norms and a few scales are copied


def test_a_draft_follows_its_target():
    targets = [jaxspec.load_target(GOLDEN / "target", mesh=m) for m in (None, mesh(1, 2))]
    whole, divided = (jaxspec.load_draft(GOLDEN / "deepspec-dspark", t) for t in targets)
    assert contents(divided) == contents(whole)
    assert held(divided.stack) == [pytest.approx(held(whole.stack)[0] / 2, rel=0.03)] * 2


def test_a_save_shows_no_trace_of_the_mesh(tmp_path):
    source = write_release(tmp_path / "release", DIVISIBLE)
    with jax.set_mesh(mesh(2, 2)):
        saved = jaxspec.save(jaxspec.load_target(source, mesh=mesh(2, 2)), tmp_path / "saved")
    for other in (None, mesh(1, 2)):
        assert contents(jaxspec.load_target(saved, mesh=other)) == contents(
            jaxspec.load_target(source)
        )


def test_joined_arrays_slice_like_their_concatenation():
    arrays = [np.arange(n * 4).reshape(n, 4) + 100 * n for n in (3, 1, 4)]
    joined, whole = FusedTensor(arrays, np.dtype("float32")), np.concatenate(arrays)
    for start in range(8):
        for stop in range(start + 1, 9):
            np.testing.assert_array_equal(joined[start:stop, 1:3], whole[start:stop, 1:3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "axis of 4 does not divide num_key_value_heads, which is 2.*such as 1 or 2"),
        ({"num_key_value_heads": 4, "intermediate_size": 50}, "intermediate_size, which is 50"),
        ({"num_key_value_heads": 4, "vocab_size": 66}, "vocabulary of model.embed_tokens.*66"),
        (
            {
                "num_key_value_heads": 4,
                "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            },
            "each device 8 of the inputs of .*o_proj.*groups of 16",
        ),
    ],
)
def test_a_mesh_that_does_not_divide_the_model_is_refused(changes, message):
    with pytest.raises(PlanError, match=message):
        jaxspec.load_target(TINY | changes, weights="abstract", mesh=mesh(1, 4))


def test_what_does_not_suit_the_mesh_is_refused():
    target = tiny_target(mesh=mesh(2, 2))
    with pytest.raises(PlanError, match="num_key_value_heads, which is 1"):
        block_draft(target, num_key_value_heads=1)
    with pytest.raises(PlanError, match="not on the target's mesh"):
        jaxspec.load_draft(similar_model(tiny_target()), target)
    with pytest.raises(PlanError, match="'data' axis of 2 does not divide the batch, which is 3"):
        make_plan(target, batch=3, max_context=64)
    for wrong in ("cpu", Mesh(jax.devices(), ("model",))):
        with pytest.raises(PlanError, match="with the axes 'data' and 'model'"):
            jaxspec.load_target(TINY, weights="abstract", mesh=wrong)


def test_a_plan_counts_one_devices_memory():
    options = {"batch": 4, "max_context": 256}
    whole, divided = (make_plan(tiny_target(mesh=m), **options) for m in (None, mesh(2, 2)))
    assert divided.local.buffers["target.kv"].bytes * 4 == whole.buffers["target.kv"].bytes
    assert "on each device" in str(divided)
    options["memory_limit"] = (whole.weight_bytes + whole.buffer_bytes) // 2
    make_plan(tiny_target(mesh=mesh(2, 2)), **options)
    with pytest.raises(PlanError, match="does not fit"):
        make_plan(tiny_target(), **options)
