"""Gated DeltaNet targets: against transformers, and exact under speculation."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec
from jaxspec import CheckpointError, Sampling, Tree, make_plan
from jaxspec.layers.params import named_tensors
from jaxspec.training.data.generation import plan_slots, run_scripts
from pallas_kernels.mixed_precision import mixed_precision
from tests.drafts.test_eagle3 import observe
from tests.kernels.conftest import ON_HOPPER
from tests.support import (
    HYBRID,
    TINY,
    ScriptedDraft,
    bits,
    checked_decode,
    exhaustive,
    padded,
    plain,
    prompt,
    scripted_chain,
    similar_model,
    state_bits,
    tiny_hybrid,
    tiny_target,
    true_texts,
)
from tests.targets.test_transformer import assert_matches_transformers, first_chunk
from tests.training.test_data import one_request

CONFIG = json.loads(json.dumps(TINY | HYBRID))
REAL_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
REAL_HEADS |= {"hidden_size": 64, "intermediate_size": 64}  # so that Hopper runs the kernels


def transformers_hybrid(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    settings = CONFIG | {"dtype": "float32", "rope_parameters": rope | {"mrope_section": [2, 1, 1]}}
    settings["layer_types"] = sorted(HYBRID["layer_types"], reverse=True)  # its MTP copies the last
    reference = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings)
    )
    torch.manual_seed(0)
    for name, weight in reference.named_parameters():
        torch.nn.init.normal_(weight, mean=-2 * ("A_log" in name) + ("attn.norm" in name), std=0.2)
    reference.save_pretrained(folder)
    return reference.eval()


@pytest.mark.slow
def test_a_hybrid_matches_transformers(tmp_path):
    reference = transformers_hybrid(tmp_path)
    assert_matches_transformers(reference, jaxspec.load_target(tmp_path), prompt(150), 1e-4)


@pytest.mark.slow
def test_the_mtp_head_matches_transformers(tmp_path):
    transformers_hybrid(tmp_path)
    import torch
    from transformers.modeling_layers import MtpModel

    target = jaxspec.load_target(tmp_path)
    head = {
        n: np.asarray(x)
        for n, x in named_tensors(jaxspec.load_draft("mtp", target, weights="random"))
    }
    tensors = load_file(tmp_path / "model.safetensors") | head
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "all.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "all.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    reference = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tmp_path)
    reference.config.num_mtp_layers, reference.config.mtp_layer_types = 1, ["full_attention"]
    oracle, draft, ids = (
        MtpModel.from_pretrained(reference),
        jaxspec.load_draft("mtp", target),
        prompt(70),
    )

    plan, chain = make_plan(target, draft, Tree(3), batch=1, max_context=128), [5, 6, 7]
    state = jaxspec.prefill(plan, target, draft, *padded([ids]))
    state, _ = jaxspec.step(plan, target, draft, state)
    seen = jax.jit(observe, static_argnums=0)(plan, target, draft, state, np.array([chain]))
    text = state.tokens[0, : state.lengths[0] + 1].tolist()
    with torch.no_grad():
        hidden = reference.model(torch.tensor([text[:-1]])).last_hidden_state
        for level, token in enumerate(chain):
            positions = torch.arange(len(text) - 1)[None]
            out = oracle.forward_layer(
                0, hidden, positions, None, input_ids=torch.tensor([text[1:]])
            )
            np.testing.assert_allclose(
                seen["logits"][level], reference.lm_head(out[0, -1]), atol=1e-4
            )
            hidden, text = torch.cat([hidden, out[:, -1:]], dim=1), [*text, token]


@functools.partial(jax.jit, static_argnums=0, compiler_options=jaxspec.compiler_options())
def decoded(plan, target, draft, tokens, lengths, count):
    state = jaxspec.prefill(plan, target, draft, tokens, lengths, stop_ids=())
    return jaxspec.decode(plan, target, draft, state, count)


def assert_plain_states(target, draft, tree, prompts, count):
    """Each row's output and both its states, against plain decoding of its prompt alone."""
    plan = make_plan(target, draft, tree, batch=len(prompts), max_context=128)
    if ON_HOPPER and plan.backend != "pallas":
        pytest.skip("on a GPU, only the kernels promise equal bits")
    tokens, lengths = padded([*prompts, [0] * 100])
    state = decoded(plan, target, draft, tokens[:-1], lengths[:-1], count)
    for row in range(len(prompts)):
        solo = make_plan(target, batch=1, max_context=128)
        reference = decoded(solo, target, None, tokens[row, None], lengths[row, None], count)
        assert state_bits(state, row) == state_bits(reference, 0)
        for name in ("recurrent", "window"):
            np.testing.assert_array_equal(state.target[name][row], reference.target[name][0])
    return state


