"""The paged cache's sizes, and the plan's two founding faults planted in its page table."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxspec import PlanError, Tree, make_plan
from jaxspec.decoding.messages import blank
from jaxspec.decoding.stretch import run_stretch
from jaxspec.engine.plans import PoolOptions, paged_plan
from jaxspec.plan import with_tree
from jaxspec.runtime import devices
from tests.support import abstract_store, block_draft, tiny_target

TARGET = tiny_target(weights="abstract", max_position_embeddings=4096)


def paged(tree, context=121, batch=2, limit=1e12):
    draft = block_draft(TARGET, weights="abstract")
    plan = make_plan(TARGET, draft, tree, batch=batch, max_context=context)
    return paged_plan(plan, PoolOptions(False, False, 1), 0, limit)


def trace(plan, store, words):
    run = functools.partial(run_stretch, plan, rule=None)
    return jax.eval_shape(run, TARGET, block_draft(TARGET, weights="abstract"), store, words)


def test_a_cache_with_headroom_for_block_size_refuses_depth_plus_one():
    """A1. With a headroom of 7, position 128 would be looked up beyond a table of two pages."""
    small, large = paged(Tree(6)), paged(Tree(7))
    assert [plan.buffers["target.kv_pages"].shape for plan in (small, large)] == [(2, 2), (2, 3)]
    with pytest.raises(PlanError, match=r"depth=7.*headroom of 8.*cache has.*headroom of 7"):
        with_tree(small, 2, Tree(7))
    with pytest.raises(PlanError, match=r"stretch_order has 4 words.*needs 5.*pools \* table"):
        trace(large, abstract_store(large), blank(small, "stretch_order")[0])


def test_a_cache_sized_for_a_small_chain_refuses_a_wide_tree_and_a_full_batch():
    """B1 and B2. The branches share their prefix's pages, so `topk` counts through the path alone."""
    chain = paged(Tree(5))
    assert with_tree(chain, 2, Tree(5, 8, 32)).size("table") == chain.size("table")
    with pytest.raises(PlanError, match=r"topk=8.*headroom of 8"):
        with_tree(chain, 2, Tree(7, 8, 32))
    with pytest.raises(PlanError, match=r"needs 7 slots.*cache has 2 slots"):
        with_tree(chain, 7, Tree(5, 8, 32))
    with pytest.raises(PlanError, match="needs 2 slots of 200 positions"):
        dataclasses.replace(chain, max_context=200)


@pytest.mark.parametrize(
    ("name", "axis"), [("target.kv", 2), ("draft.kv", 4), ("slots.loop.tokens", 0)]
)
def test_the_store_is_checked_while_a_round_is_traced(name, axis):
    plan = paged(Tree(7, 8, 32))
    store, words = abstract_store(plan), blank(plan, "stretch_order")[0]
    assert trace(plan, store, words) == store
    shape = np.array(store[name].shape) - np.eye(store[name].ndim, dtype=int)[axis]
    with pytest.raises(PlanError, match=f"{name} is .*but the plan .* needs"):
        trace(plan, store | {name: store[name].update(shape=tuple(shape))}, words)


def test_the_default_pool_is_what_the_device_has_room_for(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: True)
    roomy, tight = (paged(Tree(3), context=4096, batch=16, limit=limit) for limit in (1e12, 4e7))
    assert roomy.cache.pages == 16 * 64 > tight.cache.pages > 64
    assert 0.99e7 < tight.buffer_bytes <= 1e7
    with pytest.raises(PlanError, match="does not fit"):
        paged(Tree(3), context=4096, batch=16, limit=1e6)
