"""Tokens a second on real weights at batch 1, in jaxspec and in vLLM, plainly and with the same draft.

    python benchmarks/draft_beside_vllm.py TARGET DRAFT_FOLDER PROMPT_FILES...

vLLM is left out unless it is installed. Every way decodes the same token ids greedily, one prompt in each
call, with stop tokens on and the prefill included. The engines compile side by side, and then take turns.
"""

import argparse
import importlib.metadata
import importlib.util
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the GPU

import draft_contenders
import jax
from timed_process import TimedProcess

import jaxspec
from jaxspec.display.tables import format_table
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target")
parser.add_argument("draft")
parser.add_argument("files", nargs="+")
parser.add_argument("--prompts", type=int, default=20, help="how many of each file")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16", weights="abstract")
spec = jaxspec.load_draft(args.draft, target, weights="abstract").spec
prompts = encode_prompts(target, [p for f in args.files for p in read_prompts(f)[: args.prompts]])
setup = vars(args) | {"prompts": prompts, "depth": spec.default_depth}
setup["method"] = spec.name.lower().replace("-", "")

ways = [("jaxspec", way) for way in ("plain", "chain", "default tree")]
versions = f"jax {jax.__version__}"
if importlib.util.find_spec("vllm"):
    ways += [("vLLM", way) for way in ("plain", "chain")]
    versions += f", vLLM {importlib.metadata.version('vllm')}"
processes = {way: TimedProcess(way[0], draft_contenders.__file__, *way, setup) for way in ways}
ready = {way: process for way, process in processes.items() if process.wait()}
print(f"{jax.devices()[0].device_kind}, {versions}, {len(prompts)} prompts")
print("Compiled. Timing now.", flush=True)

results = {way: process.measure("decode_all") for way, process in ready.items()}
for process in processes.values():
    process.close()

plain = results["jaxspec", "plain"]["speed"]
table = [("", "tokens a second", "times jaxspec's plain", "accepted length", "equal to its plain")]
for (engine, way), result in results.items():
    if result is not None and (own := results.get((engine, "plain"))):
        equal = sum(a == b for a, b in zip(result["outputs"], own["outputs"], strict=True))
        speeds = f"{result['speed']:.0f}", f"{result['speed'] / plain:.2f}"
        table.append((f"{engine}, {way}", *speeds, f"{result['accepted']:.2f}", str(equal)))
print(format_table(table, "<>>>>"))
