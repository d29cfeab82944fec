"""What `stream` costs beside `generate`, at Qwen3-8B shapes on random weights.

python benchmarks/streaming_cost.py
"""

import itertools
import statistics
import time

import jax
import qwen3_8b
from random_requests import random_prompts

import jaxspec

CONTEXT, TOKENS = 1024, 256


def call(function, target, tokens, **options):
    """The seconds and the rounds."""
    prompts, started = random_prompts(target, 1, CONTEXT), time.perf_counter()
    *_, last = function(target, prompts, max_new_tokens=tokens, stop_ids=(), **options)
    return time.perf_counter() - started, getattr(last, "completion", last).num_rounds


def round_ms(function, target, **options):
    """The median of three. A call for one token is taken off, which leaves out the prefill."""
    times = []
    for _ in range(3):
        (whole, rounds), (first, _) = (call(function, target, n, **options) for n in (TOKENS, 1))
        times.append(1e3 * (whole - first) / rounds)
    return statistics.median(times)


if __name__ == "__main__":
    target = jaxspec.load_target(qwen3_8b.TARGET, weights="random")
    draft = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    work = {"plain": {}, "chain of 7": {"draft": draft, "tree": jaxspec.Tree(7)}}
    functions = jaxspec.generate, jaxspec.stream
    for options, function in itertools.product(work.values(), functions):
        call(function, target, 4, **options)
    print("Compiled. Timing now.", flush=True)
    for name, options in work.items():
        whole, streamed = (round_ms(function, target, **options) for function in functions)
        print(
            f"{name}: {whole:.2f} ms a round, {streamed:.2f} streamed: {streamed / whole - 1:+.1%}"
        )
