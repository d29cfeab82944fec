"""What `stream` costs beside `generate`, over whole calls at batch 1, on the real SmolLM2-135M.

python benchmarks/streaming_cost.py gsm8k.jsonl humaneval.jsonl mt-bench.jsonl

The two take turns on each prompt, so that a drifting machine slows them alike.
"""

import argparse
import itertools
import time

import jax

import jaxspec
from jaxspec.engine.request import context_bucket
from jaxspec.text.prompt_files import read_prompts
from jaxspec.text.prompts import encode_prompts

TOKENS, FUNCTIONS = 256, (jaxspec.generate, jaxspec.stream)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompts", type=int, default=10, help="how many of each file")
args = parser.parse_args()

target = jaxspec.load_target(args.target)
drafts = {"plain": None, "the bundled draft": jaxspec.load_draft("bundled", target)}
prompts = encode_prompts(target, [p for f in args.files for p in read_prompts(f)[: args.prompts]])


def call(function, ids, draft):
    """The seconds and the tokens."""
    started = time.perf_counter()
    *_, last = function(target, [ids], draft=draft, max_new_tokens=TOKENS)
    return time.perf_counter() - started, len(getattr(last, "completion", last).tokens)


one_of_each_size = {context_bucket(len(ids) + TOKENS): ids for ids in prompts}
for arguments in itertools.product(FUNCTIONS, one_of_each_size.values(), drafts.values()):
    call(*arguments)
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\nCompiled. Timing now.", flush=True)
for name, draft in drafts.items():
    runs = [[call(function, ids, draft) for function in FUNCTIONS] for ids in prompts]
    whole, streamed = (sum(n for _, n in x) / sum(s for s, _ in x) for x in zip(*runs, strict=True))
    print(
        f"{name}: {whole:,.0f} tokens a second, {streamed:,.0f} streamed: {streamed / whole - 1:+.1%}"
    )
