"""Time jaxspec and, if it is installed, vLLM on the same work, in turns on one GPU.

    python benchmarks/beside_vllm.py Qwen/Qwen3-8B deepseek-ai/dspark_qwen3_8b_block7

The target and its draft are hub ids or folders. Only their configs are read, and the weights are random.
Without a draft, only plain decoding is timed. Three processes compile side by side, which takes some
minutes, so the GPU must hold the target three times. It need only hold it twice if `--work` lists only
kinds with the draft, or only kinds without it. The kind `lossless` adds a packed copy, and needs a
dense target in bfloat16, so it runs only if it is listed.

A figure is the median of three. The limit is the time to read the weights and the KV caches once. Of a
mixture's experts, it counts only those of one token.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import tempfile
import time
from typing import NamedTuple

# The processes share the GPU. This one may see all its memory, but takes next to none.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "1"}

import engine_contenders
import jax
from engine_contenders import LONG, SHORT, load_target
from timed_process import TimedProcess

import jaxspec
from jaxspec.bench.benchmark import copy_bandwidth, round_bytes
from jaxspec.display.tables import format_table
from jaxspec.engine.plans import POOL_SHARE
from jaxspec.runtime.devices import memory_bytes

KINDS = ("plain", "round", "fp8", "lossless", "first-token", "start-up")
SHORT_PROMPT, SPARE_BYTES = 64, 2**31
FP8_BATCHES, PLAIN_BATCHES = 2, 3
"""How many of the smallest batches also run with the FP8 draft, and without any draft."""


class Row(NamedTuple):
    """Some work. `draft` is the draft's storage, or None for plain decoding."""

    batch: int
    context: int
    draft: str | None = None
    first_token: bool = False
    lossless: bool = False
    in_engine: bool = False
    """Whether jaxspec has an `Engine` ready, as vLLM does, and is not called through `generate`."""

    @property
    def name(self):
        if self.first_token:
            return (
                f"first token, {self.batch} x {self.context:,} tokens{', Engine' * self.in_engine}"
            )
        kind = {None: "plain step", "checkpoint": "round", "fp8": "round, FP8 draft"}[self.draft]
        return f"{kind}{', lossless' * self.lossless}, batch {self.batch}"

    @property
    def for_vllm(self):
        """vLLM always runs the models as they are published."""
        return self._replace(draft=self.draft and "checkpoint", lossless=False, in_engine=False)


def list_work(args):
    batches, context = sorted(args.batches), args.context
    kinds = {
        "plain": [Row(batch, context) for batch in batches[:PLAIN_BATCHES]],
        "round": [Row(batch, context, "checkpoint") for batch in batches],
        "fp8": [Row(batch, context, "fp8") for batch in batches[:FP8_BATCHES]],
        "lossless": [Row(batches[0], context, draft, lossless=True) for draft in (None, "fp8")],
        "first-token": [
            *(Row(1, context, first_token=True, in_engine=x) for x in (False, True)),
            *[Row(args.short_prompts, SHORT_PROMPT, first_token=True)] * (args.short_prompts > 0),
        ],
    }
    rows = [row for kind, rows in kinds.items() if kind in args.work for row in rows]
    return [row for row in rows if args.draft or not row.draft]


def plan_row(args, row):
    target = load_target(args.target, row.lossless, "abstract")
    options = {"weights": "abstract", "storage": row.draft}
    draft = jaxspec.load_draft(args.draft, target, **options) if row.draft else None
    tree = jaxspec.Tree(args.depth) if row.draft else None
    return jaxspec.make_plan(target, draft, tree, batch=row.batch, max_context=row.context + LONG)


def start(engine, setup, work, **environment):
    arguments = engine, setup, [row._asdict() for row in work]
    environment = os.environ | environment
    return TimedProcess(engine, engine_contenders.__file__, *arguments, environment=environment)


