"""The targets against reference values, and against transformers where it is installed."""

import copy
import functools

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec.bench.check import next_logits
from jaxspec.protocols import Chunk
from tests.support import TINY, expected, golden_target, plain, prompt


@functools.partial(jax.jit, static_argnums=(0, 3))
def first_chunk(plan, target, ids, taps=()):
    chunk = Chunk(*map(jax.numpy.int32, (0, 0, len(ids))), jax.numpy.resize(ids, plan.chunk))
    out, _ = target.prefill(plan.kernels, plan.allocate("target"), chunk, taps)
    return [x[: len(ids)] for x in (*out, target.logits(plan.kernels, out.hidden))]


def test_every_tap_matches_the_reference():
    target, golden = golden_target(), expected("target")
    plan = jaxspec.make_plan(target, batch=1, max_context=40)
    hidden, features, logits = first_chunk(plan, target, golden["greedy_ids"], tuple(range(9)))
    np.testing.assert_allclose(
        features.reshape(39, 9, 32).swapaxes(0, 1), golden["residuals"], atol=1e-4
    )
    np.testing.assert_allclose(hidden, golden["final_hidden"], atol=1e-4)
    np.testing.assert_allclose(logits, golden["logits"], atol=1e-4)

    out = plain(target, golden["prompt_ids"], 28)
    assert out.tokens == golden["greedy_ids"][11:].tolist()
    logprobs = np.asarray(jax.nn.log_softmax(golden["logits"][10:38]))[range(28), out.tokens]
    np.testing.assert_allclose(out.logprobs, logprobs, atol=1e-4)


def assert_matches_transformers(reference, target, ids, tolerance):
    """Compare prefill's logits, in its first and last chunks, and each decoded token's."""
    import torch

    out = plain(target, ids, 12)
    with torch.no_grad():
        logits = reference(torch.tensor([ids + out.tokens])).logits[0].numpy()
    plan = jaxspec.make_plan(target, batch=1, max_context=256)
    np.testing.assert_allclose(
        first_chunk(plan, target, np.array(ids[:40]))[2], logits[:40], atol=tolerance
    )
    np.testing.assert_allclose(next_logits(plan, target, ids), logits[len(ids) - 1], atol=tolerance)
    logprobs = np.asarray(jax.nn.log_softmax(logits[len(ids) - 1 : -1]))
    assert out.tokens == logprobs.argmax(-1).tolist()
    np.testing.assert_allclose(out.logprobs, logprobs.max(-1), atol=tolerance)


SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}
PHI = {
    "model_type": "phi3",
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "original_max_position_embeddings": 256,
    "partial_rotary_factor": 0.75,
    "rope_scaling": LONG_ROPE,
}
NO_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
"""A family's default ids lie outside a tiny vocabulary."""


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        (
            "qwen2",
            {
                "rope_parameters": YARN
                | {"truncate": False, "attention_factor": 1.3, "beta_fast": 4}
            },
        ),
        ("qwen3", {"rope_parameters": YARN, "attention_bias": True}),
        ("mistral", {"sliding_window": 20}),
        (
            "smollm3",
            {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20},
        ),
        ("phi3", PHI | {"sliding_window": 20}),
    ],
)
def test_tiny_families_match_transformers(tmp_path, family, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = TINY | {"model_type": family, "dtype": "float32", "head_dim": 16} | NO_IDS | changes
    reference = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    )
    torch.manual_seed(0)
    for name, weight in reference.named_parameters():
        torch.nn.init.normal_(weight, mean="norm" in name, std=0.2)
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches_transformers(reference.eval(), jaxspec.load_target(tmp_path), prompt(150), 1e-4)
