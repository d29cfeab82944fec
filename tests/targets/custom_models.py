"""Tiny models built from `jaxspec.nn`: the example's GPT-2, and one in the style of Llama."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec
from jaxspec import nn
from jaxspec.layers.params import named_tensors
from tests.support import VOCAB, tiny_target
from tests.test_examples import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "own_target.py"))
Gpt2 = EXAMPLE["Gpt2"]
CONTEXT = 128


def gpt2_tensors(dtype="float32", layers=1, hidden=24, seed=0, attention=1.0):
    random = np.random.default_rng(seed)
    tensors = {"wte.weight": random.normal(size=(VOCAB, hidden)) / 3}
    tensors["wpe.weight"] = random.normal(size=(CONTEXT, hidden)) / 8
    linear = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name in ["ln_f", *(f"h.{i}.{x}" for i in range(layers) for x in ("ln_1", "ln_2", *linear))]:
        shape = [n * hidden for n in linear.get(name[4:], [1])]
        gain = {"attn.c_proj": attention, "mlp.c_proj": 3}.get(name[4:], 1)
        tensors[f"{name}.weight"] = gain * random.normal(size=shape) / shape[0] ** 0.5 + (
            "ln" in name
        )
        tensors[f"{name}.bias"] = random.normal(size=shape[-1]) / 16
    return {name: x.astype(jnp.dtype(dtype)) for name, x in tensors.items()}


def tiny_gpt2(kind=Gpt2, heads=2, max_context=CONTEXT, tokenizer=None, **options):
    model = kind(gpt2_tensors(**options), options.get("layers", 1), heads)
    return jaxspec.CustomTarget(model, max_context=max_context, tokenizer=tokenizer)


class Llama(nnx.Module):
    """A copy of a built-in Qwen2, whose second layer has a sliding window."""

    def __init__(self, tensors):
        def layer(name):
            weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
            return nn.RMSNorm(weight) if "norm" in name else nn.Linear(weight, bias)

        names = {name.rpartition(".")[0] for name in tensors if ".layers." in name}
        self.parts = nnx.Dict({f"{x.split('.')[-1]}{x.split('.')[2]}": layer(x) for x in names})
        self.embed = nn.Embed(tensors["model.embed_tokens.weight"])
        self.norm, self.head = layer("model.norm"), layer("lm_head")

    def __call__(self, tokens, run):
        states, frequencies = [self.embed(tokens, run)], 1e4 ** -(np.arange(0, 8, 2) / 8)
        for index, window in enumerate((None, 20)):

            def apply(name, x, index=index):
                return self.parts[f"{name}{index}"](x, run)

            x = apply("input_layernorm", states[-1])
            q, k, v = (apply(f"{name}_proj", x).reshape(len(x), -1, 8) for name in "qkv")
            out = run.attention(
                run.rope(q, frequencies), run.rope(k, frequencies), v, window=window
            )
            residual = states[-1] + apply("o_proj", out)
            x = apply("post_attention_layernorm", residual)
            x = nn.elementwise(
                lambda gate, up: jax.nn.silu(gate) * up, apply("gate_proj", x), apply("up_proj", x)
            )
            states.append(residual + apply("down_proj", x))
        return self.norm(states[-1], run), states


@functools.cache
def llama_pair(dtype):
    """A built-in target, and a custom one with the same weights."""
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    built_in = tiny_target(model_type="qwen2", dtype=dtype, **window)
    return built_in, jaxspec.CustomTarget(Llama(dict(named_tensors(built_in))), max_context=256)