def start_jaxspec(args, setup, plans):
    """Give the process only the memory that it needs, since JAX never returns any.

    With too little, the pool would not hold the largest batch, which would then run in two turns.
    """
    weights = 0
    for lossless in {row.lossless for row in plans}:  # every target and draft stays loaded
        target = plan_row(args, Row(1, args.context, lossless=lossless)).weight_bytes
        pairs = {row.draft: x.weight_bytes for row, x in plans.items() if row.lossless == lossless}
        weights += target + sum(both - target for both in pairs.values())
    buffers = max(plan.buffer_bytes for plan in plans.values())
    share = (1.02 * weights + buffers / POOL_SHARE + 2 * SPARE_BYTES) / memory_bytes()
    memory = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{share:.3f}",
    }
    return start("jaxspec", setup, list(plans), **memory)


def start_vllm(setup, plans, context):
    """Start one engine without the draft and one with it, and map each row to its engine."""
    engines = {}
    for draft in (None, "checkpoint"):
        own = {row.for_vllm: plan for row, plan in plans.items() if row.for_vllm.draft == draft}
        # The short prompts are left out, since a plan rounds them up far more than vLLM does.
        if sizes := [plan.buffer_bytes for row, plan in own.items() if row.context == context]:
            cache = {"cache_bytes": SPARE_BYTES + max(sizes)}
            engines |= dict.fromkeys(own, start("vLLM", setup | cache, list(own)))
    return engines


def start_up_seconds(setup, row):
    """Time a process's first call and its whole start, with an empty compilation cache and a filled one."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            started = time.perf_counter()
            process = start("jaxspec", setup, [row], JAX_COMPILATION_CACHE_DIR=folder)
            seconds = time.perf_counter() - started if process.wait() else None
            yield process.measure("first_call_seconds"), seconds
            process.close()


def shown(figure):
    return "" if figure is None else f"{figure:.2f}"


def main(args):
    target, work = load_target(args.target, False, "abstract"), list_work(args)
    plans = {row: plan_row(args, row) for row in work}
    setup = {
        "target": args.target,
        "draft": args.draft,
        "depth": args.depth,
        "method": args.method,
        "vocab_size": target.spec.vocab_size,
        "is_multimodal": "text_config" in target.meta.config,
    }
    ours = start_jaxspec(args, setup, plans)
    theirs = start_vllm(setup, plans, args.context) if importlib.util.find_spec("vllm") else {}
    processes = {ours, *theirs.values()}
    for process in processes:
        process.wait()

    versions = f"vLLM {importlib.metadata.version('vllm')}" if theirs else "no vLLM"
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {versions}, random weights")
    print("Compiled. Timing now.", flush=True)
    table = [("work", "jaxspec, ms", "limit, ms", "vLLM, ms", "vLLM / jaxspec")]
    for row in work:
        context = row.context + (SHORT + LONG) / 2
        limit = 1e3 * round_bytes(plans[row], context) / copy_bandwidth()
        own = ours.measure("milliseconds", row._asdict())
        peer = (
            theirs[row.for_vllm].measure("milliseconds", row.for_vllm._asdict()) if theirs else None
        )
        figures = own, None if row.first_token else limit, peer, own and peer and peer / own
        table.append((row.name, *map(shown, figures)))
    print(format_table(table, "<>>>>"), flush=True)
    for process in processes:
        process.close()

    if "start-up" in args.work:
        row = Row(1, args.context, args.draft and "checkpoint", True)
        table = [("a new jaxspec process", "first call, s", "with imports and weights, s")]
        for cache, seconds in zip(("cold", "warm"), start_up_seconds(setup, row), strict=True):
            table.append((cache, *map(shown, seconds)))
        print(format_table(table, "<>>"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft", nargs="?")
    parser.add_argument("--method", default="dspark", help="vLLM's name for the draft's kind")
    parser.add_argument("--depth", type=int, default=7, help="the proposals in a round")
    parser.add_argument("--work", nargs="+", choices=KINDS, default=set(KINDS) - {"lossless"})
    parser.add_argument("--context", type=int, default=1024, help="the tokens of a prompt")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 64])
    parser.add_argument(
        "--short-prompts", type=int, default=256, help="how many are prefilled at once, if any"
    )
    main(parser.parse_args())
