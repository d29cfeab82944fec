"""Gemma 4's assistant: its proposals against transformers, and in an engine's paged cache."""

import pytest

import jaxspec
from jaxspec import CheckpointError, Tree
from tests.loading.test_quantised_drafts import stored
from tests.support import bits, exhaustive, mesh, plain, prompt, slow, tiny_target
from tests.targets.families import config_of, tiny_family
from tests.targets.test_transformer import NO_IDS

LAYERS = {"num_hidden_layers": 4, "layer_types": ("sliding_attention", "full_attention") * 2}
OWN = {"hidden_size": 16, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 0} | NO_IDS


def assistant_config(text=(), **changes):
    text = config_of("gemma4", **OWN | dict(text))
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": 32,
        "text_config": text,
    } | changes


def test_proposals_equal_transformers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests.targets.test_family_oracles import randomised, saved_reference

    model, _ = saved_reference(tmp_path / "target", "gemma4", **LAYERS)
    config = transformers.AutoConfig.for_model(**assistant_config({"dtype": "float32"}))
    assistant = randomised(transformers.AutoModelForCausalLM.from_config(config))
    assistant.save_pretrained(tmp_path / "draft")

    def chain(ids):
        """The anchor is the last id. A sliding layer sees the 19 cached keys in the anchor's window."""
        out = model.model(torch.tensor([ids[:-1]]), return_shared_kv_states=True, use_cache=False)
        cache, hidden, tokens = dict(out.shared_kv_states), out.last_hidden_state[:, -1:], ids[-1:]
        cache["sliding_attention"] = tuple(x[:, :, -19:] for x in cache["sliding_attention"])
        for _ in range(3):
            inputs = torch.cat([model.model.embed_tokens(torch.tensor([tokens[-1:]])), hidden], -1)
            position = torch.tensor([[len(ids) - 1]])
            out = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=cache)
            hidden, tokens = out.last_hidden_state, [*tokens, int(out.logits.argmax())]
        return tokens

    target, ids = jaxspec.load_target(tmp_path / "target"), prompt(60)
    draft = jaxspec.load_draft(tmp_path / "draft", target)
    out = plain(target, ids, 12, draft=draft, tree=Tree(3), trace=True)
    text, proposed = out.tokens[:1], []
    for one in out.rounds:
        with torch.no_grad():
            assert list(one.tokens) == chain(ids + text)
        text, proposed = out.tokens[: len(text) + 1 + one.accepted], [*proposed, *one.tokens[1:]]
    assert len(set(proposed)) > 3


@pytest.mark.parametrize("devices", [slow(None), exhaustive((1, 2))])
def test_a_tree_in_a_batch_changes_no_bit_and_no_proposal(devices):
    heads = {"num_global_key_value_heads": 2}
    target = tiny_family("gemma4", mesh=devices and mesh(*devices), **heads)
    draft = jaxspec.load_draft(assistant_config(heads), target, weights="random")
    prompts = [prompt(130), prompt(130) + prompt(9), prompt(1)]
    options = {"draft": draft, "tree": Tree(2, 2, 5), "trace": True}
    out = jaxspec.generate(target, prompts, max_new_tokens=70, stop_ids=(), **options)
    assert list(map(bits, out)) == [bits(plain(target, ids, 70)) for ids in prompts]
    assert out[1].cached_tokens == 128
    assert out[1].rounds == plain(target, prompts[1], 70, **options).rounds


def test_an_assistant_is_saved_in_fp8(tmp_path):
    target = tiny_family("gemma4")
    draft = jaxspec.load_draft(assistant_config(), target, weights="random", storage="fp8")
    assert stored(jaxspec.load_draft(jaxspec.save(draft, tmp_path / "a"), target)) == stored(draft)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (assistant_config(backbone_hidden_size=64), "backbone_hidden_size=64 does not match"),
        (assistant_config({"global_head_dim": 8}), "layer 1 reads a KVCache.*head_dim=8"),
        (assistant_config(use_ordered_embeddings=True), "clustered LM head"),
    ],
)
def test_an_assistant_for_another_model_is_refused(config, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_draft(config, tiny_family("gemma4", "abstract"), weights="abstract")
    with pytest.raises(CheckpointError, match="only for Gemma 4"):
        jaxspec.load_draft(config, tiny_target(weights="abstract"), weights="abstract")
