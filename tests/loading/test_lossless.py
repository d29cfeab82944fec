"""`storage="lossless"`: the same weights in fewer bytes, wherever a target's weights are used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec import CheckpointError
from jaxspec.layers.params import fingerprint, lossless_names, named_tensors, with_tensors
from jaxspec.parallel.weights import device_bytes
from pallas_kernels.lossless import pack, unpack_all
from tests.kernels.conftest import ON_HOPPER
from tests.support import TINY, bits, block_draft, exhaustive, mesh, plain, prompt

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 256}
CONFIG = TINY | SIZES | {"num_hidden_layers": 1, "tie_word_embeddings": False}
UP, KEYS = "model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The same weights in bfloat16 and in lossless storage."""
    packed = jaxspec.load_target(CONFIG, weights="random", storage="lossless")
    return jaxspec.load_target(jaxspec.save(packed, tmp_path_factory.mktemp("whole"))), packed


def assert_same_tensors(a, b):
    a, b = ({name: np.asarray(x).view(np.uint16) for name, x in named_tensors(m)} for m in (a, b))
    np.testing.assert_equal(a, b)


def test_it_holds_the_same_tensors_in_fewer_bytes_and_saves_them_in_bfloat16(pair, tmp_path):
    whole, packed = pair
    assert {UP, KEYS, "lm_head.weight"} < lossless_names(packed)
    assert packed.spec.pass_bytes < 0.77 * whole.spec.pass_bytes
    abstract = jaxspec.load_target(CONFIG, weights="abstract", storage="lossless")
    assert (abstract.spec, device_bytes(abstract)) == (packed.spec, device_bytes(packed))
    assert fingerprint(packed) == fingerprint(whole)
    assert not lossless_names(whole)
    loaded = jaxspec.load_target(jaxspec.save(whole, tmp_path / "saved"), storage="lossless")
    assert lossless_names(loaded) == lossless_names(packed)
    assert_same_tensors(loaded, whole)
    assert_same_tensors(packed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("storage", [exhaustive("checkpoint"), "fp8"])
def test_a_draft_proposes_the_same_and_the_output_is_the_same(pair, storage):
    def run(target):
        draft = block_draft(target, **SIZES, storage=storage)
        assert (draft.vocabulary.own_head is None) == (storage == "checkpoint")
        return plain(target, prompt(9), 6, draft=draft, trace=True)

    whole, packed = map(run, pair)
    assert bits(packed) == bits(whole)
    assert [x.tokens for x in packed.rounds] == [x.tokens for x in whole.rounds]


@pytest.mark.slow
def test_an_engine_takes_new_weights_without_compiling(pair, tmp_path, compilations):
    whole, packed = pair
    old = dict(named_tensors(whole))
    new = {name: np.asarray(old[name])[::-1] for name in (UP, KEYS)}
    changed = with_tensors(whole, new)
    folder, pruned = jaxspec.save(changed, tmp_path / "new"), {UP: np.triu(new[UP])}
    before, after = (bits(plain(target, prompt(9), 4)) for target in (whole, changed))
    assert before != after
    with jaxspec.Engine(packed, batch=1, max_context=64) as engine:
        engine.wait_until_compiled()
        engine.update_weights(
            new
        )  # replacing a part of a fused matrix compiles its unpacking, once
        for source, expected in ((new, after), (packed, before), (folder, after)):
            compilations.clear()
            engine.update_weights(source)
            assert not compilations
            assert (
                bits(engine.submit(prompt(9), max_new_tokens=4, stop_ids=()).result()) == expected
            )
        for source in (pruned, jaxspec.save(with_tensors(whole, pruned), tmp_path / "pruned")):
            with pytest.raises(CheckpointError, match=r"up_proj\.weight has too many zeros"):
                engine.update_weights(source)


def test_what_it_cannot_pack_is_named(pair, tmp_path):
    pruned = with_tensors(pair[0], {UP: jnp.triu(dict(named_tensors(pair[0]))[UP])})
    with pytest.warns(UserWarning, match=r"up_proj\.weight has too many zeros"):
        loaded = jaxspec.load_target(jaxspec.save(pruned, tmp_path / "a"), storage="lossless")
    assert lossless_names(loaded) == lossless_names(pair[1]) - {UP}
    assert_same_tensors(loaded, pruned)
    with pytest.warns(UserWarning, match="changes nothing"):
        jaxspec.load_target(TINY, weights="abstract", storage="lossless")
    for options, cause in (
        ({"dtype": "float32"}, "dtype='float32'"),
        ({"mesh": mesh(1, 1)}, "a mesh"),
        ({"storage": "12-bit"}, "'12-bit' is unknown"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            jaxspec.load_target(CONFIG, weights="abstract", **{"storage": "lossless"} | options)


@pytest.mark.hub
@pytest.mark.parametrize(
    "size", ["135M", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("360M", "1.7B"))]
)
def test_every_real_matrix_comes_back(size):
    """The loader would skip a matrix that is not whole tiles. Here its first columns are repeated."""
    target = jaxspec.load_target(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    for name, weight in named_tensors(target):
        if weight.ndim == 2:
            weight = np.pad(weight, ((0, 0), (0, -weight.shape[1] % 256)), mode="wrap")
            packed, fits = jax.jit(pack)(weight)
            restored = np.asarray(jax.jit(unpack_all)(packed))
            assert fits, name
            assert np.array_equal(restored.view(np.uint16), weight.view(np.uint16)), name


@pytest.mark.hub
@pytest.mark.skipif(not ON_HOPPER, reason="runs through the Pallas kernels")
def test_a_real_model_keeps_its_log_probabilities_on_the_gpu():
    def run(storage):
        target = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct", storage=storage)
        draft = jaxspec.load_draft("bundled", target)
        return jaxspec.generate(target, "Why is the sky blue?", draft=draft, max_new_tokens=128)

    assert bits(run("lossless")) == bits(run("checkpoint"))
