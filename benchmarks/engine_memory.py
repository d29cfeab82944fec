"""Host and device memory over many requests with random cancellations, on a tiny random model.

python benchmarks/engine_memory.py
"""

import argparse
import gc
import resource
from collections import deque
from pathlib import Path

import jax
import numpy as np

import jaxspec
from jaxspec.display.tables import format_bytes, format_table

CONFIG = {"model_type": "qwen3", "num_hidden_layers": 2, "dtype": "bfloat16", "vocab_size": 512}
CONFIG |= {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 1024}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--requests", type=int, default=10_000)
args = parser.parse_args()

target, random = jaxspec.load_target(CONFIG, weights="random"), np.random.default_rng(0)
engine = jaxspec.Engine(
    target, draft=jaxspec.load_draft("ngram", target), batch=8, cache_tokens=3072
)
engine.wait_until_compiled()
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\nCompiled.", flush=True)


def memory():
    """The process's resident memory, which Linux reports, and the bytes of JAX's live arrays."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    stats = jax.devices()[0].memory_stats()
    return resident, stats["bytes_in_use"] if stats else sum(x.nbytes for x in jax.live_arrays())


shared, pending, cancelled = random.integers(512, size=600).tolist(), deque(), 0
rows = [("requests", "cancelled", "host", "device")]
for count in range(1, args.requests + 1):
    prompt = (
        shared[: random.integers(600)] + random.integers(512, size=random.integers(1, 200)).tolist()
    )
    sampling = jaxspec.Sampling(temperature=random.random(), logit_bias={count % 512: 1.0})
    pending.append(
        engine.submit(prompt, sampling=sampling, max_new_tokens=int(random.integers(1, 48)))
    )
    if random.random() < 0.3:
        pending[random.integers(len(pending))].cancel()
    is_checkpoint = count % (args.requests // 5) == 0
    while len(pending) > (0 if is_checkpoint else 16):
        cancelled += pending.popleft().result().finish_reason == "cancelled"
    if is_checkpoint:
        rows.append((f"{count:,}", f"{cancelled:,}", *map(format_bytes, memory())))
print(format_table(rows, ">>>>"))