def plain_texts(target, prompts, count):
    solo = make_plan(target, batch=1, max_context=128)
    tokens, lengths = padded([*prompts, [0] * 100])
    states = (
        decoded(solo, target, None, tokens[i, None], lengths[i, None], count)
        for i in range(len(prompts))
    )
    return [ids + state_bits(state, 0)[0] for ids, state in zip(prompts, states, strict=True)]


@pytest.mark.parametrize(
    "changes", [{}, exhaustive({"dtype": "float32"}), exhaustive(REAL_HEADS)], ids=str
)
@pytest.mark.slow
def test_rejection_at_every_position_leaves_the_plain_states(changes):
    """G1. The budget also cuts the last paths short."""
    target, prompts = tiny_hybrid(**changes), [prompt(n) for n in (1, 2, 3, 63, 64, 65, 9, 20)]
    draft = scripted_chain(plain_texts(target, prompts, 40), 7, list(range(8)))
    state = assert_plain_states(target, draft, Tree(7), prompts, 20)
    assert state.rounds.tolist() == [-(-19 // (right + 1)) for right in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, exhaustive(REAL_HEADS)], ids=str)
def test_every_path_through_a_tree_leaves_the_plain_states(changes):
    """G1. Some nodes follow their parent directly, and some a sibling's subtree."""
    parents, ways = [0, 0, 2, 1, 1, 3, 6, 4, 7, 2], [[]]
    for node, parent in enumerate(parents, 1):
        ways.append([*ways[parent], node])
    target, prompts = tiny_hybrid(**changes), [prompt(2 + 7 * row) for row in range(11)]
    draft = ScriptedDraft(plain_texts(target, prompts, 28), parents, ways)
    state = assert_plain_states(target, draft, Tree(5, 2, 11), prompts, 14)
    assert state.rounds.tolist() == [-(-13 // (len(way) + 1)) for way in ways]


@pytest.mark.slow
@pytest.mark.parametrize("tree", [exhaustive(Tree(4)), Tree(3, 2, 8)], ids=str)
def test_a_hybrid_that_drafts_for_itself_is_always_right(tree):
    """A wrong state in the draft would leave the text right, and show only here."""
    target, prompts = tiny_hybrid(dtype="float32"), [prompt(n) for n in (1, 64, 65, 30)]
    out = jaxspec.generate(
        target,
        prompts,
        draft=jaxspec.load_draft(target, target),
        tree=tree,
        max_new_tokens=21,
        trace=True,
    )
    for completion in out:
        if tree.topk == 1:
            assert completion.accepted_length == 5
        known = 1
        for round in completion.rounds:  # the anchor's best child is the target's next token
            assert round.tokens[1] == completion.tokens[known]
            known += round.accepted + 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", exhaustive("model")])
def test_sampled_trees_give_the_plain_tokens(kind):
    target, prompts = tiny_hybrid(), [prompt(70), prompt(3)]
    draft = jaxspec.load_draft(
        "mtp" if kind == "mtp" else similar_model(target), target, weights="random"
    )
    options = {"sampling": Sampling(temperature=0.8), "seed": 3}
    out = jaxspec.generate(
        target, prompts, draft=draft, tree=Tree(3, 3, 12), max_new_tokens=40, **options
    )
    assert [bits(c) for c in out] == [bits(plain(target, ids, 40, **options)) for ids in prompts]
    assert out[0].accepted_length > 1


@pytest.mark.slow
def test_no_index_leaves_its_buffer_at_the_context_limit():
    target, prompts = tiny_hybrid(), [prompt(1), prompt(58)]
    draft = scripted_chain(true_texts(target, prompts, 60), 3, [3, 1])
    state = checked_decode(
        make_plan(target, draft, Tree(3), batch=2, max_context=60), target, draft, prompts
    )
    assert [state_bits(state, row)[0] for row in (0, 1)] == [
        plain(target, p, 60 - len(p)).tokens for p in prompts
    ]


@pytest.mark.slow
def test_training_reads_and_writes_what_decoding_does():
    target, ids = tiny_hybrid(dtype="float32"), np.array([prompt(60, seed) for seed in (0, 1)])
    read = jax.jit(
        lambda target: target.read(mixed_precision("float32"), jnp.asarray(ids), (1, 3))
    )(target)
    decoding = first_chunk(make_plan(target, batch=1, max_context=64), target, ids[1], (1, 3))
    np.testing.assert_allclose(read.features[1], decoding[1], atol=1e-4)
    prompts = [prompt(5), prompt(9)]  # the second takes over the first's slot
    scripts = iter([one_request(np.array(p), 20, 0, 0) for p in prompts])
    stretches = run_scripts(plan_slots(target, 20, 1, "auto"), target, Sampling(), scripts)
    texts = [text.tolist() for results, _ in stretches for text in results]
    assert texts == [p + plain(target, p, 20 - len(p)).tokens for p in prompts]


@pytest.mark.slow
def test_the_plan_counts_the_replays_scratch():
    shape = REAL_HEADS | {"linear_num_value_heads": 32, "head_dim": 16}
    target = jaxspec.load_target(CONFIG | shape, weights="abstract")
    draft = jaxspec.load_draft("ngram", target)
    plan = make_plan(target, draft, Tree(3), batch=8, max_context=60)
    state = jax.eval_shape(lambda t: jaxspec.prefill(plan, t, draft, *padded([[1]] * 8)), target)
    loop = jax.jit(functools.partial(jaxspec.decode, plan), donate_argnums=2)
    memory = loop.lower(target, draft, state).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.alias_size_in_bytes < 1.1 * plan.buffer_bytes


def test_the_records_and_states_are_buffers_of_the_plan():
    target = tiny_hybrid()
    plan = make_plan(target, jaxspec.load_draft("ngram", target), Tree(5), batch=3, max_context=64)
    assert plan.buffers["target.recurrent"][:2] == ((3, 2, 6, 12, 8), "float32")
    assert plan.buffers["records.values"][:2] == ((3, 6, 2, 6, 8), "float32")
    assert plan.buffers["target.kv"].shape[0] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate=false"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"layer_types": ["linear_attention"] * 3}, "some of each"),
        ({"linear_num_key_heads": 4}, "must divide"),
        ({"partial_rotary_factor": 0.2}, "turn 3 of 16"),
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"model_type": "qwen3_5"}, "text_config is missing"),
    ],
)
def test_what_is_not_supported_is_refused(changes, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(CONFIG | changes, weights="abstract")


def test_a_checkpoint_without_an_mtp_head_says_so(tmp_path):
    saved = jaxspec.load_target(jaxspec.save(tiny_hybrid(), tmp_path / "target"))
    declared = jaxspec.load_target(CONFIG | {"mtp_num_hidden_layers": 0}, weights="abstract")
    for target in (tiny_target(), saved, declared):
        with pytest.raises(CheckpointError, match="no MTP head"):
            jaxspec.load_draft("mtp", target)
    head = jaxspec.load_draft("mtp", saved, weights="random")
    loaded = jaxspec.load_draft(jaxspec.save(head, tmp_path / "head"), saved)
    jax.tree.map(np.testing.assert_array_equal, loaded, head)
