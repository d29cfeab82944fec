"""Time plain steps and DSpark rounds at Qwen3-8B shapes, on random weights. Needs a Hopper GPU.

python examples/benchmark.py
"""

import jax
import numpy as np
import plain_xla
import qwen3_8b

import jaxspec
from jaxspec import Tree
from jaxspec.benchmark import copy_bandwidth, measure
from jaxspec.display import format_bytes, format_table

CONTEXT, TOKENS = 1024, 128

target = jaxspec.load_target(qwen3_8b.TARGET, weights="random")
dspark = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random")
prompts = np.random.default_rng(0).integers(target.spec.vocab_size, size=(1, CONTEXT)).tolist()
device = jax.devices()[0]


def plan(draft=None, tree=None, backend="pallas"):
    options = {"batch": 1, "max_context": CONTEXT + TOKENS, "backend": backend}
    return jaxspec.make_plan(target, draft, tree, **options)


# The peak is the process's, so it is read before anything else has run.
chain = plan(dspark, Tree(depth=7))
jaxspec.generation.run(chain, target, dspark, prompts, TOKENS, ())
peak, planned = device.memory_stats()["peak_bytes_in_use"], chain.weight_bytes + chain.buffer_bytes
print(f"{device.device_kind}, jax {jax.__version__}, random weights, batch 1, context {CONTEXT}")
print(f"Peak memory {format_bytes(peak)}: {peak / planned:.3f} times weights and planned buffers")
print(f"Copy bandwidth {format_bytes(copy_bandwidth())}/s\n")

rows = [("work", "ms", "limit, ms", "share", "first token, ms")]
for name, made, draft in [
    ("plain step", plan(), None),
    ("DSpark round, depth 7", chain, dspark),
    ("plain step, XLA twins", plan(backend="xla"), None),
]:
    m = measure(made, target, draft, prompts, TOKENS)
    figures = (f"{m.round_ms:.2f}", f"{m.limit_ms:.2f}", f"{m.share_of_limit:.0%}")
    rows.append((name, *figures, f"{m.first_token_ms:.0f}"))
rows.append(
    ("plain step, ordinary JAX", f"{plain_xla.step_ms(target, CONTEXT, TOKENS):.2f}", "", "", "")
)
print(format_table(rows, "<>>>>"))
