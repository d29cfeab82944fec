"""The performance page's table: Qwen3-8B shapes on random weights, and the real SmolLM2-135M.

python examples/benchmark.py

Needs a Hopper GPU with about 50 GB, and for the last column the `oracles` extra and about 30 GB more.
Everything is compiled first, which takes some minutes, and then timed alone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes share the GPU

import jax
import plain_xla
import qwen3_8b
from timed_loops import Loops, random_prompts
from timed_transformers import Transformers

import jaxspec
from jaxspec import Sampling, Tree
from jaxspec.bench.benchmark import copy_bandwidth
from jaxspec.display.tables import format_bytes, format_table

CONTEXT, PREFILL, LONG = 1024, 4096, 32768
CHAIN = {"tree": Tree(7)}
WORK = {
    "DSpark round, chain of 7": CHAIN,
    "the same, top-p 0.95": CHAIN | {"sampling": Sampling(top_p=0.95)},
    "DSpark round, 32 nodes, topk 4": {"tree": Tree(7, 4, 32)},
    "DSpark round, 32 nodes, topk 8": {"tree": Tree(7, 8, 32)},
    "chain at context 32,768": CHAIN | {"context": LONG},
    "chain in a cache for 32,768": CHAIN | {"planned": LONG},
    "plain step": {},
    "plain step, batch 8": {"batch": 8},
    "plain step, batch 32": {"batch": 32},
    "chain, batch 8": CHAIN | {"batch": 8},
    "chain, batch 32": CHAIN | {"batch": 32},
}


def load_pair():
    target = jaxspec.load_target(qwen3_8b.TARGET, weights="random", progress=False)
    return target, jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random", progress=False)


def first_token():
    """Print the seconds that a new process's first call of `generate` takes."""
    target, draft = jax.block_until_ready(load_pair())
    started = time.perf_counter()
    prompts = random_prompts(target, 1, CONTEXT).tolist()
    jaxspec.generate(target, prompts, draft=draft, max_new_tokens=1, **CHAIN)
    print(time.perf_counter() - started)


def first_token_seconds():
    """With an empty persistent cache, and again with the cache that this left."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        command = [sys.executable, __file__, "--first-token"]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


class Table:
    def __init__(self, smollm2):
        plain = {name: work.get("batch", 1) for name, work in WORK.items() if "tree" not in work}
        theirs = Transformers(qwen3_8b.TARGET, CONTEXT, list(plain.values()))
        self.theirs = dict.fromkeys(plain, theirs)
        self.theirs["SmolLM2-135M, plain step"] = Transformers(smollm2, CONTEXT)
        self.target, draft = load_pair()
        self.ours = {}
        for name, work in WORK.items():
            options = {"context": CONTEXT, "draft": draft if "tree" in work else None} | work
            self.ours[name] = loops = Loops(self.target, **options)
            if len(self.ours) == 1:  # the peak is the process's, so it is read before the rest
                loops.round_ms("pallas")
                self.peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
                self.planned = loops.plan.weight_bytes + loops.plan.buffer_bytes
            loops.compile("xla")
        small = jaxspec.load_target(smollm2, "bfloat16", progress=False)
        self.ours["SmolLM2-135M, plain step"] = loops = Loops(small, CONTEXT)
        loops.compile("xla")
        self.prefills = {n: Loops(self.target, n, backends=()) for n in (CONTEXT, PREFILL, LONG)}
        self.xla_prefill = Loops(self.target, PREFILL, backends=(), prefill_backend="xla")
        self.ordinary = plain_xla.compile_steps(self.target, CONTEXT, 128)
        for part in (*self.ours.values(), *self.prefills.values(), *self.theirs.values()):
            part.wait()
        self.xla_prefill.wait()

    def print_rounds(self):
        device = jax.devices()[0].device_kind
        print(f"{device}, jax {jax.__version__}, copying {format_bytes(copy_bandwidth())}/s")
        share = self.peak / self.planned
        print(f"Peak memory {format_bytes(self.peak)}: {share:.3f} times weights and buffers")
        rows = [("work", "ms", "limit", "share", "xla backend", "transformers")]
        for name, loops in self.ours.items():
            ours, xla = loops.round_ms("pallas", "xla")
            theirs = self.theirs[name].step_ms(loops.plan.batch) if name in self.theirs else None
            cells = (f"{ours:.3f}", f"{loops.limit_ms:.2f}", f"{loops.limit_ms / ours:.0%}")
            rows.append((name, *cells, f"{xla:.2f}", f"{theirs:.2f}" if theirs else ""))
        print(format_table(rows, "<>>>>>"))
        print(f"A plain step in ordinary JAX: {self.ordinary():.2f} ms", flush=True)

    def print_prefill(self):
        rows = [("prefill", "tokens a second", "memory beside the weights")]
        for length, loops in (*self.prefills.items(), (PREFILL, self.xla_prefill)):
            speed, memory = length / loops.prefill_seconds(), format_bytes(loops.prefill_bytes)
            rows.append((f"{length:,} tokens, {loops.plan.backend}", f"{speed:,.0f}", memory))
        if seconds := self.theirs["plain step"].prefill_seconds(PREFILL):
            rows.append((f"{PREFILL:,} tokens, transformers", f"{PREFILL / seconds:,.0f}", ""))
        print(format_table(rows, "<>>"), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smollm2", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--first-token", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_token:
        sys.exit(first_token())
    cold, warm = first_token_seconds()
    print(f"First token: {cold:.1f} s cold, and {warm:.1f} s with the persistent cache", flush=True)
    table = Table(args.smollm2)
    print("Compiled. Timing now.", flush=True)
    table.print_rounds()
    table.print_prefill()
