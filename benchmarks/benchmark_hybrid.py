"""Qwen3.8-27B shapes on random weights: equal bits, peak memory, and the time of a step and a round.

python examples/benchmark_hybrid.py {nvfp4,bfloat16} {bits,times}

Needs a Hopper GPU, with 80 GB for bfloat16.
"""

import argparse

import jax
import qwen3_27b
from timed_loops import Loops, random_prompts

import jaxspec
from jaxspec.display.tables import format_bytes, format_table

CONTEXT, CHECKED, TOKENS = 4096, (128, 12400, 32768), 32
TREE = jaxspec.Tree(7)


def print_equality(target, draft):
    """A random draft is always rejected, so this tests that a rejected row leaves no trace."""
    options = {"max_new_tokens": TOKENS, "stop_ids": (), "backend": "pallas", "batch": 1}
    prompts = [random_prompts(target, 1, context - TOKENS)[0] for context in CHECKED]
    plains = jaxspec.generate(target, prompts, **options)
    drafts = jaxspec.generate(target, prompts, draft=draft, tree=TREE, **options)
    for context, plain, drafted in zip(CHECKED, plains, drafts, strict=True):
        equal = (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
        print(f"Context {context:,}: {len(drafted.tokens)} tokens, equal to plain: {equal}")
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    print(f"Peak memory {format_bytes(peak)}", flush=True)


def print_times(target, draft):
    backends = ("pallas", "xla")
    work = {
        "plain step": Loops(target, CONTEXT, backends=backends),
        "DSpark round, chain of 7": Loops(target, CONTEXT, draft, TREE, backends=backends),
    }
    for loops in work.values():
        loops.wait()
    print("Compiled. Timing now.", flush=True)
    rows = [("work", "ms", "xla backend", "limit")]
    for name, loops in work.items():
        rows.append((name, *(f"{ms:.2f}" for ms in (*loops.round_ms(*backends), loops.limit_ms))))
    print(format_table(rows, "<>>>"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", choices=("nvfp4", "bfloat16"))
    parser.add_argument("measure", choices=("bits", "times"))
    args = parser.parse_args()
    config = qwen3_27b.NVFP4 if args.weights == "nvfp4" else qwen3_27b.TARGET
    target = jaxspec.load_target(config, weights="random")
    draft = jaxspec.load_draft(qwen3_27b.DSPARK, target, weights="random")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    {"bits": print_equality, "times": print_times}[args.measure](target, draft)
