"""`CustomTarget`: its results, its bits, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import jaxspec
import pallas_kernels
from jaxspec import CustomTarget, PlanError, Recipe, Sampling, Tree, nn
from jaxspec.bench.timing import mean_accepted_length
from jaxspec.training.data.corpus import Corpus, read_texts
from tests.kernels.conftest import checked_pallas, needs_kernels
from tests.kernels.test_models import lowered_for_cuda
from tests.support import (
    VOCAB,
    ScriptedDraft,
    bits,
    checked_decode,
    exhaustive,
    mesh,
    plain,
    prompt,
    scripted_chain,
    slow,
    state_bits,
)
from tests.targets.custom_models import CONTEXT, EXAMPLE, Gpt2, gpt2_tensors, llama_pair, tiny_gpt2
from tests.test_examples import ROOT
from tests.training.test_runs import record


def test_the_manual_shows_the_example_as_it_is():
    example = (ROOT / "examples" / "own_target.py").read_text()
    assert f"```python\n{example}```" in (ROOT / "docs" / "own-target.md").read_text()


@pytest.mark.slow
def test_a_copy_of_a_built_in_model_has_its_spec_and_its_results():
    built_in, custom = llama_pair("float32")
    for field in ("vocab_size", "layers", "cache", "records", "attention", "pass_bytes"):
        assert getattr(custom.spec, field) == getattr(built_in.spec, field)

    @jax.jit
    def read(target, tokens):
        out = target.read(pallas_kernels.XLA, tokens, (2, 0))
        return out.features, target.logits(pallas_kernels.XLA, out.hidden)

    tokens = np.array([prompt(30)])
    for ours, theirs in zip(read(custom, tokens), read(built_in, tokens), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("dtype", [exhaustive("bfloat16"), exhaustive("float32")])
def test_an_engine_with_a_tree_and_a_cached_prefix_gives_the_plain_bits(dtype):
    """The model has grouped queries, RoPE, and a sliding window in one of its layers."""
    target, ids = llama_pair(dtype)[1], prompt(100)
    reference = plain(target, ids, 40)
    draft = ScriptedDraft([ids + reference.tokens], [0, 0, 2, 2], [2, 4])
    with jaxspec.Engine(target, draft=draft, tree=Tree(2, 2, 5), batch=1) as engine:
        out = [engine.generate([ids], max_new_tokens=40)[0] for _ in range(2)]
    assert [bits(x) for x in out] == [bits(reference)] * 2
    assert [x.num_rounds for x in out] == [13, 13]
    assert out[1].cached_tokens >= 64


@pytest.mark.slow
@pytest.mark.exhaustive
def test_decoding_agrees_with_the_built_in_model():
    theirs, ours = (plain(target, prompt(100), 40) for target in llama_pair("float32"))
    assert ours.tokens == theirs.tokens
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_chain_past_the_last_learned_position_stays_in_bounds():
    target, prompts = tiny_gpt2(), [prompt(CONTEXT - 3), prompt(CONTEXT - 12)]
    references = [plain(target, ids, None) for ids in prompts]
    draft = scripted_chain([x + c.tokens for x, c in zip(prompts, references, strict=True)], 8, 8)
    plan = jaxspec.make_plan(target, draft, Tree(8), batch=2, max_context=CONTEXT)
    state = checked_decode(plan, target, draft, prompts)
    assert [state_bits(state, row) for row in range(2)] == list(map(bits, references))


def test_a_subclass_of_the_head_can_cap_the_logits():
    class Capped(nn.Linear):
        def __call__(self, x, run):
            return nn.elementwise(jnp.tanh, super().__call__(x, run))

    weight, hidden = gpt2_tensors(seed=1)["wte.weight"], np.ones((2, 1, 24), "f")
    target = CustomTarget(changed(head=Capped(weight)), max_context=CONTEXT)
    logits = jax.jit(lambda x: target.logits(pallas_kernels.XLA, x))(hidden)
    np.testing.assert_allclose(logits, np.tanh(hidden @ weight.T), atol=1e-5)


def test_no_position_is_beyond_the_context():
    run = nn.ForwardPass(pallas_kernels.XLA, jnp.array([0, 7, 8, 30]), 8, "float32", None)
    assert run.positions.tolist() == [0, 7, 7, 7]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_drafts_for_another_target_and_takes_new_weights():
    target, other, ids = tiny_gpt2(), tiny_gpt2(seed=1), prompt(9)
    options = {"max_new_tokens": 21, "sampling": Sampling(), "seed": 3}
    with jaxspec.Engine(target, draft=jaxspec.load_draft(target, target), tree=Tree(3)) as engine:
        (before,) = engine.generate([ids], **options)
        engine.update_weights(other)
        (after,) = engine.generate([ids], **options)
    assert before.accepted_length > 3 > after.accepted_length
    assert bits(before) == bits(jaxspec.generate(target, [ids], **options)[0])
    assert bits(after) == bits(jaxspec.generate(other, [ids], **options)[0])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_call_gives_differentiable_logits():
    target, ids = tiny_gpt2(), prompt(9)
    out = plain(target, ids, 5)
    text = np.array([ids + out.tokens])

    def likelihood(target):
        return jax.nn.log_softmax(target(text))[0, np.arange(8, 13), text[0, 9:]].sum()

    before, gradient = jax.jit(jax.value_and_grad(likelihood))(target)
    assert before == pytest.approx(sum(out.logprobs), abs=1e-4)
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(gradient))
    assert likelihood(jax.tree.map(lambda x, g: x + 1e-3 * g, target, gradient)) > before


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        slow("dspark", {"block_size": 4, "anchors": 8}),
        exhaustive("dflash", {"block_size": 4, "anchors": 8, "vocab_size": 48}),
        exhaustive("eagle3", {"unroll": 3}),
    ],
)
def test_a_draft_trains_for_it_and_loads_again(tmp_path, kind, shape):
    target = tiny_gpt2(attention=1 / 32)
    options = {
        "draft": kind,
        "prompts": [prompt(3, seed) for seed in range(200)],
        "recipe": Recipe(batch=16, length=32, held_out=16, learning_rate=0.01, **shape),
        "sampling": Sampling(temperature=0),
        "steps": 150,
        "progress": False,
    }
    jaxspec.train_draft(target, tmp_path, **options)
    first, *_, last = record(tmp_path)["history"]
    assert last["accepted_length"] > first["accepted_length"] + 0.5
    corpus = Corpus(tmp_path / "state" / "conversations.bin", 32, VOCAB)
    held_out, draft = read_texts(corpus, range(16)).tokens, jaxspec.load_draft(tmp_path, target)
    out = jaxspec.generate(target, held_out[:, :3], draft=draft, tree=Tree(), max_new_tokens=29)
    assert [c.tokens for c in out] == held_out[:, 3:].tolist()
    assert mean_accepted_length(out) == pytest.approx(last["accepted_length"])
    with pytest.raises(jaxspec.CheckpointError, match="target"):
        jaxspec.train_draft(tiny_gpt2(seed=1), tmp_path, **options)


@needs_kernels
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_kernels_give_a_tree_the_plain_bits_and_lower_for_cuda(capfd):
    target = tiny_gpt2(dtype="bfloat16", hidden=64, heads=1)
    assert target.spec.kernel_obstacle is None
    ids, options = prompt(62), {"backend": checked_pallas()}
    reference = plain(target, ids, 4, **options)
    assert reference.logprobs == pytest.approx(plain(target, ids, 4).logprobs, abs=0.05)
    draft = ScriptedDraft([ids + reference.tokens], [0, 0, 2, 2], [2, 4])
    out = plain(target, ids, 4, draft=draft, tree=Tree(2, 2, 5), **options)
    assert (bits(out), out.num_rounds) == (bits(reference), 1)
    assert "RACE DETECTED" not in capfd.readouterr().out
    plan = jaxspec.make_plan(target, batch=1, max_context=64, backend=pallas_kernels.pallas())
    assert "dot_general" not in lowered_for_cuda(plan, target, None)


def test_the_kernels_obstacle_is_named():
    assert "not float32" in tiny_gpt2().spec.kernel_obstacle
    assert "not 32" in tiny_gpt2(dtype="bfloat16", hidden=64).spec.kernel_obstacle


def changed(**attributes):
    model = Gpt2(gpt2_tensors(), 1, 2)
    for name, value in attributes.items():
        setattr(model, name, nnx.data(value))
    return model


def returning(function):
    class Model(Gpt2):
        def __call__(self, tokens, run):
            return function(self.embed(tokens, run))

    return Model(gpt2_tensors(), 1, 2)


def on_a_mesh():
    return jax.device_put(changed(), NamedSharding(mesh(1, 2), PartitionSpec()))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: Gpt2, {}, "Pass an instance of a flax.nnx.Module"),
        (lambda: changed(embed=None), {}, "Gpt2.embed is no jaxspec.nn.Embed"),
        (lambda: changed(head=np.ones(3)), {}, "Gpt2.head is no jaxspec.nn.Linear"),
        (lambda: changed(head=nn.Linear(np.ones((24, 64), "f"))), {}, r"shape \[vocab, hidden\]"),
        (lambda: changed(note="text"), {}, "holds 'text' as data"),
        (lambda: changed(rngs=nnx.Rngs(0)), {}, "is a random key"),
        (on_a_mesh, {}, "does not run on a mesh"),
        (lambda: returning(lambda x: x), {}, "must return a pair"),
        (lambda: returning(lambda x: (x, [x, x[0]])), {}, r"hidden state 1 with the shape \[24\]"),
        (lambda: returning(lambda x: (x, [x, x])), {}, "never calls run.attention"),
        (changed, {"max_context": 129}, "Pass max_context=128 or less"),
        (changed, {"stop_ids": [VOCAB]}, "stop_ids holds the id 64"),
        (changed, {"stop_ids": 3}, "Pass a list of token ids"),
        (changed, {"tokenizer": "gpt2"}, "is not a tokenizer"),
    ],
)
def test_a_model_of_another_form_is_refused(model, options, message):
    with pytest.raises(PlanError, match=message):
        CustomTarget(model(), **{"max_context": CONTEXT} | options)


def test_later_misuse_is_refused(tmp_path):
    target, tokens = tiny_gpt2(), np.zeros((1, 4), np.int32)
    with pytest.raises(PlanError, match="time of at most 128"):
        target(np.zeros((1, 129), np.int32))
    with pytest.raises(jaxspec.CheckpointError, match="A CustomTarget cannot be saved"):
        jaxspec.save(target, tmp_path / "saved")
    target.model.blocks[0].heads = 3
    with pytest.raises(PlanError, match="create a new CustomTarget"):
        jax.eval_shape(target, tokens)


@pytest.mark.hub
def test_the_real_gpt2_matches_transformers_and_keeps_its_bits():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name, target = "openai-community/gpt2", EXAMPLE["load_gpt2"]()
    target.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "The café opens at nine and closes at five. " * 6 + "The sky is blue because"
    out = jaxspec.generate(target, text, max_new_tokens=24)
    ids = tokenizer.encode(text)
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        logits = reference(torch.tensor([ids + out.tokens])).logits[0, len(ids) - 1 : -1]
    logprobs = logits.log_softmax(-1).numpy()
    assert out.tokens == logprobs.argmax(-1).tolist()
    assert out.text == tokenizer.decode(out.tokens)
    np.testing.assert_allclose(out.logprobs, logprobs.max(-1), atol=5e-4)
    draft = jaxspec.load_draft("ngram", target)
    drafted = jaxspec.generate(target, text, draft=draft, max_new_tokens=24)
    assert bits(drafted) == bits(out)
    assert drafted.accepted_length > 1.2
