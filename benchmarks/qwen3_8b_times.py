"""The time of a step, a round and a prefill at Qwen3-8B shapes, on random weights.

python benchmarks/qwen3_8b_times.py {rounds,prefill,baselines}

It needs a Hopper GPU with about 50 GB. `baselines` also needs the `oracles` extra. Everything is compiled
first, which takes some minutes, and then timed alone.
"""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes share the GPU

import jax
import plain_xla
import qwen3_8b
import transformers_times
from random_requests import compile_all, random_case

import jaxspec
from jaxspec import Sampling, Tree
from jaxspec.bench.benchmark import copy_bandwidth, measure
from jaxspec.bench.timing import time_plan, warm_up
from jaxspec.display.tables import format_bytes, format_table

CONTEXT, PREFILL, LONG = 1024, 4096, 32768
CHAIN = {"tree": Tree(7)}
WORK = {
    "round, chain of 7": CHAIN,
    "the same, top-p 0.95": CHAIN | {"sampling": Sampling(top_p=0.95)},
    "the same, greedy, in a cache for 32,768": CHAIN | {"planned": LONG},
    "the same, at context 32,768": CHAIN | {"context": LONG},
    "round, 32 nodes, topk 4": {"tree": Tree(7, 4, 32)},
    "round, 32 nodes, topk 8": {"tree": Tree(7, 8, 32)},
    "plain step": {},
    "plain step, batch 8": {"batch": 8},
    "plain step, batch 32": {"batch": 32},
}


def load_pair():
    target = jaxspec.load_target(qwen3_8b.TARGET, weights="random", progress=False)
    return target, jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random", progress=False)


def case(target, draft, work, **options):
    tokens = 128 if work.get("batch", 1) == 1 else 64
    usual = {"context": CONTEXT, "draft": draft if "tree" in work else None, "tokens": tokens}
    return random_case(target, **usual | work | options)


def print_times(cases):
    compile_all(cases.values())
    print(
        f"Compiled. The device copies {format_bytes(copy_bandwidth())}/s. Timing now.", flush=True
    )
    rows = [("work", "ms", "limit", "share")]
    for name, (request, plan) in cases.items():
        m = measure(request, plan)
        rows.append(
            (name, f"{m['round_ms']:.3f}", f"{m['limit_ms']:.2f}", f"{m['share_of_limit']:.0%}")
        )
    print(format_table(rows, "<>>>"), flush=True)


def rounds(args):
    target, draft = load_pair()
    cases = {name: case(target, draft, work) for name, work in WORK.items()}
    request, plan = cases["round, chain of 7"]
    warm_up(request, plan)  # the peak is the process's, so it is read before anything else runs
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    share = peak / (plan.weight_bytes + plan.buffer_bytes)
    print(f"Peak memory {format_bytes(peak)}: {share:.3f} times the weights and buffers")
    small = jaxspec.load_target(args.smollm2, "bfloat16", progress=False)
    cases["SmolLM2-135M, plain step"] = random_case(small, CONTEXT)
    print_times(cases)


def prefill(_):
    target = load_pair()[0]
    lengths = PREFILL, LONG
    cases = [random_case(target, length, tokens=2) for length in lengths]
    compile_all(cases)
    print("Compiled. Timing now.", flush=True)
    for length, (request, plan) in zip(lengths, cases, strict=True):
        speed = 1e3 * length / time_plan(request, plan, 3).first_token_ms
        print(f"{length:,} tokens: {speed:,.0f} tokens a second", flush=True)


def baselines(args):
    """Plain steps in ordinary JAX, and in transformers with a static cache and `torch.compile`."""
    large = transformers_times.start(qwen3_8b.TARGET, CONTEXT, [1, 8, 32])
    small = transformers_times.start(args.smollm2, CONTEXT)
    ordinary = plain_xla.compile_steps(load_pair()[0], CONTEXT, 128)
    large.wait()
    small.wait()
    print(f"Ordinary JAX: {ordinary():.2f} ms")
    steps = [large.measure("step_ms", batch) for batch in (1, 8, 32)]
    print("transformers at batch 1, 8 and 32, ms:", *steps)
    print("transformers on SmolLM2-135M, ms:", small.measure("step_ms", 1))
    seconds = large.measure("prefill_seconds", PREFILL)
    print(f"transformers, a prefill of {PREFILL:,} tokens, s:", seconds)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (rounds, prefill, baselines)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--smollm2", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    parts[args.part](args)
