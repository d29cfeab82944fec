"""Equal bits at a released model's full size, on random weights.

python benchmarks/full_size_bits.py TARGET [DRAFT ...] [--topk 4]

Each model is a hub id, a folder or a config file, and a draft may also be `mtp` or `ngram`. Some prompts,
two of which share a prefix, are decoded as one batch with each draft, and then plainly and alone. In the
batch their chunks are packed, and alone they are not.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
from random_requests import random_prompts

import jaxspec

TOKENS = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target")
parser.add_argument("drafts", nargs="*", default=["ngram"])
parser.add_argument("--topk", type=int, help="also decode with a tree of this topk")
parser.add_argument("--depth", type=int, default=3)
parser.add_argument("--batch", type=int, default=3, help="how many prompts, from 3 up")
parser.add_argument("--backend", default="auto")
args = parser.parse_args()

target = jaxspec.load_target(args.target, "bfloat16", weights="random", progress=False)
first, second, *rest = random_prompts(target, args.batch - 1, 400)
prompts = [first, first[:300] + second[:50], second[:290]]
prompts += [ids[: 400 - 7 * index % 100] for index, ids in enumerate(rest)]
trees = [jaxspec.Tree(args.depth), *([jaxspec.Tree(args.depth, args.topk, 8)] if args.topk else [])]
options = {
    "sampling": jaxspec.Sampling(),
    "stop_ids": (),
    "max_new_tokens": TOKENS,
    "backend": args.backend,
}


def together(draft, tree):
    seeds = range(len(prompts))
    return jaxspec.generate(target, prompts, draft=draft, tree=tree, seed=seeds, **options)


def alone():
    return [
        jaxspec.generate(target, [x], seed=[seed], **options)[0] for seed, x in enumerate(prompts)
    ]


def bits(completions):
    assert all(len(c.tokens) == TOKENS for c in completions), "the logits turned non-finite"
    return [(c.tokens, c.logprobs) for c in completions]


plan = jaxspec.make_plan(target, batch=1, max_context=1, backend=args.backend)
print(f"{args.target}: {jax.devices()[0].device_kind}, the {plan.backend} backend", flush=True)
with ThreadPoolExecutor(3) as pool:
    plain, runs = pool.submit(alone), {}
    for source in args.drafts:
        draft = jaxspec.load_draft(source, target, weights="random", progress=False)
        runs |= {(source, tree): pool.submit(together, draft, tree) for tree in trees}
    equal = {case: bits(run.result()) == bits(plain.result()) for case, run in runs.items()}
for (source, tree), run in runs.items():
    reused = run.result()[1].cached_tokens
    print(f"{source}, {tree}, {reused} tokens reused: equal to plain: {equal[source, tree]}")
sys.exit(not all(equal.values()))
