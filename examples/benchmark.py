"""Time plain steps and DSpark rounds at Qwen3-8B shapes, on random weights. Needs a Hopper GPU.

python examples/benchmark.py
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import plain_xla
import qwen3_8b

import jaxspec
from jaxspec import Sampling, Tree
from jaxspec.benchmark import copy_bandwidth, measure
from jaxspec.display import format_bytes, format_table

CONTEXT, TOKENS = 1024, 128

target = jaxspec.load_target(qwen3_8b.TARGET, weights="random")
dspark = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random")
prompts = np.random.default_rng(0).integers(target.spec.vocab_size, size=(1, CONTEXT)).tolist()
device = jax.devices()[0]

WORK = {
    "plain step": {},
    "DSpark round, chain of 7": {"draft": dspark, "tree": Tree(7)},
    "the same, top-p 0.95": {"draft": dspark, "tree": Tree(7), "sampling": Sampling(top_p=0.95)},
    "DSpark round, 32 nodes, topk 4": {"draft": dspark, "tree": Tree(7, 4, 32)},
    "DSpark round, 32 nodes, topk 8": {"draft": dspark, "tree": Tree(7, 8, 32)},
    "plain step, XLA twins": {"backend": "xla"},
}


def timed(draft=None, tree=None, sampling=None, backend="pallas", tokens=TOKENS):
    options = {"batch": 1, "max_context": CONTEXT + TOKENS, "backend": backend}
    plan = jaxspec.make_plan(target, draft, tree, **options)
    return plan, measure(plan, target, draft, prompts, tokens, sampling=sampling)


if __name__ == "__main__":
    print(
        f"{device.device_kind}, jax {jax.__version__}, random weights, batch 1, context {CONTEXT}"
    )
    # The peak is the process's, so it is read before anything else has run.
    chain, first = timed(**WORK["DSpark round, chain of 7"])
    peak = device.memory_stats()["peak_bytes_in_use"]
    share = peak / (chain.weight_bytes + chain.buffer_bytes)
    print(f"Peak memory {format_bytes(peak)}: {share:.3f} times the weights and planned buffers")
    print(
        f"Compiled in {first.compile_seconds:.0f} s; copy bandwidth {format_bytes(copy_bandwidth())}/s"
    )

    with ThreadPoolExecutor() as pool:  # compile side by side, then time one at a time
        list(pool.map(lambda work: timed(**work, tokens=2), WORK.values()))
    rows = [("work", "ms", "limit, ms", "share", "first token, ms")]
    for name, work in WORK.items():
        _, m = timed(**work)
        figures = (f"{m.round_ms:.2f}", f"{m.limit_ms:.2f}", f"{m.share_of_limit:.0%}")
        rows.append((name, *figures, f"{m.first_token_ms:.0f}"))
    ordinary = plain_xla.step_ms(target, CONTEXT, TOKENS)
    print(
        format_table([*rows, ("plain step, ordinary JAX", f"{ordinary:.2f}", "", "", "")], "<>>>>")
    )
