"""Decode up to the context limit through the kernels, for compute-sanitizer to watch.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --error-exitcode 1 python examples/memcheck.py

The platform allocator gives each array an allocation of its own, which is all that the sanitizer
sees. With --plant the script overruns one on purpose, to show that the check can fail.
"""

import argparse

import jax.numpy as jnp
import numpy as np

import jaxspec
import pallas_kernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--plant", action="store_true")
args = parser.parse_args()

if args.plant:  # nine rows are read from an array of eight
    arrays = (jnp.ones((9, 4096)), jnp.ones((1, 8, 4096)), jnp.ones(4096, jnp.bfloat16))
    pallas_kernels.pallas().add_norm(*arrays, 1e-6)[1].block_until_ready()
    raise SystemExit

target = jaxspec.load_target(args.target, "bfloat16")
limit = target.spec.max_context
story = target.tokenizer.encode("The ferry left at nine, and the gulls followed it out to sea. ")
prompts = [np.resize(story, limit - room) for room in (1, 12, 24)]
draft = jaxspec.load_draft("ngram", target)
plain, drafted = (
    jaxspec.generate(target, prompts, draft=d, stop_ids=(), backend="pallas") for d in (None, draft)
)
assert [(c.tokens, c.logprobs) for c in drafted] == [(c.tokens, c.logprobs) for c in plain]
print(f"Equal at the limit of {limit}:", [(len(c.tokens), c.num_rounds) for c in drafted])
