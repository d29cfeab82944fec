import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxspec
from jaxspec import nn


class Block(nnx.Module):
    def __init__(self, tensors, prefix, heads):
        def linear(name):  # GPT-2 stores its weights as [inputs, outputs]
            return nn.Linear(tensors[f"{prefix}{name}.weight"].T, tensors[f"{prefix}{name}.bias"])

        self.norm1 = nn.LayerNorm(tensors[f"{prefix}ln_1.weight"], tensors[f"{prefix}ln_1.bias"])
        self.norm2 = nn.LayerNorm(tensors[f"{prefix}ln_2.weight"], tensors[f"{prefix}ln_2.bias"])
        self.qkv, self.out = linear("attn.c_attn"), linear("attn.c_proj")
        self.up, self.down = linear("mlp.c_fc"), linear("mlp.c_proj")
        self.heads = heads

    def __call__(self, x, run):
        qkv = self.qkv(self.norm1(x, run), run).reshape(len(x), 3, self.heads, -1)
        x = x + self.out(run.attention(*jnp.unstack(qkv, axis=1)), run)
        wide = nn.elementwise(jax.nn.gelu, self.up(self.norm2(x, run), run))
        return x + self.down(wide, run)


class Gpt2(nnx.Module):
    def __init__(self, tensors, layers=12, heads=12):
        self.embed = nn.Embed(tensors["wte.weight"])
        self.position_embed = nn.Embed(tensors["wpe.weight"])
        self.blocks = nnx.List([Block(tensors, f"h.{i}.", heads) for i in range(layers)])
        self.norm = nn.LayerNorm(tensors["ln_f.weight"], tensors["ln_f.bias"])
        self.head = None  # the LM head is tied to the embedding

    def __call__(self, tokens, run):
        states = [self.embed(tokens, run) + self.position_embed(run.positions, run)]
        for block in self.blocks:
            states.append(block(states[-1], run))
        return self.norm(states[-1], run), states


def load_gpt2(name="openai-community/gpt2"):
    model = Gpt2(load_file(hf_hub_download(name, "model.safetensors")))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    return jaxspec.CustomTarget(model, max_context=1024, tokenizer=tokenizer, stop_ids=[50256])


if __name__ == "__main__":
    target = load_gpt2()
    jaxspec.check_target(target)
    draft = jaxspec.load_draft("ngram", target)
    out = jaxspec.generate(target, "The sky is blue because", draft=draft, max_new_tokens=64)
    print(out.text, out.accepted_length)
