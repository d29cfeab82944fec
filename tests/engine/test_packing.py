"""Several chunks in one pass, against the same chunks prefilled one at a time."""

import dataclasses

import jax.numpy as jnp
import pytest
from flax import nnx

from jaxspec import Sampling, Tree, make_plan
from jaxspec.engine.calls import Call
from jaxspec.engine.packing import pass_sizes
from jaxspec.engine.plans import PoolOptions, paged_plan
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.plan import Plan
from jaxspec.runtime import devices
from tests.engine.test_state_machine import SLIDING, Checksum
from tests.support import (
    any_draft,
    exhaustive,
    long_passes,
    mesh,
    packing,
    prompt,
    slow,
    tiny_hybrid,
    tiny_target,
)
from tests.targets.families import tiny_family

SHARED = prompt(128, seed=1)
PROMPTS = [
    *map(prompt, (1, 17, 16)),
    SHARED + prompt(3),
    SHARED + prompt(5),
    prompt(250, seed=2),
    prompt(64, seed=3),
    *(prompt(length, seed=4) for length in (57, *range(1, 12))),
]


def completions(request, tree, packs):
    call = Call.of(request, request.plan(len(request.prompts), tree, trace=True))
    call._plan = packing(call._plan, packs)
    return [dataclasses.asdict(c) | {"timings": None} for c in call.run()]


@pytest.fixture
def passes(monkeypatch):
    """The lengths of the chunks in each pass. The XLA backend gets long passes too."""
    lengths, original = [], Runner.prefill_packed

    def record(runner, rows, chunks):
        lengths.append([len(job.tokens) for job, _ in chunks])
        return original(runner, rows, chunks)

    monkeypatch.setattr(Runner, "prefill_packed", record)
    monkeypatch.setattr("jaxspec.cache_plan.MAX_FINISHED", 6)
    long_passes(monkeypatch)
    return lengths


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        slow(lambda: tiny_target(**SLIDING), "own"),
        exhaustive(tiny_target, "eagle3"),
        exhaustive(tiny_target, "dspark"),
        exhaustive(tiny_target, "model"),
        exhaustive(lambda: tiny_family("gpt_oss"), "ngram"),
        exhaustive(lambda: tiny_family("gemma4_moe"), "ngram"),
    ],
)
def test_packing_changes_no_bit_and_no_proposal(passes, model, kind):
    target = model()
    draft = Checksum() if kind == "own" else any_draft(kind, target)
    banned = Sampling(logit_bias=dict.fromkeys(range(1, 64), -100.0))  # needs a call of its own
    samplings = [Sampling(), banned, *[Sampling()] * (len(PROMPTS) - 2)]
    request = Request(target, draft, PROMPTS, 6, samplings, stop_ids=())
    assert completions(request, Tree(2), True) == completions(request, Tree(2), False)
    long = [[1, 17, 16, 64, 64, 3, 5], [64, 64, 64, 58], [64, 57, *range(1, 9)]]
    assert passes == [*long, [9, 10, 11]]


@pytest.mark.slow
def test_a_prompt_that_fails_harms_no_other_in_its_pass(passes):
    target, poison = nnx.clone(tiny_target()), 63
    target.embed_tokens[...] = target.embedding.at[poison].set(jnp.nan)
    request = Request(target, None, [[1, 2], [poison] * 9, [3] * 8, [4, poison]], 3, stop_ids=())
    packed = completions(request, None, True)
    assert [c["finish_reason"] for c in packed] == ["length", "error"] * 2
    assert passes == [[2, 9, 8, 2]]
    assert packed == completions(request, None, False)


def test_an_accelerator_packs_where_the_target_allows(monkeypatch):
    def packs(target):
        dense = make_plan(target, batch=2, max_context=200)
        return paged_plan(dense, PoolOptions(False, False, 1), 0, 1e12).cache.packs_chunks

    target, sharded = (tiny_target(weights="abstract", mesh=x) for x in (None, mesh(1, 2)))
    assert not packs(target)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert packs(target)
    assert not any([packs(sharded), packs(tiny_hybrid(weights="abstract"))])


@pytest.mark.parametrize(
    ("batch", "lengths", "backend", "sizes"),
    [
        (1, [192], "pallas", []),
        (1, [193], "pallas", [256]),
        (2, [90, 90], "pallas", [64]),
        (2, None, "pallas", [64, 256]),
        (2, None, "xla", [64]),
    ],
)
def test_only_passes_that_can_be_filled_are_compiled(monkeypatch, batch, lengths, backend, sizes):
    dense = make_plan(tiny_target(weights="abstract"), batch=batch, max_context=200)
    plan = packing(paged_plan(dense, PoolOptions(False, False, 1), 0, 1e12))
    monkeypatch.setattr(Plan, "backend", backend)
    assert pass_sizes(plan, lengths) == sizes
