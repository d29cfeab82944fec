"""Prompts of mixed lengths through refilled slots, against fixed batches of the same size.

python benchmarks/many_prompts.py gsm8k.jsonl humaneval.jsonl mt-bench.jsonl

The files' prompts are repeated as needed and shuffled. A sample is compared with its solo runs.
"""

import argparse
import random
import time

import jax

import jaxspec
from jaxspec.display.tables import format_bytes
from jaxspec.engine.request import context_bucket
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--draft", default="bundled")
parser.add_argument("--prompts", type=int, default=1000)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--sample", type=int, default=50)
parser.add_argument("--max-new-tokens", type=int, default=512)
args = parser.parse_args()

target = jaxspec.load_target(args.target)
draft = jaxspec.load_draft(args.draft, target)
known = encode_prompts(target, [prompt for file in args.files for prompt in read_prompts(file)])
prompts = [known[index % len(known)] for index in range(args.prompts)]
random.Random(0).shuffle(prompts)
groups = [prompts[start : start + args.batch] for start in range(0, len(prompts), args.batch)]
compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: (
        event.endswith("backend_compile_duration") and compilations.append(event)
    )
)


def generate(prompts, **options):
    return jaxspec.generate(target, prompts, max_new_tokens=args.max_new_tokens, **options)


def timed(name, calls):
    """Each call is a list of prompts."""
    compilations.clear()
    started = time.perf_counter()
    out = [c for call in calls for c in generate(call, draft=draft, batch=args.batch)]
    speed = sum(len(c.tokens) for c in out) / (time.perf_counter() - started)
    stats = jax.devices()[0].memory_stats()
    peak = f", peak memory {format_bytes(stats['peak_bytes_in_use'])}" if stats else ""
    print(f"{name}: {speed:,.0f} tokens a second, {len(compilations)} compilations{peak}")
    return out, speed


def shape(group):
    return len(group), context_bucket(max(map(len, group)) + args.max_new_tokens)


print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
timed("Warming up the slots", [[max(prompts, key=len), *groups[0]]])
timed("Warming up the batches", {shape(group): group for group in groups}.values())
print("Compiled. Timing now.", flush=True)
out, refilled = timed("Refilled slots", [prompts])
_, fixed = timed("Fixed batches", groups)
print(f"Refilling is {refilled / fixed:.2f} times as fast")

sample = random.Random(1).sample(range(len(prompts)), args.sample)
pairs = [(out[index], generate([prompts[index]])[0]) for index in sample]
equal = sum((a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in pairs)
print(f"{equal} of {len(pairs)} equal their plain solo runs")
