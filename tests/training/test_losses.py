"""The training passes against the reference, and against decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec import Recipe, Tree
from jaxspec.layers.params import named_tensors, with_tensors
from jaxspec.layers.training_attention import causal_attention
from jaxspec.training.learner import objective_for
from jaxspec.training.losses.block import BlockLoss
from jaxspec.training.losses.common import Batch
from jaxspec.training.losses.distillation import Factors, Truth, divergences
from jaxspec.training.losses.eagle3 import Eagle3Loss
from jaxspec.training.optimisers import make_optimiser
from pallas_kernels.mixed_precision import mixed_precision, product
from tests.drafts import test_block, test_eagle3
from tests.kernels.arrays import assert_close, normal, wide
from tests.kernels.conftest import ON_HOPPER
from tests.support import (
    GOLDEN,
    any_draft,
    exhaustive,
    expected,
    golden_copy,
    golden_target,
    slow,
    tiny_target,
)

KERNELS = mixed_precision("float32")


def batch_of(target, draft, tokens, answer=None):
    tokens = jnp.atleast_2d(tokens)
    answer = jnp.ones(tokens.shape, bool) if answer is None else jnp.atleast_2d(answer) > 0
    kernels = mixed_precision(target.spec.dtype)
    return Batch(tokens, answer, *target.read(kernels, tokens, draft.spec.taps))


def test_the_target_reads_whole_texts_as_the_reference_does():
    golden, target = expected("target"), golden_target()
    out = jax.jit(lambda t, x: t.read(KERNELS, x, (0, 3, 8)))(target, golden["greedy_ids"][None])
    np.testing.assert_allclose(out.hidden[0], golden["final_hidden"], atol=1e-4)
    np.testing.assert_allclose(
        out.features[0], np.hstack(golden["residuals"][[0, 3, 8]]), atol=1e-4
    )


def test_the_dspark_example_matches_the_reference():
    golden, target = expected("deepspec-dspark"), golden_target()
    draft = jaxspec.load_draft(GOLDEN / "deepspec-dspark", target)
    objective, anchors = BlockLoss(KERNELS, draft, 4), golden["train.anchors"][None]

    @jax.jit
    def run(target, draft):
        batch = batch_of(target, draft, golden["train.input_ids"], golden["train.loss_mask"])
        drawn = objective.weigh(batch.answer, anchors)
        logits = objective.logits(draft, target, batch, anchors)
        return drawn.weights[0] > 0, logits[0], objective.losses(draft, target, batch, drawn)

    mask, logits, losses = run(target, draft)
    np.testing.assert_array_equal(mask, golden["train.label_mask"])
    np.testing.assert_allclose(logits[mask], golden["train.logits"][mask], atol=1e-4)
    names = ("cross_entropy", "distance", "confidence", "loss")
    np.testing.assert_allclose([losses[n] for n in names], golden["train.losses"], atol=1e-4)


def both_passes(target, draft, anchor=17):
    """A chain's logits from the training pass, and from prefill and decoding."""
    text = np.random.default_rng(0).integers(target.spec.vocab_size, size=(2, 32), dtype=np.int32)
    eagle = draft.spec.stepwise
    plan = jaxspec.make_plan(target, draft, Tree(4 if eagle else None), batch=1, max_context=48)

    @jax.jit
    def run(target, draft):
        state = jaxspec.prefill(plan, target, draft, text[1:, :anchor], np.array([anchor]))
        state = state.replace(tokens=state.tokens.at[0, anchor].set(text[1, anchor]))
        observe = (test_eagle3 if eagle else test_block).observe
        decoded = observe(plan, target, draft, state, text[1:, anchor + 1 :][:, : plan.depth])
        objective = objective_for(draft, Recipe(length=32, unroll=4, anchors=3))
        batch = batch_of(target, draft, text)
        if eagle:
            trained = jnp.stack([x[1, anchor] for x in objective.logits(draft, target, batch)])
        else:  # beside blocks that overlap it, which it must not see
            anchors = jnp.array([[1, 2, 3], [anchor - 2, anchor, anchor + 1]])
            trained = objective.logits(draft, target, batch, anchors)[1, 1]
        return trained, decoded["logits"]

    return run(target, draft)


