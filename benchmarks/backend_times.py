"""The backends side by side on one GPU, at batch 1 with a DSpark draft, on random weights.

python benchmarks/backend_times.py {8b,27b} [--backends pallas portable xla] [--work step round]

The 8B is in bfloat16, after a prompt of 1,024 tokens. The 27B is in NVFP4, after one of 4,096. To hold
JAX to a smaller card's memory, set XLA_PYTHON_CLIENT_MEM_FRACTION.
"""

import argparse

import jax
import qwen3_8b
import qwen3_27b
from random_requests import compile_all, random_case

import jaxspec
from jaxspec.bench.timing import time_plan
from jaxspec.display.tables import format_bytes, format_table
from jaxspec.runtime.devices import memory_bytes

MODELS = {
    "8b": (qwen3_8b.TARGET, qwen3_8b.DSPARK, 1024),
    "27b": (qwen3_27b.NVFP4, qwen3_27b.DSPARK, 4096),
}
CHAIN, TOKENS = {"tree": jaxspec.Tree(7)}, 64
WORK = {
    "step": {},
    "round": CHAIN,
    "round-planned-32768": CHAIN | {"planned": 32768},
    "round-at-16384": CHAIN | {"context": 16384},
    "step-at-4096": {"context": 4096},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=MODELS)
parser.add_argument("--backends", nargs="+", default=["pallas", "portable", "xla"])
parser.add_argument("--work", nargs="+", choices=WORK, default=["step", "round"])
parser.add_argument("--storage", default="checkpoint", help="the target's")
parser.add_argument("--draft-storage", default="checkpoint")
args = parser.parse_args()

config, dspark, context = MODELS[args.model]
target = jaxspec.load_target(config, storage=args.storage, weights="random", progress=False)
draft = jaxspec.load_draft(
    dspark, target, storage=args.draft_storage, weights="random", progress=False
)


def case(backend, work):
    usual = {"context": context, "draft": draft if "tree" in work else None, "tokens": TOKENS}
    return random_case(target, backend=backend, **usual | work)


cases = {
    (backend, name): case(backend, WORK[name]) for backend in args.backends for name in args.work
}
compile_all(cases.values())
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\nCompiled. Timing now.", flush=True)
rows = [("backend", "work", "ms", "prefill, tokens a second")]
for names, (request, plan) in cases.items():
    timing = time_plan(request, plan, 3)
    rate = 1e3 * len(request.prompts[0]) / timing.first_token_ms
    rows.append((*names, f"{timing.round_ms:.2f}", f"{rate:,.0f}"))
print(format_table(rows, "<<>>"))
peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
print(f"Peak memory {format_bytes(peak)} of {format_bytes(memory_bytes())}")
