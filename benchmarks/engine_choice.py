"""An `Engine`'s own choice of tree, against `generate` with each fixed choice at the same batch size.

python benchmarks/engine_choice.py gsm8k.jsonl humaneval.jsonl mt-bench.jsonl
python benchmarks/engine_choice.py

With prompt files, it runs the real SmolLM2-135M and its draft. Without, it runs Qwen3-8B shapes on random
weights, whose draft is never right. Stop tokens are ignored, so that the load stays as it is.
"""

import argparse
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import qwen3_8b

import jaxspec
from jaxspec import Tree
from jaxspec.display.tables import format_table
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts

TREES = {"plain": None, "chain of 3": Tree(3), "chain of 7": Tree(7), "32 nodes": Tree(7, 4, 32)}
MAX_TREE_LOAD = 8
"""With more requests, a round of 32 nodes is far slower than any chain, and is not timed."""
CONTEXT, random = 512, np.random.default_rng(0)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*")
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--loads", type=int, nargs="+", default=[1, 8, 64])
args = parser.parse_args()

if args.files:
    target = jaxspec.load_target(args.target)
    draft, tokens, calls = jaxspec.load_draft("bundled", target), 256, {1: 12, 8: 6, 64: 3}
    known = encode_prompts(target, [prompt for file in args.files for prompt in read_prompts(file)])
    known = [ids for ids in known if len(ids) + tokens <= CONTEXT]
    prompts = [known[index] for index in random.permutation(len(known))]
else:
    target = jaxspec.load_target(qwen3_8b.TARGET, weights="random")
    draft, tokens, calls = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random"), 256, {}
    prompts = random.integers(target.spec.vocab_size, size=(64, 64)).tolist()


def speed(generate, load):
    """Tokens a second over calls of `load` prompts each, prefill included."""
    count, started = calls.get(load, 1), time.perf_counter()
    for call in range(count):
        generate(
            [prompts[(call * load + i) % len(prompts)] for i in range(load)],
            max_new_tokens=tokens,
            stop_ids=(),
        )
    return count * load * tokens / (time.perf_counter() - started)


def fixed(tree):
    return functools.partial(jaxspec.generate, target, draft=draft if tree else None, tree=tree)


def choices(load):
    return {n: x for n, x in TREES.items() if x is None or x.topk == 1 or load <= MAX_TREE_LOAD}


def warm_up(load, tree):
    fixed(tree)([[0]] * load, max_new_tokens=CONTEXT - 1, stop_ids=range(target.spec.vocab_size))


most = max(args.loads)
engine = jaxspec.Engine(target, draft=draft, batch=most, max_context=CONTEXT)
cases = [(load, tree) for load in args.loads for tree in choices(load).values()]
with ThreadPoolExecutor(4) as pool:
    list(pool.map(warm_up, *zip(*cases, strict=True)))
engine.wait_until_compiled()
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\nCompiled. Timing now.", flush=True)

rows = [("requests", *TREES, "the engine", "its share of the best")]
for load in args.loads:
    ways = [*map(fixed, choices(load).values()), engine.generate]
    for generate in ways[:-1]:  # a first call records its CUDA graph
        generate(
            prompts[-load:], max_new_tokens=tokens, stop_ids=range(0, target.spec.vocab_size, 2)
        )
    speed(engine.generate, load)  # the engine times its trees
    *others, ours = (speed(generate, load) for generate in ways)
    cells = [f"{x:,.0f}" for x in others] + [""] * (len(TREES) - len(others))
    rows.append((load, *cells, f"{ours:,.0f}", f"{ours / max(others):.1%}"))
print(format_table(rows, ">" * len(rows[0])))
