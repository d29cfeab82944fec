"""How near `jaxspec.tune` comes to the best tree of a whole grid, with the bundled draft.

python benchmarks/tune_and_sweep.py gsm8k.jsonl humaneval.jsonl mt-bench.jsonl
"""

import argparse

import jaxspec
from jaxspec import Tree
from jaxspec.display.tables import format_table
from jaxspec.text.prompt_files import read_prompts

GRID = [Tree(depth) for depth in (3, 5, 7)] + [
    Tree(depth, topk, nodes) for depth in (4, 6, 7) for topk in (4, 8) for nodes in (16, 32, 64)
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="bundled")
    args = parser.parse_args()

    target = jaxspec.load_target(args.target, "bfloat16")
    draft = jaxspec.load_draft(args.draft, target)
    prompts = [prompt for file in args.files for prompt in read_prompts(file)[:3]]
    tuned = jaxspec.tune(target, draft, prompts, max_new_tokens=256)
    trees = list(dict.fromkeys([*GRID, tuned] if tuned else GRID))
    records = jaxspec.sweep(target, draft, prompts, trees, max_new_tokens=256)
    columns = ("accepted_length", "round_ms", "speedup")
    rows = [
        (str(t), *(f"{r[c]:.2f}" for c in columns)) for t, r in zip(trees, records, strict=True)
    ]
    print(format_table([("", *columns), *rows], "<>>>"))
    speedups = {tree: r["speedup"] for tree, r in zip(trees, records, strict=True)} | {None: 1.0}
    print(f"tune chose {tuned}: {speedups[tuned] / max(speedups.values()):.1%} of the best speed")
