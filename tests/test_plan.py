"""The plan's sizes and refusals. Letters and numbers such as A1 name faults in docs/faults.md."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import PlanError, Tree, make_plan
from jaxspec.runtime import devices
from tests.support import (
    ScriptedDraft,
    bits,
    block_draft,
    padded,
    plain,
    prompt,
    scripted_chain,
    state_bits,
    tiny_hybrid,
    tiny_target,
)

PROMPT = prompt(20)
LARGEST_DEPTH = {"in-place": 6, "next-token": 7}


def whole_run(tree):
    def run(target, draft, tokens, lengths):
        plan = make_plan(target, draft, tree, batch=1, max_context=128)
        state = jaxspec.prefill(plan, target, draft, tokens, lengths, stop_ids=())
        return jaxspec.decode(plan, target, draft, state, 12)

    return run


def abstract_state(plan, target, draft):
    return jax.eval_shape(
        lambda t, d: jaxspec.prefill(plan, t, d, *padded([PROMPT])), target, draft
    )


@pytest.mark.parametrize("depth", [5, 6, 7, 8, 15])
@pytest.mark.parametrize("layout", LARGEST_DEPTH)
def test_depth_table(layout, depth):
    """A1 and A3, for block_size 7."""
    target = tiny_target()
    arguments = (target, block_draft(target, layout), *padded([PROMPT]))
    run, limit = whole_run(Tree(depth=depth)), LARGEST_DEPTH[layout]
    if depth > limit:
        message = rf"depth={depth}.*block_size=7.*{layout}.*Pass depth={limit} or less"
        with pytest.raises(PlanError, match=message):
            jax.eval_shape(run, *arguments)
        with pytest.raises(PlanError, match=message):
            jax.jit(run)(*arguments)
        return
    buffers = jax.eval_shape(run, *arguments).plan.buffers
    assert buffers["round.draft_hidden"].shape[1] == 7
    assert buffers["round.proposals"].shape[1] == depth
    assert buffers["round.logits"].shape[1] == buffers["round.features"].shape[1] == depth + 1
    assert state_bits(jax.jit(run)(*arguments), 0) == bits(plain(target, PROMPT, 12))


@pytest.mark.parametrize("function", [jaxspec.step, jaxspec.decode])
@pytest.mark.parametrize(
    ("planned", "used", "message"),
    [
        (Tree(6), Tree(7), "planned for 7 verify rows.*depth is 7, not 6"),
        (Tree(5, 1, 6), Tree(5, 8, 6), "topk is 8, not 1"),
    ],
)
def test_state_of_another_plan_is_refused(function, planned, used, message):
    """A1 and B1. In the second case every array has the same shape under both plans."""
    target, draft = tiny_target(), scripted_chain([PROMPT], 6, 0, block_size=7, layout="next-token")
    small, large = (make_plan(target, draft, t, batch=1, max_context=100) for t in (planned, used))
    state = abstract_state(small, target, draft)
    with pytest.raises(PlanError, match=message):
        jax.eval_shape(lambda state: function(large, target, draft, state), state)
    with pytest.raises(PlanError, match=message):
        jax.jit(function, static_argnums=0).trace(large, target, draft, state)


def test_arrays_are_checked_against_the_plan():
    target, draft = tiny_target(), block_draft(tiny_target())
    plan = make_plan(target, draft, batch=1, max_context=100)
    state = abstract_state(plan, target, draft)

    def short(x, axis):
        return jax.ShapeDtypeStruct((*x.shape[:axis], 64, *x.shape[axis + 1 :]), x.dtype)

    for broken, message in [
        (
            state.replace(target={"kv": short(state.target["kv"], 4)}),
            r"target\.kv is .*64.*capacity",
        ),
        (state.replace(draft={}), r"draft arrays are \[\]"),
        (state.replace(tokens=short(state.tokens, 1)), r"loop\.tokens"),
        ((state, None), "Pass the State"),
    ]:
        with pytest.raises(PlanError, match=message):
            jax.eval_shape(lambda s: jaxspec.step(plan, target, draft, s), broken)
    with pytest.raises(PlanError, match=r"draft is not the plan's.*block_size is 8, not 7"):
        jaxspec.step(plan, target, block_draft(target, block_size=8), state)
    with pytest.raises(PlanError, match="None given"):
        jaxspec.step(plan, target, None, state)
    with pytest.raises(PlanError, match="target is not the plan's"):
        jaxspec.prefill(plan, tiny_target(num_hidden_layers=1), draft, *padded([PROMPT]))


def test_a_draft_that_proposes_too_few_rows_is_refused():
    """A1: reading depth + 1 rows from a shorter buffer would be clamped silently."""
    with pytest.raises(PlanError, match=r"round.proposals is int32\[1, 6\].*needs int32\[1, 7\]"):
        jax.eval_shape(
            whole_run(Tree(7)), tiny_target(), scripted_chain([PROMPT], 6, 0), *padded([PROMPT])
        )


def test_editing_a_plan_meets_the_same_checks():
    plan = make_plan(tiny_target(), block_draft(tiny_target()), batch=1, max_context=64)
    with pytest.raises(PlanError, match="depth=8"):
        dataclasses.replace(plan, depth=8, nodes=9)
    with pytest.raises(PlanError, match="nodes=4"):
        dataclasses.replace(plan, depth=7, nodes=4)


@pytest.mark.parametrize("context", [8, 128, 40_000])
@pytest.mark.parametrize("block_size", [2, 7, 16, 32])
@pytest.mark.parametrize("layout", LARGEST_DEPTH)
def test_defaults_come_from_the_checkpoint(layout, block_size, context, monkeypatch):
    """A2."""
    target = tiny_target(weights="abstract", max_position_embeddings=40_000)
    draft = block_draft(target, layout, block_size, weights="abstract")
    limit = min(block_size - (layout == "in-place"), 31)
    options = {"batch": 1, "max_context": context}
    assert make_plan(target, draft, Tree(), **options).depth == limit
    for on_cpu, depth in ((True, min(limit, 3)), (False, limit)):
        monkeypatch.setattr(devices, "on_cpu", lambda on_cpu=on_cpu: on_cpu)
        default = make_plan(target, draft, **options)
        assert (default.depth, default.topk) == (depth, 1 if on_cpu else 4)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"depth": -1}, "depth=-1"),
        ({"depth": 2.5}, "depth=2.5"),
        ({"depth": True}, "depth=True"),
        ({"depth": 0}, "draft=None for plain"),
        ({"depth": 32}, "at most 31"),
        ({"depth": 10**9, "topk": 2}, "at most 31"),
        ({"topk": 0}, "topk=0"),
        ({"topk": 65}, "at most 16 candidate"),
        ({"depth": 2, "topk": 2, "nodes": 9}, "at most 7 nodes"),
        ({"depth": 3, "nodes": 8}, "chain of depth 3"),
        ({"depth": 3, "topk": 2, "nodes": 1}, "nodes=1"),
        ({"depth": 8, "topk": 8, "nodes": 1025}, "1 to 1,024"),
    ],
)
def test_nonsense_trees_are_refused(tree, message):
    """C1 and C2."""
    with pytest.raises(PlanError, match=message):
        make_plan(
            tiny_target(), ScriptedDraft([[0]], [0], []), Tree(**tree), batch=1, max_context=8
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch=0"),
        ({"batch": 4097}, "1 to 4,096"),
        ({"max_context": 257}, "target's limit of 256"),
        ({"max_context": 2**21 + 1}, "2,097,152"),
        ({"tree": Tree(depth=3)}, "needs a draft"),
        ({"tree": 3}, "is not a Tree"),
        ({"backend": "triton"}, "unknown"),
        ({"backend": "pallas"}, "cannot run here"),
        ({"memory_limit": 50_000}, r"does not fit in 50.00 kB.*target\.kv.*Lower batch=1"),
        ({"memory_limit": float("nan")}, "memory_limit=nan"),
    ],
)
def test_other_limits(options, message):
    with pytest.raises(PlanError, match=message):
        make_plan(tiny_target(), **{"batch": 1, "max_context": 64} | options)


def test_the_device_memory_is_the_default_limit():
    target = tiny_target(weights="abstract", max_position_embeddings=2**21)
    with pytest.raises(PlanError, match="does not fit"):
        make_plan(target, batch=4096, max_context=2**21)


def test_64_bit_mode_is_refused():
    with jax.enable_x64(True), pytest.raises(PlanError, match="jax_enable_x64"):
        make_plan(tiny_target(weights="abstract"), batch=1, max_context=8)


def test_a_draft_for_another_target_is_refused():
    draft = jaxspec.load_draft(tiny_target(), tiny_target())
    with pytest.raises(PlanError, match="another target: vocab_size is 32, not 64"):
        make_plan(tiny_target(weights="abstract", vocab_size=32), draft, batch=1, max_context=8)
    with pytest.raises(PlanError, match="loaded for another target: layers is 1, not 2"):
        make_plan(
            tiny_target(num_hidden_layers=1), block_draft(tiny_target()), batch=1, max_context=8
        )


def test_a_draft_with_a_shorter_context_is_refused():
    """F4."""
    target = tiny_target()
    draft = jaxspec.load_draft(tiny_target(max_position_embeddings=16), target)
    with pytest.raises(PlanError, match="draft's limit of 16"):
        make_plan(target, draft, batch=1, max_context=64)
    with pytest.raises(PlanError, match="the draft's context of 16"):
        jaxspec.generate(target, [PROMPT], draft=draft, max_new_tokens=1)
    with pytest.raises(PlanError, match="pass max_new_tokens=11 or less"):
        jaxspec.generate(target, [PROMPT[:5]], draft=draft)


def test_a_plan_is_hashable_and_prints_its_buffers():
    target = tiny_target()
    a, b = (
        make_plan(target, block_draft(target), Tree(7), batch=np.int64(2), max_context=60)
        for _ in "ab"
    )
    assert len({a, b}) == 1
    assert a.size("capacity") == 128  # 60 positions, and 8 of headroom
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in str(a).splitlines() if line}
    assert lines["round.logits"] == "float32[2, 8, 64] 4.10 kB batch * nodes * vocab"
    assert lines["headroom"] == "8 max(path, block_size)"
    assert {name for name, buffer in a.buffers.items() if buffer.bytes} <= lines.keys()


def test_the_plan_counts_what_drafts_hold():
    target = tiny_hybrid(dtype="float32")

    def shapes(draft, tree):
        plan = make_plan(target, draft, tree, batch=2, max_context=60)
        return {name: b.shape for name, b in plan.buffers.items() if b.bytes}

    chain = shapes(block_draft(target, num_target_layers=3), Tree(5))
    assert chain["round.block_logits"] == chain["round.proposal_logits"] == (2, 5, 64)
    tree = shapes(jaxspec.load_draft(target, target), Tree(3, 2, 6))
    assert tree["draft_scratch.replay"] == tree["round.replay"]
    assert not tree.keys() & {"round.block_logits", "round.proposal_logits"}


def test_logits_of_the_wrong_shape_are_refused_under_the_rejection_rule():
    class OneColumn(ScriptedDraft):
        def propose(self, *arguments):
            proposal, state = super().propose(*arguments)
            return proposal._replace(logits=np.zeros((1, 2, 1), np.float32)), state

    target, draft = tiny_target(), OneColumn([PROMPT], [0, 1], [], chain=True)
    plan = make_plan(target, draft, Tree(2), batch=1, max_context=64)

    def run():
        sampling = jaxspec.Sampling(rule="rejection")
        state = jaxspec.prefill(plan, target, draft, *padded([PROMPT]), sampling=sampling)
        return jaxspec.step(plan, target, draft, state)

    with pytest.raises(PlanError, match=r"round.proposal_logits is float32\[1, 2, 1\]"):
        jax.eval_shape(run)
