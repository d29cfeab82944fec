"""Qwen3.8-27B shapes on random weights: equal bits, peak memory, and the time of a step and a round.

python benchmarks/qwen3_27b_times.py {nvfp4,bfloat16} {bits,times}

Needs a Hopper GPU, with 80 GB for bfloat16.
"""

import argparse

import jax
import qwen3_27b
from random_requests import compile_all, random_case, random_prompts

import jaxspec
from jaxspec.bench.benchmark import measure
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
    cases = {
        "plain step": random_case(target, CONTEXT),
        "round, chain of 7": random_case(target, CONTEXT, draft, TREE),
    }
    compile_all(cases.values())
    print("Compiled. Timing now.", flush=True)
    rows = [("work", "ms", "limit", "first token, ms")]
    for name, case in cases.items():
        figures = measure(*case)
        rows.append(
            (name, *(f"{figures[key]:.2f}" for key in ("round_ms", "limit_ms", "first_token_ms")))
        )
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
