"""Requests of random prompts for jaxspec's timing harness, and compiling several side by side."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import jaxspec
from jaxspec.bench.timing import warm_up
from jaxspec.cache_plan import LONG_PASS
from jaxspec.engine.request import Request

TOKENS = 128


def random_prompts(target, batch, length):
    return np.random.default_rng(0).integers(target.spec.vocab_size, size=(batch, length)).tolist()


def random_case(
    target, context, draft=None, tree=None, *, batch=1, planned=None, tokens=TOKENS, **options
):
    """A request and its plan, for `measure`. `planned` is the context that the cache has room for."""
    prompts = random_prompts(target, batch, context)
    request = Request(
        target, draft, prompts, tokens, stop_ids=(), **{"backend": "pallas"} | options
    )
    sizes = {"batch": batch, "max_context": (planned or context) + TOKENS}
    return request, jaxspec.make_plan(target, draft, tree, backend=request.backend, **sizes)


def compile_all(cases):
    """Prompts are cut short, since beyond a long packed pass the programs depend only on the plan."""

    def compile(request, plan):
        warm_up(request.replace(prompts=[request.prompts[0][: LONG_PASS * plan.chunk]]), plan)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile, *zip(*cases, strict=True)))
