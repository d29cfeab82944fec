"""Layers that differ in everything a `LayerSpec` holds, through a family that is defined here."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import Tree
from jaxspec.layers.block import LayerSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import named_tensors
from jaxspec.layers.stack import StackSpec
from jaxspec.loading.config import Config
from jaxspec.loading.families import FAMILIES, common
from pallas_kernels.mixed_precision import mixed_precision
from tests.support import TINY, ScriptedDraft, bits, plain, prompt, true_texts

LAYERS = [
    ({"num_key_value_heads": 2, "head_dim": 8}, {"window": 5, "scale": 0.7}, 48, NormSpec(1e-6)),
    (
        {"num_key_value_heads": 1, "head_dim": 16, "rope_theta": 50},
        {"qkv_bias": True},
        24,
        NormSpec(0.1, True),
    ),
    ({"num_key_value_heads": 2, "head_dim": 8, "rope_theta": 9}, {"scale": 0.1}, 40, NormSpec(0.5)),
]


def read_stack(config):
    layers = []
    for keys, fields, width, norm in LAYERS:
        attention = common.read_attention(Config(config.values | keys, "config"), **fields)
        layers.append(
            LayerSpec(attention, MlpSpec(width), norm, dataclasses.replace(norm, eps=0.2))
        )
    return StackSpec(config.integer("hidden_size"), tuple(layers), NormSpec(0.3))


@functools.cache
def mixed_target(dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "mixed", common.Family({"mixed": "Mixed"}, read_stack, {}))
        return jaxspec.load_target(TINY | {"model_type": "mixed"}, dtype, weights="random")


def reference_hidden(target, ids):
    """The final hidden states in NumPy, from the table above and the tensors' names."""
    tensors = {name: np.asarray(x, float) for name, x in named_tensors(target)}
    x, time = tensors["model.embed_tokens.weight"][ids], np.arange(len(ids))

    def norm(x, name, eps, offset=0):
        return (
            x
            / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
            * (tensors[name + ".weight"] + offset)
        )

    def project(x, name):
        return x @ tensors[name + "_proj.weight"].T + tensors.get(name + "_proj.bias", 0)

    def rotate(heads, theta):
        low, high = np.split(heads, 2, -1)
        angles = time[:, None, None] * theta ** -(np.arange(low.shape[-1]) / low.shape[-1])
        turned = (low + 1j * high) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    for index, (keys, fields, _, spec) in enumerate(LAYERS):
        at, head, theta = f"model.layers.{index}.", keys["head_dim"], keys.get("rope_theta", 1e4)
        y = norm(x, at + "input_layernorm", spec.eps, spec.zero_centred)
        q, k, v = (project(y, f"{at}self_attn.{n}").reshape(len(x), -1, head) for n in "qkv")
        k, v = (np.repeat(a, 4 // keys["num_key_value_heads"], 1) for a in (rotate(k, theta), v))
        scores = np.einsum("ihd,jhd->hij", rotate(q, theta), k) * fields.get("scale", head**-0.5)
        back = time[:, None] - time
        weights = np.exp(scores) * ((back >= 0) & (back < fields.get("window", len(x))))
        attended = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
        x = x + project(attended.reshape(len(x), -1), at + "self_attn.o")
        y = norm(x, at + "post_attention_layernorm", 0.2, spec.zero_centred)
        gate, up = project(y, at + "mlp.gate"), project(y, at + "mlp.up")
        x = x + project(gate / (1 + np.exp(-gate)) * up, at + "mlp.down")
    return norm(x, "model.norm", 0.3)


def test_layers_with_another_cache_shape_or_window_have_another_buffer():
    plan = jaxspec.make_plan(mixed_target("float32"), batch=3, max_context=60)
    shapes = {name: buffer.shape for name, buffer in plan.group("target").items()}
    assert shapes == {
        "kv": (1, 2, 3, 2, 64, 8),
        "group1.kv": (1, 2, 3, 1, 64, 16),
        "group2.kv": (1, 2, 3, 2, 64, 8),
    }


def test_each_layer_follows_its_own_spec():
    target, ids = mixed_target("float32"), prompt(12)
    out = plain(target, ids, 10)
    hidden = reference_hidden(target, ids + out.tokens)
    logprobs = jax.nn.log_softmax(hidden @ np.asarray(target.head).T)[len(ids) - 1 : -1]
    assert out.tokens == logprobs.argmax(-1).tolist()
    np.testing.assert_allclose(out.logprobs, logprobs.max(-1), atol=1e-4)
    trained = jax.jit(target.read, static_argnums=0)(mixed_precision("float32"), np.array([ids]))
    np.testing.assert_allclose(trained.hidden[0], hidden[: len(ids)], atol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_tree_gives_the_plain_bits_and_the_model_drafts_for_itself():
    target, ids = mixed_target("bfloat16"), prompt(58)
    reference = plain(target, ids, 13)
    scripted = ScriptedDraft(true_texts(target, [ids]), [0, 0, 2, 2], [2, 4])
    for draft, tree in ((scripted, Tree(2, 2, 5)), (jaxspec.load_draft(target, target), Tree(2))):
        out = plain(target, ids, 13, draft=draft, tree=tree)
        assert (bits(out), out.num_rounds) == (bits(reference), 4)
