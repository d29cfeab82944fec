"""Rounds under your own `lax.scan`, to see what each one accepted at several temperatures.

python examples/jit_steps.py [TARGET DRAFT]
"""

import sys

import jax
import numpy as np

import jaxspec

target_name, draft_name = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-135M-Instruct", "bundled")
target = jaxspec.load_target(target_name)
draft = jaxspec.load_draft(draft_name, target)
tree = jaxspec.Tree(depth=3, topk=2, nodes=8)
plan = jaxspec.make_plan(target, draft, tree, batch=1, max_context=64)


@jax.jit(compiler_options=jaxspec.compiler_options(plan.backend))
def accepted(target, draft, tokens, lengths, sampling):
    def one_round(state, _):
        state, info = jaxspec.step(plan, target, draft, state)
        return state, info.accepted[0]

    state = jaxspec.prefill(plan, target, draft, tokens, lengths, sampling=sampling, stop_ids=())
    return jax.lax.scan(one_round, state, length=10)[1]


for temperature in (0.0, 0.7, 1.5):  # traced, so this compiles once
    sampling = jaxspec.Sampling(temperature=temperature)
    print(temperature, accepted(target, draft, np.arange(40, 48)[None], np.array([8]), sampling))
