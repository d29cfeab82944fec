"""Tokens a second on real weights at batch 1: with a draft, plainly, and in transformers.

python benchmarks/end_to_end.py gsm8k.jsonl humaneval.jsonl mt-bench.jsonl

Needs the `oracles` extra. Every way decodes the same prompts greedily, with stop tokens on and
prefill included. The ways take turns on each prompt, so that a drifting machine slows them alike.
The drafted output is compared with the plain one.
"""

import argparse
import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device

import jax
import torch
import transformers

import jaxspec
from jaxspec.bench.timing import mean_accepted_length
from jaxspec.display.tables import format_table
from jaxspec.engine.request import context_bucket
from jaxspec.runtime import devices
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--draft", default="bundled")
parser.add_argument("--prompts", type=int, default=10, help="how many of each file")
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--compile", action="store_true", help="also try torch.compile on a CPU")
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16")
draft = jaxspec.load_draft(args.draft, target)
prompts = encode_prompts(target, [p for f in args.files for p in read_prompts(f)[: args.prompts]])


def ours(**options):
    options["max_new_tokens"] = args.max_new_tokens
    return lambda ids: jaxspec.generate(target, [ids], **options)[0]


def theirs(dtype, compiled=False):
    device = "cpu" if devices.on_cpu() else "cuda"
    model = transformers.AutoModelForCausalLM.from_pretrained(args.target, dtype=dtype).to(device)
    options = {"max_new_tokens": args.max_new_tokens, "do_sample": False}
    if compiled:  # on a GPU, a static cache makes `generate` compile its step
        room = max(map(len, prompts)) + args.max_new_tokens
        options["past_key_values"] = transformers.StaticCache(model.config, max_cache_len=room)
        if device == "cpu":
            model.forward = torch.compile(model.forward)

    def complete(ids):
        if compiled:
            options["past_key_values"].reset()
        tokens = torch.tensor([ids], device=device)
        out = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return out[0, len(ids) :].tolist()

    return complete


PLAIN, DRAFTED = "jaxspec, plain", f"jaxspec, {draft.spec.name} draft"
ways = {PLAIN: ours(), DRAFTED: ours(draft=draft)}
if devices.on_cpu():
    ways["transformers, bfloat16"] = theirs(torch.bfloat16)
    ways["transformers, float32"] = theirs(torch.float32)
    if args.compile:
        ways["transformers, float32, compiled"] = theirs(torch.float32, compiled=True)
else:
    ways[f"{PLAIN} on the xla backend"] = ours(backend="xla")
    ways["transformers, bfloat16, compiled"] = theirs(torch.bfloat16, compiled=True)

one_of_each_size = {context_bucket(len(ids) + args.max_new_tokens): ids for ids in prompts}
for complete in ways.values():
    for ids in one_of_each_size.values():
        complete(ids)

print("Compiled. Timing now.", flush=True)
outputs, seconds = {name: [] for name in ways}, dict.fromkeys(ways, 0.0)
for ids in prompts:
    for name, complete in ways.items():
        started = time.perf_counter()
        outputs[name].append(complete(ids))
        seconds[name] += time.perf_counter() - started

speeds = {
    name: sum(len(getattr(out, "tokens", out)) for out in outputs[name]) / seconds[name]
    for name in ways
}
fastest_plain = max(speed for name, speed in speeds.items() if name.startswith(PLAIN))
versions = f"jax {jax.__version__}, transformers {transformers.__version__}"
print(f"{jax.devices()[0].device_kind}, {versions}, torch {torch.__version__}")
rows = [(name, f"{speed:.1f}", f"{speed / fastest_plain:.2f}") for name, speed in speeds.items()]
print(format_table([("", "tokens a second", "times plain"), *rows], "<>>"))
pairs = zip(outputs[DRAFTED], outputs[PLAIN], strict=True)
equal = sum((a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in pairs)
accepted = mean_accepted_length(outputs[DRAFTED])
print(f"Accepted length {accepted:.2f}; {equal} of {len(prompts)} equal to plain")
