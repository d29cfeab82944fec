"""Replaying the golden rounds, and looking inside a draft while it proposes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec
from jaxspec.decoding.loop import context_of
from jaxspec.decoding.trees import build_tree
from jaxspec.drafts.search import Frontier
from jaxspec.layers.linear import linear
from jaxspec.protocols import Nodes, Proposal
from tests.support import GOLDEN, expected, golden_target, padded


def start(draft, case):
    depth = len(expected(case)["round0.proposed"])
    plan = jaxspec.make_plan(golden_target(), draft, jaxspec.Tree(depth), batch=1, max_context=48)
    inputs = padded([expected(case)["prompt_ids"]])
    return plan, jaxspec.prefill(plan, golden_target(), draft, *inputs, stop_ids=())


def walk(context, expand, memory, scratch, tokens):
    """Each level's children along a given chain."""
    memory = None if memory is None else memory[:, None]
    inputs, levels = jnp.concatenate([context.anchors[:, None], tokens], axis=1), []
    for level in range(tokens.shape[1]):
        ancestor_slots = 2 * jnp.minimum(jnp.arange(tokens.shape[1]), level)[None, None]
        frontier = Frontier(jnp.int32(level), inputs[:, level : level + 1], ancestor_slots, memory)
        children, scratch = expand(frontier, scratch)
        memory = children.memory
        levels.append(children)
    return levels


def proposed_tree(plan, target, draft, state):
    """The live tokens and parents that a draft proposes under `plan`, from any state's caches."""

    @jax.jit
    def propose(target, draft, state):
        context, scratch = context_of(state), plan.allocate("draft")
        arrays = {
            k: x if x.shape == scratch[k].shape else scratch[k] for k, x in state.draft.items()
        }
        return build_tree(plan, context.anchors, draft.propose(plan, target, arrays, context)[0])

    tree = jax.device_get(propose(target, draft, state))
    return tree.tokens[tree.live].tolist(), [-1, *tree.parents[tree.live][1:].tolist()]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _observe_and_step(observe, plan, target, draft, state):
    after, info = jaxspec.step(plan, target, draft, state)
    tree = build_tree(plan, info.tokens[:, 0], Proposal(info.tokens[:, 1:]))
    nodes = Nodes(tree.tokens, state.lengths, tree.depth, tree.path)
    verified, _ = target.verify(plan.kernels, state.target, nodes, plan.taps)
    seen = observe(plan, target, draft, state, info.tokens[:, 1:]) | {
        "anchor_pos": state.lengths,
        "anchor_id": info.tokens[:, 0],
        "proposed": info.tokens[0, 1:],
        "verify_logits": linear(plan.kernels, verified.hidden, target.head)[0],
        "num_accepted": info.accepted,
    }
    return after, seen, verified.features[0]


def assert_rounds_match(case, observe):
    target, golden = golden_target(), expected(case)
    draft = jaxspec.load_draft(GOLDEN / case, target)
    plan, state = start(draft, case)
    assert plan.depth == draft.spec.default_depth or case == "safeailab-eagle3"
    for round in range(3):
        state, seen, features = jax.device_get(
            _observe_and_step(observe, plan, target, draft, state)
        )
        wanted = {k[7:]: v for k, v in golden.items() if k.startswith(f"round{round}.")}
        assert seen.keys() == wanted.keys() - {"features", "kept_lengths"}
        for name, value in seen.items():
            np.testing.assert_allclose(value, wanted[name], atol=1e-4, rtol=0, err_msg=name)
        if round < 2:
            kept = golden[f"round{round + 1}.features"]
            np.testing.assert_allclose(features[: len(kept)], kept, atol=1e-4, rtol=0)
    assert state.tokens[0, : state.lengths[0] + 1].tolist() == golden["output_ids"].tolist()
