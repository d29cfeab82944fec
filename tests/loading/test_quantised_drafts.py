"""Drafts that are published quantised, and drafts that `storage="fp8"` quantises as they load."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec
from jaxspec import CheckpointError, PlanError, Tree
from jaxspec.layers.params import named_tensors, with_tensors
from jaxspec.loading.storage import quantise_rows
from jaxspec.parallel.mesh import to_host
from tests.drafts.golden_rounds import proposed_tree
from tests.loading.releases import quantise, write_release
from tests.support import (
    GOLDEN,
    TINY,
    bits,
    block_draft,
    exhaustive,
    golden_copy,
    golden_target,
    mesh,
    padded,
    plain,
    prompt,
    slow,
    tiny_target,
)

LINEAR = r"(^fc|lm_head|proj|projection|markov_w2)\.weight$"


def proposal(target, draft):
    """A tree's nodes and their order follow from the logits of every level."""
    plan = jaxspec.make_plan(target, draft, Tree(3, 4, 24), batch=1, max_context=48)
    state = jaxspec.prefill(plan, target, draft, *padded([prompt(20)]), stop_ids=())
    return proposed_tree(plan, target, draft, state)


def stored(model):
    return {name: (x.dtype, to_host(x).tobytes()) for name, x in named_tensors(model)}


def dequantised(model):
    """The values that a model's per-row FP8 tensors stand for."""
    tensors = dict(named_tensors(model))
    codes = {name: x for name, x in tensors.items() if f"{name}_scale" in tensors}
    return {name: x.astype(jnp.float32) * tensors[f"{name}_scale"] for name, x in codes.items()}


def test_each_row_is_rounded_to_its_own_scale():
    sizes = np.float32([1e-30, 1e-3, 1, 1e30, 0])[:, None]
    weight = np.random.default_rng(0).normal(size=(5, 256)).astype(np.float32) * sizes
    codes, scales = (np.asarray(x, np.float64) for x in quantise_rows(jnp.asarray(weight)))
    assert np.abs(codes).max(1).tolist() == [448, 448, 448, 448, 0]
    assert (np.abs(codes * scales - weight) <= np.abs(weight) / 16 + scales / 1024).all()


