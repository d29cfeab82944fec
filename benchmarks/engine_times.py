"""What an `Engine` costs and saves, at Qwen3-8B shapes with a DSpark draft, on random weights.

python benchmarks/engine_times.py {paging,latency,pool}

It needs a Hopper GPU. `pool` needs 130 GB, so set XLA_PYTHON_CLIENT_MEM_FRACTION=0.93 on an H200.
"""

import argparse
import functools
import itertools
import statistics
import time

import jax
import numpy as np
import qwen3_8b
from random_requests import compile_all, random_case

import jaxspec
from jaxspec import Engine, Sampling, Tree
from jaxspec.bench.timing import time_plan
from jaxspec.display.tables import format_table
from jaxspec.runtime.program import Program

CHAIN, CONTEXT, LONG = Tree(7), 1024, 32768
random = np.random.default_rng(0)


def new_prompt(length):
    """A prompt that no prefix cache holds."""
    return random.integers(qwen3_8b.TARGET["vocab_size"], size=length).tolist()


def median_ms(function, repeats=3):
    return 1e3 * statistics.median(function() for _ in range(repeats))


def dense_rounds(request, plan):
    """Compile the functional core's loop, on its dense cache, and return a timer of one round."""
    models, tokens = (request.target, request.draft), np.array(request.prompts)
    leaves, lengths = jax.tree.leaves(models), np.full(plan.batch, CONTEXT)

    def prefill(models):
        return jaxspec.prefill(plan, *models, tokens, lengths, stop_ids=())

    def decode(models, state):
        return jaxspec.decode(plan, *models, state, request.max_new_tokens)

    first = Program(prefill, models)
    loop = Program(decode, models, first.outputs, donate=(0,), rounds=True)
    first.wait(), loop.wait()

    def seconds():
        state, started = jax.block_until_ready(first(leaves)), time.perf_counter()
        rounds = np.asarray(loop(leaves, state).rounds).max()
        return (time.perf_counter() - started) / rounds

    return seconds


def paging(target, draft, args):
    """A step and a round of `generate`, whose cache is paged, against the same on a dense cache."""
    work = {"plain step": (None, None), "chain of 7": (draft, CHAIN)}
    cases = {
        f"{name}, batch {batch}": random_case(target, CONTEXT, *work[name], batch=batch)
        for batch, name in itertools.product(args.batches, work)
    }
    compile_all(cases.values())
    dense = {name: dense_rounds(*case) for name, case in cases.items()}
    print("Compiled. Timing now.", flush=True)
    rows = [("work", "paged, ms", "dense, ms", "difference")]
    for name, case in cases.items():
        ours, theirs = time_plan(*case, 3).round_ms, median_ms(dense[name])
        rows.append((name, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.1%}"))
    print(format_table(rows, "<>>>"))


def seconds_of(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def latency(target, draft, _):
    engine = Engine(target, draft=draft, tree=CHAIN, max_context=LONG + 256, cache_tokens=2 * LONG)
    alone = functools.partial(jaxspec.generate, target, draft=draft, tree=CHAIN)
    whole = {"max_new_tokens": 256, "stop_ids": ()}
    alone([new_prompt(CONTEXT)], **whole)
    engine.wait_until_compiled()
    engine.generate([[0], [1]], **whole)  # a program's first call records its CUDA graph
    print("Compiled. Timing now.", flush=True)

    def call_ms(function):
        return median_ms(lambda: seconds_of(function, [new_prompt(CONTEXT)], **whole))

    def first_token(prompt, **options):
        options |= {"sampling": Sampling(), "max_new_tokens": 1}
        return seconds_of(lambda: engine.submit(prompt, **options).result())

    ours, theirs = call_ms(engine.generate), call_ms(alone)
    print(f"A lone request: {ours:.0f} ms, and {theirs:.0f} as a call: {ours / theirs - 1:+.1%}")

    history = new_prompt(8192)
    first_token(history)
    cached = median_ms(lambda: first_token(history + new_prompt(64)))
    uncached = median_ms(lambda: first_token(new_prompt(8192 + 64)))
    print(
        f"A turn's first token: {cached:.1f} ms, and {uncached:.1f} uncached: {cached / uncached:.1%}"
    )

    for length in (4096, 4000):
        one, eight = (
            median_ms(lambda n=n, x=length: first_token(new_prompt(x), n=n)) for n in (1, 8)
        )
        print(
            f"First tokens after {length}: {eight:.1f} ms for n=8, {one:.1f} for 1: {eight / one:.2f}"
        )

    running, arrival, pauses = engine.submit(new_prompt(CONTEXT), stop_ids=()), None, []
    long_prompt = new_prompt(LONG)
    for count, _ in enumerate(running):
        pauses.append(time.perf_counter())
        if count == 20:
            arrival = engine.submit(long_prompt, max_new_tokens=2)
        if arrival and arrival.done():
            running.cancel()
    longest, waited = 1e3 * np.diff(pauses[20:]).max(), arrival.result().timings.prefill
    print(f"Longest pause: {longest:.0f} ms, while a prompt of {LONG:,} took {waited:.2f} s")


def pool(target, draft, args):
    """Four prompts in five have 64 to 1,024 tokens, and the rest up to 16,384. One token in 256 stops."""
    bounds = np.where(random.random((args.requests, 1)) < 0.8, [64, 1024], [1024, 16384])
    prompts = [new_prompt(int(x)) for x in np.exp(random.uniform(*np.log(bounds).T))]
    options = {"sampling": Sampling(), "stop_ids": range(0, target.spec.vocab_size, 256)}
    plan = jaxspec.make_plan(target, draft, batch=1, max_context=1)
    token_bytes = sum(plan.buffers[f"{x}.kv"].bytes for x in ("target", "draft")) / plan.chunk
    sizes = {size: int(size * 1e9 / token_bytes) // plan.chunk * plan.chunk for size in args.gb}
    new_engine = functools.partial(Engine, target, max_context=LONG)
    engines = {x: new_engine(draft=draft, tree=CHAIN, cache_tokens=n) for x, n in sizes.items()}
    plain, speeds = new_engine(batch=1, cache_tokens=LONG), []
    for engine in (*engines.values(), plain):
        engine.wait_until_compiled()
    print("Compiled. Timing now.", flush=True)
    for size, engine in engines.items():
        started = time.perf_counter()
        out = engine.generate(prompts, progress=False, **options)
        seconds = time.perf_counter() - started
        written, read = sum(len(c.tokens) for c in out), sum(map(len, prompts))
        speeds.append(written / seconds)
        print(f"{size} GB: read {read:,} and wrote {written:,} tokens, {speeds[-1]:,.0f} a second")
    print(f"The last pool gives {speeds[-1] / speeds[0]:.1%} of the first's speed", flush=True)

    equal, sample = 0, random.choice(len(prompts), args.sample, replace=False)
    for index in sample:
        solo = plain.submit(prompts[index], seed=out[index].seed, **options).result()
        equal += (solo.tokens, solo.logprobs) == (out[index].tokens, out[index].logprobs)
    print(f"{equal} of {len(sample)} equal their plain solo runs")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (paging, latency, pool)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--sample", type=int, default=20)
    parser.add_argument("--gb", type=float, nargs="+", default=[80, 20], help="the pools' sizes")
    args = parser.parse_args()
    target = jaxspec.load_target(qwen3_8b.TARGET, weights="random", progress=False)
    draft = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random", progress=False)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    parts[args.part](target, draft, args)
