"""Counting the bytes of experts that a round really reads, which depends on the routers' choices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxspec.decoding.loop import step
from jaxspec.decoding.prefill import prefill
from jaxspec.engine.request import Request
from jaxspec.layers.experts import Experts
from jaxspec.plan import Plan
from jaxspec.runtime.devices import array_bytes
from pallas_kernels import Kernels

ROUNDS = 16
"""The most rounds that are counted."""


def _one_token_bytes(model: Any) -> int:
    """Return the bytes of the experts' matrices that one token reads."""
    modules = [x for _, x in nnx.iter_graph(model) if isinstance(x, Experts)]
    return sum(round(array_bytes(list(x.params)[:3]) * x.share_read) for x in modules)


def _counting(kernels: Kernels, counts: list[int]) -> Kernels:
    """Return the backend with grouped matmuls that add the bytes of their distinct experts to `counts`."""

    def counted(operation: Callable[..., Array]) -> Callable[..., Array]:
        def call(x: Array, *weights: Any, tiles: Array, size: int, count: int) -> Array:
            each = array_bytes(weights) // count
            jax.debug.callback(
                lambda ids: counts.append(each * len(np.intersect1d(ids, range(count)))), tiles
            )
            return operation(x, *weights, tiles=tiles, size=size, count=count)

        return call

    plain, gated = map(counted, (kernels.grouped_matmul, kernels.grouped_gated_matmul))
    return dataclasses.replace(kernels, grouped_matmul=plain, grouped_gated_matmul=gated)


def further_expert_bytes(request: Request, plan: Plan) -> float:
    """Decode a few rounds, and return the mean bytes of experts that one reads beyond a single token's.

    The specs already count a single token's experts, for the target and for each level of the draft.
    """
    models = request.target, request.draft
    if not (counted := _one_token_bytes(models[0]) + plan.depth * _one_token_bytes(models[1])):
        return 0
    counts: list[int] = []
    plan = dataclasses.replace(plan, kernels=_counting(plan.kernels, counts))
    prompts = [request.prompts[index % len(request.prompts)] for index in range(plan.batch)]
    lengths = np.array(list(map(len, prompts)), np.int32)
    tokens = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in prompts], np.int32)
    options = {"sampling": request.sampling, "seed": np.arange(plan.batch), "stop_ids": ()}
    state = jax.block_until_ready(prefill(plan, *models, tokens, lengths, **options))
    jax.effects_barrier()
    counts.clear()
    rounds = max(1, min(ROUNDS, request.max_new_tokens // plan.size("path")))
    for _ in range(rounds):
        state, _ = step(plan, *models, state)
    jax.block_until_ready(state)
    jax.effects_barrier()
    return sum(counts) / rounds - counted
