"""The peak memory of `train_draft` at one amount of data and at ten times that.

python benchmarks/training_memory.py

Each run is a process of its own, on a small target with random weights, and trains for one epoch.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxspec
from jaxspec.display.tables import format_bytes, format_table

TARGET = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "head_dim": 64,
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "dtype": "bfloat16",
}
RECIPE = jaxspec.Recipe(layers=1, length=128, anchors=16)


def measure(conversations):
    target = jaxspec.load_target(TARGET, weights="random")
    prompts = np.random.default_rng(0).integers(256, size=(400, 8)).tolist()
    sizes = {"conversations": conversations, "steps": conversations // RECIPE.batch}
    with tempfile.TemporaryDirectory() as folder:
        jaxspec.train_draft(target, folder, prompts=prompts, recipe=RECIPE, **sizes)
        tokens = json.loads(Path(folder, "training.json").read_bytes())["answer_tokens"]
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return (
        f"{conversations:,}",
        f"{tokens:,}",
        format_bytes(host),
        format_bytes(device) if device else "-",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=2048)
    size = parser.parse_args().conversations
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, [size, 10 * size], chunksize=1)
    print(format_table([("conversations", "answer tokens", "host", "device"), *rows], ">>>>"))