@pytest.mark.parametrize(
    "case",
    [
        slow("deepspec-dspark-rnn"),
        slow("specforge-dflash-sliding"),
        "speculators-eagle3",
        exhaustive("deepspec-dspark-gated"),
        exhaustive("specforge-dspark"),
        exhaustive("speculators-dspark"),
        exhaustive("speculators-dflash"),
        exhaustive("zlab-dflash"),
        exhaustive("deepspec-eagle3"),
        exhaustive("safeailab-eagle3"),
    ],
)
def test_training_and_decoding_give_the_same_logits(case):
    target = golden_target()
    np.testing.assert_allclose(
        *both_passes(target, jaxspec.load_draft(GOLDEN / case, target)), atol=1e-4
    )


@pytest.mark.slow
def test_they_do_with_sliding_windows_in_the_target_and_in_eagle(tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 3}
    folder = golden_copy(tmp_path, "target", layer_types=["sliding_attention"] * 8, **sliding)
    target = jaxspec.load_target(folder)
    folder = golden_copy(tmp_path, "deepspec-eagle3", layer_types=["sliding_attention"], **sliding)
    np.testing.assert_allclose(*both_passes(target, jaxspec.load_draft(folder, target)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dspark", exhaustive("dflash"), exhaustive("eagle3")])
def test_they_do_in_bfloat16_up_to_rounding(kind):
    trained, decoded = both_passes(tiny_target(), any_draft(kind, tiny_target()))
    assert np.abs(trained - decoded).max() < 0.05 * decoded.std()


@pytest.mark.slow
def test_anchors_are_distinct_answer_positions_and_the_rest_has_no_weight():
    objective = BlockLoss(KERNELS, any_draft("dspark", tiny_target()), 6)
    position = np.arange(24)[None]
    answer = (position >= [[4], [19]]) & (position < [[24], [23]])
    draws = jax.jit(jax.vmap(objective.draw, (0, None)))(
        jax.random.split(jax.random.key(0), 64), answer
    )
    anchors, weights = map(np.asarray, draws)
    assert all(len(set(row)) == 6 for row in anchors[:, 0])
    assert set(anchors[:, 0].ravel()) == set(range(4, 23))
    assert sorted(anchors[0, 1][weights[0, 1, :, 0] > 0]) == [19, 20, 21]
    assert (weights[0, 1] > 0).sum() == 3 + 2 + 1
    np.testing.assert_allclose(weights.sum((1, 2, 3)), 1, atol=1e-5)


@pytest.mark.slow
def test_the_eagle_loss_follows_its_equation(tmp_path):
    """No reference has a case. The reduced vocabulary drops rows whose best token is outside it."""
    target, golden = golden_target(), expected("target")
    folder = golden_copy(tmp_path, "speculators-eagle3", {"d2t": np.zeros(64, np.int64)})
    draft = jaxspec.load_draft(folder, target)
    objective, answer = Eagle3Loss(KERNELS, 3, 39), (np.arange(39) >= 11) & (np.arange(39) < 35)

    @jax.jit
    def run(target, draft):
        batch = batch_of(target, draft, golden["greedy_ids"], answer)
        losses = objective.losses(draft, target, batch, objective.draw(None, batch.answer))
        return losses["loss"], list(objective.logits(draft, target, batch))

    loss, logits = run(target, draft)
    ids, total, dropped = np.asarray(draft.vocabulary.token_map[...]), 0, 0
    for step, label in np.ndindex(3, 39):
        if answer[label]:
            teacher = golden["logits"][label - 1]
            log_q = jax.nn.log_softmax(logits[step][0, label - 1 - step])
            known = teacher.argmax() in ids
            total -= known * 0.8**step * np.sum(jax.nn.softmax(teacher[ids]) * log_q) / 39
            dropped += not known
    assert dropped
    np.testing.assert_allclose(loss, total, rtol=1e-4)


def test_products_have_the_gradients_of_einsum():
    a, b = (
        np.random.default_rng(0).normal(size=s).astype(np.float32) for s in ((2, 3, 4), (2, 5, 4))
    )
    ours = jax.grad(lambda *x: jnp.sin(product("bqd,bkd->bkq", *x, "float32")).sum(), (0, 1))(a, b)
    theirs = jax.grad(lambda *x: jnp.sin(jnp.einsum("bqd,bkd->bkq", *x)).sum(), (0, 1))(a, b)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), ours, theirs)


