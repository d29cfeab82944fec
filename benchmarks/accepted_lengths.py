"""Accepted lengths of chains and trees, greedy and sampled, with a column for each prompt file.

python benchmarks/accepted_lengths.py gsm8k.jsonl humaneval.jsonl mt-bench.jsonl

Each run under the shared rule is also compared with plain decoding, bit for bit.
"""

import argparse
import functools
from pathlib import Path

import jaxspec
from jaxspec import Sampling, Tree
from jaxspec.bench.timing import mean_accepted_length
from jaxspec.display.tables import format_table
from jaxspec.text.prompt_files import read_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--storage", default="checkpoint", help="of the draft: checkpoint or fp8")
parser.add_argument("--depth", type=int, default=5)
parser.add_argument("--prompts", type=int, help="use only this many of each file")
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--only", default="", help="run only the rows whose name holds this")
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16")
draft = jaxspec.load_draft(args.draft, target, storage=args.storage)
labelled = [(file, prompt) for file in args.files for prompt in read_prompts(file)[: args.prompts]]
files, prompts = zip(*labelled, strict=True)

CHAIN, TREE = Tree(args.depth), Tree(args.depth, topk=4, nodes=32)
SHARED = Sampling(temperature=1)
RUNS = {
    "greedy, chain": (CHAIN, None),
    "greedy, tree": (TREE, None),
    "temperature 1, chain, rejection": (CHAIN, Sampling(temperature=1, rule="rejection")),
    "temperature 1, chain, shared": (CHAIN, SHARED),
    "temperature 1, tree, shared": (TREE, SHARED),
}


@functools.cache
def run(tree, sampling):
    options = {
        "sampling": sampling,
        "seed": range(len(prompts)),
        "max_new_tokens": args.max_new_tokens,
    }
    return jaxspec.generate(target, prompts, draft=tree and draft, tree=tree, **options)


rows = [("", *(file.stem for file in args.files), "all", "equal to plain")]
for name, (tree, sampling) in RUNS.items():
    if args.only not in name:
        continue
    out, equal = run(tree, sampling), ""
    if "rejection" not in name:
        pairs = zip(out, run(None, sampling), strict=True)
        equal = f"{sum((a.tokens, a.logprobs) == (b.tokens, b.logprobs) for a, b in pairs)} of {len(out)}"
    groups = [[c for c, f in zip(out, files, strict=True) if f == file] for file in args.files]
    rows.append((name, *(f"{mean_accepted_length(group):.2f}" for group in [*groups, out]), equal))
print(format_table(rows, "<" + ">" * (len(rows[0]) - 1)))