@pytest.mark.parametrize(
    ("case", "schemes"),
    [
        slow(
            "deepspec-dspark-rnn", {"[qkv]_proj": None, "w2|confidence": "tensor", "": "modelopt"}
        ),
        exhaustive("zlab-dflash2", {"q_proj": "block", "": "channel"}),
        exhaustive("safeailab-eagle3", {"": "packed"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_published_draft_proposes_what_its_dequantised_weights_do(tmp_path, case, schemes):
    packed, values = {}, {}
    for name, weight in load_file(GOLDEN / case / "model.safetensors").items():
        scheme = next(x for pattern, x in schemes.items() if re.search(pattern, name))
        if scheme and re.search(LINEAR, name):
            tensors, values[name] = quantise(scheme, weight)
            module = name.removesuffix("weight")
            packed |= {name: None} | {module + suffix: x for suffix, x in tensors.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "FP8"}
    folders = (
        golden_copy(tmp_path / "packed", case, packed, quantization_config=settings),
        golden_copy(tmp_path / "values", case, values),
    )
    draft, twin = (jaxspec.load_draft(folder, golden_target()) for folder in folders)
    assert draft.spec.round_bytes < 0.6 * twin.spec.round_bytes
    assert proposal(golden_target(), draft) == proposal(golden_target(), twin)
    if getattr(draft, "confidence", None):
        x = jnp.linspace(-1, 1, draft.confidence.weight.get_value().shape[1])[None]
        np.testing.assert_allclose(draft.confidence(x), twin.confidence(x), atol=1e-5)
    again = jaxspec.load_draft(folders[0], golden_target(), storage="fp8")
    kept = {name: x for name, x in stored(draft).items() if not re.search("[qkv]_proj", name)}
    assert kept.items() <= stored(again).items()


@pytest.mark.parametrize(
    "case",
    [
        "zlab-dflash",
        "specforge-dspark",
        "deepspec-dspark-rnn",
        "zlab-dflash2",
        "speculators-eagle3",
        "deepspec-eagle3",
    ],
)
def test_fp8_storage_rounds_the_matrices_and_the_head_and_is_saved_so(tmp_path, case):
    target = golden_target()
    whole, draft = (
        jaxspec.load_draft(GOLDEN / case, target, storage=x) for x in ("checkpoint", "fp8")
    )
    before, rounded = (
        {"lm_head.weight": target.head} | dict(named_tensors(whole)),
        dequantised(draft),
    )
    assert rounded.keys() == {
        n for n in before if re.search(LINEAR, n) and not re.match("markov|confidence", n)
    }
    for name, values in rounded.items():
        np.testing.assert_allclose(values, before[name], rtol=1 / 16, atol=1e-4, err_msg=name)
    assert {n: x for n, x in stored(whole).items() if n not in rounded}.items() <= stored(
        draft
    ).items()
    assert draft.spec.round_bytes < 0.35 * whole.spec.round_bytes

    abstract = jaxspec.load_draft(GOLDEN / case, target, storage="fp8", weights="abstract")
    assert abstract.spec == draft.spec
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(abstract))
    assert stored(jaxspec.load_draft(jaxspec.save(draft, tmp_path / "a"), target)) == stored(draft)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_mtp_head_reads_its_own_copy_of_the_head_unless_the_targets_is_quantised(tmp_path):
    target = jaxspec.load_target(write_release(tmp_path / "a", mtp=True), "float32")
    draft = jaxspec.load_draft("mtp", target, storage="fp8")
    rounded = dequantised(draft)
    np.testing.assert_allclose(rounded["mtp.lm_head.weight"], target.head, rtol=1 / 16, atol=1e-4)
    loaded = jaxspec.load_draft(jaxspec.save(draft, tmp_path / "saved"), target)
    assert stored(loaded) == stored(draft)

    def first_proposals(draft, head):
        plan = jaxspec.make_plan(target, draft, Tree(3, 4, 24), batch=1, max_context=48)
        state = jaxspec.prefill(plan, target, draft, *padded([prompt(20)]), stop_ids=())
        return proposed_tree(plan, with_tensors(target, {"lm_head.weight": head}), draft, state)

    twin = with_tensors(jaxspec.load_draft("mtp", target), rounded)
    wanted = first_proposals(twin, rounded["mtp.lm_head.weight"])
    assert first_proposals(draft, -target.head) == wanted

    packed = jaxspec.load_target(write_release(tmp_path / "b", {"lm_head": "modelopt"}, mtp=True))
    assert jaxspec.load_draft("mtp", packed, storage="fp8").own_head is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_model_in_fp8_drafts_well_for_itself_and_changes_no_bit():
    target = tiny_target()
    draft = jaxspec.load_draft(TINY, target, weights="random", seed=0, storage="fp8")
    assert draft.spec.level_bytes < 0.6 * target.spec.pass_bytes
    out = plain(target, prompt(70), 60, draft=draft, tree=Tree(3))
    assert bits(out) == bits(plain(target, prompt(70), 60))
    assert out.accepted_length > 1.5


def test_a_mesh_gets_the_same_codes():
    def load(mesh):
        target = jaxspec.load_target(GOLDEN / "target", mesh=mesh)
        return stored(jaxspec.load_draft(GOLDEN / "zlab-dflash", target, storage="fp8"))

    assert load(mesh(2, 2)) == load(None)


def test_a_wide_markov_head_is_quantised_too():
    target = tiny_target(weights="abstract")
    whole = block_draft(target, weights="abstract", markov_rank=128)
    draft = jaxspec.load_draft(whole.config.meta.config, target, weights="abstract", storage="fp8")
    assert draft.spec.level_bytes < 0.6 * whole.spec.level_bytes


@pytest.mark.parametrize(
    ("source", "storage", "message"),
    [
        (GOLDEN / "zlab-dflash", "int8", "storage='int8' is unknown"),
        ("ngram", "fp8", "no weights to quantise"),
        (None, "fp8", "its hub id or folder"),
    ],
)
def test_what_cannot_be_quantised_is_refused(source, storage, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_draft(source or golden_target(), golden_target(), storage=storage)


def test_a_quantised_draft_cannot_be_trained(tmp_path):
    draft = jaxspec.load_draft(GOLDEN / "zlab-dflash", golden_target(), storage="fp8")
    with pytest.raises(PlanError, match="quantised draft cannot be trained"):
        jaxspec.train_draft(golden_target(), tmp_path, draft=draft, prompts=[[5]] * 99, steps=1)