@pytest.mark.parametrize("rank", [0, 3])
def test_the_divergences_have_the_gradients_of_their_definitions(rank):
    rng = np.random.default_rng(0)
    shapes = ((2, 5, 4), (9, 4), (2, 5, rank), (9, rank))
    factors = Factors(*(rng.normal(size=shape).astype(np.float32) for shape in shapes))
    teacher = rng.dirichlet(np.ones(9), (2, 6)).astype(np.float32) if rank else None
    truth = Truth(np.arange(-1, 9).reshape(2, 5), teacher, rng.integers(6, size=(2, 5)))

    def defined(f, truth):
        logits = f.rows @ jax.lax.stop_gradient(f.head).T + f.codes @ f.table.T
        entropy = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(truth.labels, 9)).sum(-1)
        if teacher is None:
            return entropy, 0 * entropy
        rows = teacher[np.arange(2)[:, None], truth.positions]
        return entropy, jnp.abs(jax.nn.softmax(logits) - rows).sum(-1)

    def measured(function):
        loss = jax.value_and_grad(lambda f: jnp.sin(jnp.stack(function(f, truth))).sum())
        return jax.jit(loss)(factors)

    for ours, theirs in zip(
        *map(jax.tree.leaves, map(measured, (divergences, defined))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_muon_evens_out_a_matrix_and_leaves_the_rest_to_adam():
    gradient = {
        "fc.weight": np.diag([0.3, 0.1, 0.03, 0.01]) @ np.linalg.qr(np.tri(8, 4))[0].T,
        "norm.weight": np.array([0.01, -0.2]),
        "markov_head.markov_w1.weight": np.array([[0.01, 0.1], [0, -0.1]]),
    }
    zeros = jax.tree.map(jnp.zeros_like, gradient)
    muon = make_optimiser("muon")
    steps, _ = jax.jit(muon.update)(gradient, muon.init(zeros), zeros)
    matrix, table, vector = (x for _, x in sorted(steps.items()))
    sizes = np.linalg.svdvals(matrix)
    assert sizes.max() < 2 * sizes.min()
    assert (matrix * gradient["fc.weight"]).sum() > 0
    np.testing.assert_allclose(np.sqrt(np.mean(matrix**2)), 0.2, rtol=1e-4)
    np.testing.assert_allclose(vector, [1, -1], atol=1e-4)
    np.testing.assert_allclose(table, [[4, 4], [0, -4]], atol=1e-3)


@pytest.mark.skipif(not ON_HOPPER, reason="cuDNN serves only there")
@pytest.mark.parametrize(("time", "head"), [(37, 64), (128, 128)])
def test_cudnn_reads_as_the_dense_form_does(time, head):
    queries, entries = normal(0, 2, 3 * time, 3, head), normal(1, 2, 2, 3, time, head)
    fused, dense = (causal_attention(queries, entries, window, 0.11) for window in (None, time))
    assert_close(fused, wide(dense), 1e-2)


def test_tensors_go_out_of_a_model_and_back_in_by_name():
    draft = any_draft("dspark", tiny_target())
    before = dict(named_tensors(draft))
    changed = {name: x + i for i, (name, x) in enumerate(before.items()) if "self_attn" in name}
    after = dict(named_tensors(with_tensors(draft, changed)))
    jax.tree.map(np.testing.assert_array_equal, after, before | changed)
    jax.tree.map(np.testing.assert_array_equal, dict(named_tensors(draft)), before)
