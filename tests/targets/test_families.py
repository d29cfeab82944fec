"""Gemma and the mixtures of experts keep the promise of equal bits, on one device and on a mesh."""

import json

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import CheckpointError, PlanError, Tree
from jaxspec.layers.params import named_tensors, with_tensors
from pallas_kernels import XLA
from pallas_kernels.quantised import dequantised
from tests.support import bits, exhaustive, mesh, plain, prompt, slow
from tests.targets.families import FAMILIES, config_of, tiny_family

PROMPTS = [prompt(70), prompt(70) + prompt(9), prompt(1)]
TREE = Tree(3, 2, 6)


def similar_draft(target):
    """The target with noise on its final norm, which is right only some of the time."""
    scale = dict(named_tensors(target))["model.norm.weight"]
    noise = np.random.default_rng(0).normal(size=scale.shape).astype(scale.dtype)
    return jaxspec.load_draft(
        with_tensors(target, {"model.norm.weight": scale + noise / 2}), target
    )


def assert_plain_bits(target, tree, prompts=PROMPTS, **options):
    """Sampled, because a tiny model with a tied embedding would otherwise repeat one token."""
    options |= {"sampling": jaxspec.Sampling(temperature=2.0), "stop_ids": ()}
    drafted = {"draft": similar_draft(target), "tree": tree, "seed": [7] * 3}
    out = jaxspec.generate(target, prompts, max_new_tokens=40, **drafted | options)
    alone = [plain(target, ids, 40, seed=[7], **options) for ids in prompts]
    assert list(map(bits, out)) == list(map(bits, alone))
    assert 1.2 < np.mean([c.accepted_length for c in out]) < tree.depth + 0.9
    return out


SETTINGS = [(TREE, "bfloat16"), (Tree(3), "bfloat16"), (TREE, "float32")]
IN_CI = [("gpt_oss", TREE, "float32"), ("gemma4_moe", TREE, "bfloat16")]
CASES = [(family, *setting) for family in FAMILIES for setting in SETTINGS]


@pytest.mark.parametrize(
    ("family", "tree", "dtype"),
    [slow(*x) if x in IN_CI else exhaustive(*x) for x in CASES],
    ids=str,
)
def test_a_draft_in_a_batch_with_a_shared_prefix_gives_the_plain_bits(family, tree, dtype):
    out = assert_plain_bits(tiny_family(family, dtype=dtype), tree)
    assert out[1].cached_tokens == 64


def test_gemmas_mlp_in_nvfp4_gives_the_product_of_its_dequantised_weights():
    config = config_of(
        "gemma4", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"}
    )
    mlp = jaxspec.load_target(config, "float32", weights="random").stack.layers[0].mlp
    gate, up, down = (dequantised(x.get_value()) for x in (mlp.gate, mlp.up, mlp.down))
    x = np.random.default_rng(0).normal(size=(3, gate.shape[1])).astype(np.float32)
    expected = (jax.nn.gelu(x @ gate.T) * (x @ up.T)) @ down.T
    np.testing.assert_allclose(mlp(XLA, x)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "family", [slow("qwen3_5_moe"), exhaustive("gpt_oss"), exhaustive("gemma4_moe")]
)
def test_experts_are_sharded_over_a_mesh(family):
    changes = {"num_global_key_value_heads": 2, "dtype": "float32"}
    target = tiny_family(family, mesh=mesh(1, 2), **changes)
    layer = target.stack.layers[0]
    for param in (layer.side_experts or layer.mlp).experts.params:
        whole = param.get_value()
        assert whole.addressable_shards[0].data.shape[0] * 2 == len(whole)
    sharded, whole = (plain(x, PROMPTS[0], 12) for x in (target, tiny_family(family, **changes)))
    assert sharded.tokens == whole.tokens
    assert sharded.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", [exhaustive(x) for x in ("qwen3_5_moe", "gpt_oss")])
def test_a_tree_on_a_mesh_gives_the_plain_bits(family):
    assert_plain_bits(tiny_family(family, mesh=mesh(2, 2)), TREE)


def test_a_mesh_must_divide_the_experts():
    with pytest.raises(PlanError, match="does not divide the number of experts, which is 5"):
        tiny_family("qwen3_moe", "abstract", mesh(1, 2), num_experts=5)


def test_a_token_is_counted_as_reading_only_its_own_experts():
    few, many = (tiny_family("qwen3_moe", "abstract", num_experts=n).spec for n in (3, 12))
    routers = 2 * 9 * 32 * 2  # layers, further experts, hidden size and bytes
    assert many.pass_bytes == few.pass_bytes + routers


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok=7 .* from 1 to 6"),
        ("qwen3_moe", {"num_experts": 10**9}, "num_experts=1000000000 .* from 1 to 4096"),
        (
            "qwen3_moe",
            {"quantization_config": {"quant_method": "mxfp4"}},
            '"mxfp4" is not supported',
        ),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping=50 is not supported"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "per-layer embeddings.*E2B and E4B"),
        ("gemma4", {"num_kv_shared_layers": 1}, "share a KV cache"),
        ("gemma4", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention="all"'),
        (
            "gemma4",
            {"per_layer_config": {"0": {"hidden_size": 8}}},
            "per_layer_config.0.hidden_size",
        ),
        ("gemma4", {"model_type": "gemma4_assistant"}, '"gemma4_assistant" is not supported'),
        (
            "gpt_oss",
            {"quantization_config": {"quant_method": "mxfp4"}, "intermediate_size": 48},
            "MXFP4 with 48 columns, not a multiple of 32",
        ),
    ],
)
def test_a_variant_that_is_left_out_is_refused_by_name(family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        jaxspec.load_target(config_of(family, **changes), weights="abstract")


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        exhaustive("gemma4_moe", "dflash"),
        exhaustive("gpt_oss", "dspark"),
        exhaustive("qwen3_moe", "eagle3"),
    ],
)
def test_a_draft_trains(tmp_path, family, kind):
    shape = {} if kind == "eagle3" else {"layers": 1, "block_size": 3, "anchors": 8}
    recipe = jaxspec.Recipe(batch=8, length=24, learning_rate=0.01, **shape)
    options = {"prompts": [prompt(3, seed) for seed in range(40)], "steps": 60, "recipe": recipe}
    draft = jaxspec.train_draft(tiny_family(family), tmp_path, draft=kind, **options)
    history = json.loads((tmp_path / "training.json").read_text())["history"]
    assert history[-1]["loss"] < history[1]["loss"]
    assert draft.spec.attention.head_dim == 8  # Gemma 4's global layers have wider heads
