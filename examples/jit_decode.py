"""Prefill and the whole speculative loop under one `jax.jit` of your own, timed.

python examples/jit_decode.py [TARGET DRAFT]
"""

import sys
import time

import jax
import numpy as np

import jaxspec

target_name, draft_name = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-135M-Instruct", "bundled")
target = jaxspec.load_target(target_name)
draft = jaxspec.load_draft(draft_name, target)
plan = jaxspec.make_plan(target, draft, jaxspec.Tree(depth=3), batch=2, max_context=64)


@jax.jit(compiler_options=jaxspec.compiler_options(plan.backend))
def run(target, draft, tokens, lengths, budget):
    state = jaxspec.prefill(plan, target, draft, tokens, lengths, stop_ids=())
    return jaxspec.decode(plan, target, draft, state, budget)


tokens, lengths = np.arange(40, 56).reshape(2, 8), np.array([8, 5])  # padded on the right
jax.block_until_ready(run(target, draft, tokens, lengths, 1))  # compiles for every budget

started = time.perf_counter()
state = run(target, draft, tokens, lengths, 32).to_host()
seconds = time.perf_counter() - started
print(f"{state.generated.sum()} tokens in {state.rounds.max()} rounds and {seconds:.2f} s")
