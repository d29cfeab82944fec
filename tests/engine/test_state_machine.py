"""Requests come, go, are evicted and meet new weights at random, on a pool that is too small for them.

The references are solo runs of the functional core, whose cache is dense and has no host behind it.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec import Sampling, Tree, make_plan
from jaxspec.cache_plan import NULL_PAGE
from jaxspec.engine import scheduler as scheduling
from jaxspec.engine.calls import start_scheduler
from jaxspec.engine.models import Models
from jaxspec.engine.plans import PoolOptions, paged_plan
from jaxspec.engine.request import Request
from jaxspec.engine.sequence import Sequence
from jaxspec.protocols import BufferSpec, DraftSpec, Proposal
from tests.support import (
    any_draft,
    bits,
    exhaustive,
    long_passes,
    packing,
    padded,
    prompt,
    slow,
    state_bits,
    tiny_hybrid,
    tiny_target,
)

CONTEXT, SLOTS = 256, 4
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


class Checksum(nnx.Module):
    """A user's draft whose proposals show every call that it has had for its sequence."""

    spec = DraftSpec("checksum", 2, state=(BufferSpec("sum", ("batch",), "int32"),))

    def propose(self, plan, target, state, context):
        return Proposal((state["sum"][:, None] + jnp.arange(2)[None]) % 64), {
            "sum": state["sum"] + 1
        }

    def commit(self, plan, target, state, rows):
        real = jnp.arange(rows.tokens.shape[1])[None] < rows.count[:, None]
        return {
            "sum": state["sum"]
            .at[rows.sequences]
            .add((rows.tokens * real).sum(1) + 7 * rows.ends_prompt)
        }


def solo(target, draft, tree, settings):
    plan = make_plan(target, draft, tree, batch=1, max_context=CONTEXT, trace=draft is not None)
    options = {"sampling": settings.sampling or Sampling(temperature=0), "seed": settings.seed}
    state = jaxspec.prefill(
        plan, target, draft, *padded([settings.prompt]), stop_ids=settings.stop_ids, **options
    )
    return jaxspec.decode(plan, target, draft, state, settings.budget).to_host()


def random_request(rng, target, draft):
    """Its prompt is a cut of one of three texts, often at the end of a page, perhaps with its own ending."""
    ids = prompt(200, seed=rng.integers(3))[
        : rng.choice([5, 5, 30, 63, 64, 128, 128, 130, 192, 200])
    ]
    ids += rng.integers(64, size=rng.choice([0, 0, 1, 20])).tolist()
    sampling = Sampling(
        temperature=rng.random() * 2, top_k=int(rng.choice([0, 9])), frequency_penalty=0.1
    )
    options = {
        "max_new_tokens": int(
            rng.choice([1, 9, 70, CONTEXT, CONTEXT]).clip(max=CONTEXT - len(ids))
        ),
        "sampling": [None, sampling][rng.integers(2)],
        "seed": int(rng.integers(99)),
        "stop_ids": rng.integers(64, size=rng.choice([0, 0, 1])).tolist(),
        "n": [None, None, 3][rng.integers(3)],
    }
    if (
        rng.random() < 0.15
    ):  # four short samples that outgrow the pool together, and so are preempted
        ids, options = ids[:30], options | {"n": 4, "max_new_tokens": 200, "stop_ids": ()}
    return Request(target, draft, [ids], **options)


def assert_pages_add_up(replica):
    cache = replica.cache
    for index, pool in enumerate(cache.pools):
        held = collections.Counter(
            page for page in cache.tables[:, index].ravel() if page != NULL_PAGE
        )
        assert held == {page: count for page, count in enumerate(pool._holders) if count}
        assert pool.free == pool.size - len(held)
        for sequence, slot in replica.running.items():  # no round may write to a shared page
            written = cache.tables[slot, index, len(sequence.prompt) // 64 :]
            assert all(held[page] == 1 for page in written if page != NULL_PAGE)
    assert cache.snapshots.free == cache.snapshots.size


@pytest.mark.parametrize(
    ("family", "changes", "kind", "tree"),
    [
        slow(tiny_target, SLIDING, "eagle3", Tree(3, 2, 6)),
        exhaustive(tiny_hybrid, {}, "model", Tree(2)),
        exhaustive(tiny_target, {}, "own", Tree(2)),
    ],
    ids=["dense", "hybrid", "own draft"],
)
def test_every_result_equals_its_solo_run_and_no_page_leaks(
    monkeypatch, family, changes, kind, tree
):
    """K1 to K5."""
    rng, first = np.random.default_rng(0), family(**changes)
    draft = Checksum() if kind == "own" else any_draft(kind, first)
    targets = [first, jax.tree.map(lambda x: x[::-1], first)]
    dense = make_plan(first, draft, tree, batch=SLOTS, max_context=CONTEXT, trace=True)
    plan = paged_plan(dense, PoolOptions(True, False, 3, cache_tokens=7 * 64), 0, 1e12)
    plan = packing(plan, first.spec.packs_chunks)
    long_passes(monkeypatch)
    scheduler, wait = start_scheduler(plan, Models(first, draft), ["shared"], interactive=True)
    wait()
    pace = np.random.default_rng(1)
    monkeypatch.setattr(
        scheduling, "_steps", lambda _, __, most: int(pace.integers(1, min(most, 5) + 1))
    )
    (replica,), submitted, swapped = scheduler.replicas, [], set()

    def step():
        scheduler.step()
        assert_pages_add_up(replica)
        swapped.update(replica.swapped)

    for action in rng.choice(
        ["submit", "cancel", "step", "update"], 1500, p=[0.04, 0.012, 0.944, 0.004]
    ):
        live = [sequence for sequence, _ in submitted if sequence.completion is None]
        if action == "submit":
            for settings in random_request(rng, first, draft).settings(plan, trace=True):
                scheduler.add(sequence := Sequence(settings, None, plan.depth))
                submitted.append((sequence, targets[0]))
        elif action == "cancel" and live:
            scheduler.cancel(live[rng.integers(min(len(live), SLOTS + 1))])
        elif action == "update":
            while not scheduler.is_idle:
                step()
            targets.reverse()
            scheduler.set_weights(jax.tree.leaves(targets[0]))
        step()
    while not scheduler.is_idle:
        step()
    assert all(pool.free == pool.size for pool in replica.cache.pools)
    assert sorted(replica.free_slots) == list(range(SLOTS))

    for sequence, target in submitted:
        ours, count = sequence.completion, len(sequence.tokens)
        tokens, logprobs, reason = state_bits(solo(target, None, None, sequence.settings), 0)
        cancelled = ours.finish_reason == "cancelled"
        assert bits(ours) == (
            (tokens[:count], logprobs[:count], "cancelled")
            if cancelled
            else (tokens, logprobs, reason)
        )
        trees = solo(target, draft, tree, sequence.settings).traced_tokens[0, : ours.num_rounds]
        assert [round.tokens for round in ours.rounds] == [x[x >= 0].tolist() for x in trees]

    completions = [sequence.completion for sequence, _ in submitted]
    assert {c.finish_reason for c in completions} == {"stop", "length", "cancelled"}
    hits = {(c.cached_tokens >= 64, c.cached_tokens % 64 > 0) for c in completions}
    assert len(hits) == 4  # with and without whole pages, and with and without a copied last one
    assert sum(sequence.completion.finish_reason != "cancelled" for sequence in swapped) >= 3
    assert len({id(target) for _, target in submitted}) == 2
