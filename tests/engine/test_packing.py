"""Several prompts' last chunks in one pass, against the same prompts prefilled one at a time."""

import dataclasses

import jax.numpy as jnp
import pytest
from flax import nnx

from jaxspec import Sampling, Tree, make_plan
from jaxspec.engine.calls import Call
from jaxspec.engine.plans import PoolOptions, paged_plan
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.runtime import devices
from tests.engine.test_state_machine import SLIDING, Checksum
from tests.support import (
    any_draft,
    exhaustive,
    mesh,
    packing,
    prompt,
    slow,
    tiny_hybrid,
    tiny_target,
)
from tests.targets.families import tiny_family

LONG = prompt(128)
PROMPTS = [
    *map(prompt, (1, 8, 9, 17, 16)),
    LONG + prompt(3),
    LONG + prompt(5),
    prompt(64),
    prompt(57),
]
PROMPTS += [prompt(length) for length in (2, 3, 4, 5, 6, 7, 10, 11)]


def completions(request, tree, packs):
    call = Call.of(request, request.plan(len(request.prompts), tree, trace=True))
    call._plan = packing(call._plan) if packs else call._plan
    return [dataclasses.asdict(c) | {"timings": None} for c in call.run()]


@pytest.fixture
def passes(monkeypatch):
    """The lengths of the tails in each pass."""
    lengths, original = [], Runner.prefill_tails

    def record(runner, tails):
        lengths.append([len(job.tokens) for job, _ in tails])
        return original(runner, tails)

    monkeypatch.setattr(Runner, "prefill_tails", record)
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
    request = Request(target, draft, PROMPTS, 6, Sampling(), stop_ids=())
    assert completions(request, Tree(2), True) == completions(request, Tree(2), False)
    assert passes == [[1, 8, 9, 17], [16], [3, 5], [64], [57], [2, 3, 4, 5, 6, 7, 10], [11]]


def test_a_prompt_that_fails_harms_no_other_in_its_pass(passes):
    target, poison = nnx.clone(tiny_target()), 63
    target.embed_tokens[...] = target.embedding.at[poison].set(jnp.nan)
    request = Request(target, None, [[1, 2], [poison] * 9, [3] * 8, [4, poison]], 3, stop_ids=())
    packed = completions(request, None, True)
    assert [c["finish_reason"] for c in packed] == ["length", "error"] * 2
    assert passes == [[2, 9, 8, 2]]
    assert packed == completions(request, None, False)


def test_an_accelerator_packs_where_the_target_and_the_batch_allow(monkeypatch):
    def packs(target, batch=2):
        dense = make_plan(target, batch=batch, max_context=200)
        return paged_plan(dense, PoolOptions(False, False, 1), 0, 1e12).cache.packs_tails

    target, sharded = (tiny_target(weights="abstract", mesh=x) for x in (None, mesh(1, 2)))
    assert not packs(target)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert packs(target)
    assert not any([packs(target, 1), packs(sharded), packs(tiny_hybrid(weights="abstract"))])
