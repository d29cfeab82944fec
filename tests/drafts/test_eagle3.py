import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec import CheckpointError, Tree, make_plan
from jaxspec.decoding.loop import context_of
from tests.drafts.golden_rounds import assert_rounds_match, proposed_tree, start, walk
from tests.support import GOLDEN, expected, golden_copy, golden_target, slow


def observe(plan, target, draft, state, tokens):
    expand = functools.partial(draft.expand, plan, target, state.draft, state.lengths)
    levels = walk(context_of(state), expand, state.draft["last"], state.draft["records"], tokens)
    return {
        "hidden": jnp.stack([children.memory[0, 0] for children in levels]),
        "logits": jnp.stack([children.logits[0, 0] for children in levels]),
    }


@pytest.mark.parametrize(
    "case", [slow("deepspec-eagle3"), "speculators-eagle3", slow("safeailab-eagle3")]
)
def test_three_rounds_match_the_reference(case):
    assert_rounds_match(case, observe)


def test_the_dynamic_tree_matches_the_reference():
    target, golden = golden_target(), expected("safeailab-eagle3")
    draft = jaxspec.load_draft(GOLDEN / "safeailab-eagle3", target)
    plan = make_plan(target, draft, Tree(depth=4, topk=3, nodes=12), batch=1, max_context=48)
    tree = proposed_tree(plan, target, draft, start(draft, "safeailab-eagle3")[1])
    assert tree == (golden["tree.tokens"].tolist(), golden["tree.parents"].tolist())


def test_the_optional_norms(tmp_path):
    """No reference has them, so each is checked against its equation."""
    case, rng = "speculators-eagle3", np.random.default_rng(0)
    names = {"input_norm.weight": 96} | {f"fc_norm.{tap}.weight": 32 for tap in range(3)}
    scales = {name: rng.normal(size=size).astype(np.float32) for name, size in names.items()}
    flags = dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), True)
    draft = jaxspec.load_draft(golden_copy(tmp_path, case, scales, **flags), golden_target())
    plan, state = start(draft, case)

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    whole, *each = scales.values()
    x = rms((rms(expected(case)["round0.features"][-1]) * whole).reshape(3, 32)) * each
    np.testing.assert_allclose(state.draft["last"][0], draft.fc[...] @ x.ravel(), atol=1e-4)
    seen = jax.jit(observe, static_argnums=0)(
        plan, golden_target(), draft, state, np.ones((1, 3), int)
    )
    np.testing.assert_allclose(
        seen["hidden"] @ draft.vocabulary.own_head[...].T, seen["logits"], atol=1e-4
    )


KEY = "eagle_aux_hidden_state_layer_ids"


def flat_draft(changes, **options):
    config = json.loads((GOLDEN / "safeailab-eagle3" / "config.json").read_text())
    return jaxspec.load_draft(config | changes, golden_target(), weights="abstract", **options)


def test_taps():
    """H3."""
    assert flat_draft({}).spec.taps == (2, 4, 5)
    assert flat_draft({KEY: [1, 3, 6]}).spec.taps == (1, 3, 6)
    assert flat_draft({"eagle_config": {KEY: [1, 3, 6]}}).spec.taps == (2, 4, 7)
    for nested in ([0, 2, 5], [1, 3, 6]):  # as SGLang counts them, or a copy for vLLM
        assert flat_draft({KEY: [1, 3, 6], "eagle_config": {KEY: nested}}).spec.taps == (1, 3, 6)
    both = {KEY: [1, 3, 6], "eagle_config": {KEY: [1, 3, 5]}}
    with pytest.raises(CheckpointError, match="other taps"):
        flat_draft(both)
    assert flat_draft(both, taps=[0, 4, 8]).spec.taps == (0, 4, 8)
    with pytest.raises(CheckpointError, match="from 0 to 8"):
        flat_draft({}, taps=[9])
    with pytest.raises(CheckpointError, match="Leave out taps"):
        jaxspec.load_draft("ngram", golden_target(), taps=[1])
