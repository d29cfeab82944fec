"""Tokens a second on real weights at batch 1: with a draft, plainly, and in transformers.

python examples/end_to_end.py --draft my-draft gsm8k.jsonl humaneval.jsonl mt-bench.jsonl

Needs the `oracles` extra. Every way decodes the same prompts greedily, with stop tokens on, and is
timed on its second pass, prefill included. The drafted output is compared with the plain one.
"""

import argparse
import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device

import jax
import torch
import transformers

import jaxspec
from jaxspec import devices
from jaxspec.display import format_table
from jaxspec.prompt_files import read_prompts
from jaxspec.prompts import encode_prompts
from jaxspec.verification import mean_accepted_length

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--draft", default="ngram")
parser.add_argument("--prompts", type=int, default=4, help="how many of each file")
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--compile", action="store_true", help="also try torch.compile on a CPU")
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16")
draft = jaxspec.load_draft(args.draft, target)
prompts = encode_prompts(target, [p for f in args.files for p in read_prompts(f)[: args.prompts]])


def timed(complete, warm_up=prompts):
    """The new tokens a second, and the outputs."""
    for ids in warm_up:
        complete(ids)
    started = time.perf_counter()
    outputs = [complete(ids) for ids in prompts]
    seconds = time.perf_counter() - started
    return sum(len(getattr(out, "tokens", out)) for out in outputs) / seconds, outputs


def ours(**options):
    options["max_new_tokens"] = args.max_new_tokens
    return timed(lambda ids: jaxspec.generate(target, [ids], **options)[0])


def theirs(dtype, compiled):
    device = "cpu" if devices.on_cpu() else "cuda"
    model = transformers.AutoModelForCausalLM.from_pretrained(args.target, dtype=dtype).to(device)
    options = {"max_new_tokens": args.max_new_tokens, "do_sample": False}
    if compiled:  # on a GPU, a static cache makes `generate` compile its step
        options["cache_implementation"] = "static"
        if device == "cpu":
            model.forward = torch.compile(model.forward)

    def complete(ids):
        tokens = torch.tensor([ids], device=device)
        out = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return out[0, len(ids) :].tolist()

    # The longest prompt comes first, so that one static cache serves them all.
    return timed(complete, sorted(prompts, key=len, reverse=True)[: None if compiled else 1])[0]


plain_speed, plain = ours()
speeds = {"jaxspec, plain": plain_speed}
if not devices.on_cpu():
    speeds["jaxspec, plain on the xla backend"] = ours(backend="xla")[0]
fastest_plain = max(speeds.values())
speeds[f"jaxspec, {draft.spec.name} draft"], drafted = ours(draft=draft)
modes = [(torch.bfloat16, False), (torch.float32, False)]
if args.compile or not devices.on_cpu():
    modes.append((torch.float32 if devices.on_cpu() else torch.bfloat16, True))
for dtype, compiled in modes:
    name = f"transformers, {str(dtype).removeprefix('torch.')}{', compiled' * compiled}"
    speeds[name] = theirs(dtype, compiled)

versions = f"jax {jax.__version__}, transformers {transformers.__version__}"
print(f"{jax.devices()[0].device_kind}, {versions}, torch {torch.__version__}")
rows = [(name, f"{speed:.1f}", f"{speed / fastest_plain:.2f}") for name, speed in speeds.items()]
print(format_table([("", "tokens a second", "times plain"), *rows], "<>>"))
equal = sum(
    (a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in zip(drafted, plain, strict=True)
)
print(
    f"Accepted length {mean_accepted_length(drafted):.2f}; {equal} of {len(prompts)} equal to plain"
)
