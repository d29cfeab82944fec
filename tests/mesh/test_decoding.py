"""On a mesh, a draft changes no bit, and the mesh itself changes only roundings."""

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import Sampling, Tree
from jaxspec.layers.params import named_tensors, with_tensors
from tests.loading.releases import write_release
from tests.mesh.test_weights import DIVISIBLE
from tests.support import (
    GOLDEN,
    any_draft,
    bits,
    exhaustive,
    mesh,
    padded,
    plain,
    prompt,
    state_bits,
    tiny_hybrid,
    tiny_target,
)
from tests.test_examples import bigram_draft

pytestmark = pytest.mark.slow

PROMPTS = [prompt(length) for length in (5, 70, 12, 1, 33)]
OPTIONS = {"max_new_tokens": 24, "stop_ids": ()}
FOUR_WAYS = {"num_attention_heads": 8, "num_key_value_heads": 4}


def generate(target, prompts=PROMPTS, **options):
    return jaxspec.generate(target, prompts, **OPTIONS | options)


@pytest.mark.parametrize(
    ("family", "shape", "changes"),
    [
        exhaustive(tiny_target, (2, 2), {}),
        (tiny_hybrid, (2, 2), {}),
        exhaustive(tiny_target, (1, 4), FOUR_WAYS),
    ],
)
def test_a_tree_with_refilled_slots_gives_the_plain_bits(family, shape, changes):
    target = family(mesh=mesh(*shape), **changes)
    out = generate(target, draft=any_draft("model", target), tree=Tree(3, 2, 8), batch=4)
    assert [bits(c) for c in out] == [bits(plain(target, ids, 24)) for ids in PROMPTS]
    assert min(c.accepted_length for c in out) > 1.3


def test_an_engine_shares_swaps_and_takes_new_weights_on_a_mesh():
    target = tiny_hybrid(mesh=mesh(2, 2))
    prompts = [prompt(70) + prompt(40, seed) for seed in range(6)]
    with jaxspec.Engine(target, batch=4, max_context=192, cache_tokens=2 * 256) as engine:
        out = engine.generate(prompts, max_new_tokens=80, stop_ids=())
        assert [bits(c) for c in out] == [bits(plain(target, ids, 80)) for ids in prompts]
        assert max(c.cached_tokens for c in out) == 64
        assert engine.score(prompts[:1], [out[0].tokens])[0].logprobs == out[0].logprobs
        name = "model.layers.1.self_attn.k_proj.weight"
        changed = {name: np.asarray(dict(named_tensors(target))[name])[::-1]}
        engine.update_weights(changed)
        wanted = plain(with_tensors(target, changed), prompts[0], 80)
        assert bits(engine.submit(prompts[0], max_new_tokens=80, stop_ids=()).result()) == bits(
            wanted
        )
        assert bits(wanted) != bits(out[0])


def test_sampled_and_streamed_output_is_the_plain_one():
    target = tiny_target(mesh=mesh(2, 2))
    options = {"sampling": Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.2), "seed": 5}
    options |= {"max_new_tokens": 24, "stop_ids": (7,)}
    streamed = [[] for _ in PROMPTS]
    draft = any_draft("model", target)
    for piece in jaxspec.stream(target, PROMPTS, draft=draft, batch=2, **options):
        streamed[piece.index] += piece.tokens
    assert streamed == [c.tokens for c in generate(target, **options)]
    assert len({len(tokens) for tokens in streamed}) > 1


@pytest.mark.parametrize(
    "case",
    [
        "deepspec-dspark-rnn",
        exhaustive("speculators-dflash"),
        exhaustive("zlab-dflash2"),
        exhaustive("speculators-eagle3"),
    ],
)
def test_a_divided_draft_proposes_what_a_whole_one_does(case):
    def run(mesh):
        target = jaxspec.load_target(GOLDEN / "target", mesh=mesh)
        draft = jaxspec.load_draft(GOLDEN / case, target)
        return plain(target, prompt(20), 6, draft=draft, tree=Tree(3, 2, 6), trace=True)

    whole, divided = run(None), run(mesh(2, 2))
    assert [(r.tokens, r.parents) for r in divided.rounds] == [
        (r.tokens, r.parents) for r in whole.rounds
    ]
    assert divided.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


@pytest.mark.exhaustive
def test_a_quantised_hybrid_and_its_mtp_head_agree_with_whole_ones(tmp_path):
    folder = write_release(tmp_path, DIVISIBLE, mtp=True)

    def run(mesh):
        target = jaxspec.load_target(folder, "float32", mesh=mesh)
        draft = jaxspec.load_draft("mtp", target)
        return plain(target, prompt(70), 8, draft=draft, tree=Tree(2), trace=True)

    whole, divided = run(None), run(mesh(1, 2))
    assert [r.tokens for r in divided.rounds] == [r.tokens for r in whole.rounds]
    assert divided.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_biases_and_a_tied_head_are_divided_too():
    changes = {"model_type": "llama", "dtype": "float32", "tie_word_embeddings": True}
    changes |= {"attention_bias": True, "mlp_bias": True}
    whole, divided = (
        plain(tiny_target(mesh=m, **changes), prompt(9), 8) for m in (None, mesh(1, 2))
    )
    assert divided.tokens == whole.tokens
    assert divided.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_the_core_runs_under_the_users_jit_with_a_draft_of_their_own():
    """The state passes from one program to the next, with the user's mesh set and without."""
    devices = mesh(2, 2)
    target, draft = tiny_target(mesh=devices), bigram_draft()
    plan = jaxspec.make_plan(target, draft, batch=2, max_context=256)
    wanted = [bits(plain(target, ids, n)) for ids, n in zip(PROMPTS, (24, 9), strict=False)]

    state = jaxspec.prefill(plan, target, draft, *padded(PROMPTS[:2]), stop_ids=())
    state, _ = jaxspec.step(plan, target, draft, state)
    with jax.set_mesh(devices):
        decode, first = jax.jit(jaxspec.decode, static_argnums=0), state
        for axis in (None, "model"):
            budgets = jax.device_put(np.array([24, 9]), jax.P(axis))
            state = decode(plan, target, draft, first, budgets)
            assert [state_bits(state, row) for row in range(2)] == wanted
        assert bits(plain(target, PROMPTS[0], 24, draft=draft)) == wanted[0]
    cache = state.target["kv"]
    assert {shard.data.nbytes for shard in cache.addressable_shards} == {cache.nbytes // 4}
    with jax.set_mesh(mesh(1, 2)), pytest.raises(jaxspec.PlanError, match="Set the target's mesh"):
        plain(target, PROMPTS[0], 2, tree=Tree(1), draft=draft)  # which has not been compiled yet


def test_a_target_without_a_mesh_ignores_the_one_that_is_set():
    target, options = tiny_target(num_hidden_layers=1), OPTIONS | {"batch": 2}
    with jax.set_mesh(mesh(2, 1)):
        inside = jaxspec.generate(target, PROMPTS, **options)
    assert jaxspec.generate(target, PROMPTS, **options) == inside


@pytest.mark.exhaustive
def test_a_sweep_takes_the_smallest_batch_that_the_mesh_allows():
    target = tiny_target(mesh=mesh(2, 2))
    (record,) = jaxspec.sweep(target, bigram_draft(), PROMPTS[:1], [Tree()], max_new_tokens=8)
    assert record["batch"] == 2
