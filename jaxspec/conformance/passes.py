"""Runs a target's passes one at a time on given tokens, and checks their results against its spec."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.conformance.common import described
from jaxspec.errors import PlanError
from jaxspec.plan import Plan
from jaxspec.protocols import Activations, Chunk, Nodes, Taps, Target
from jaxspec.runtime import xla_options
from jaxspec.specs import Arrays
from pallas_kernels.mixed_precision import mixed_precision

Stages = list[np.ndarray]
"""The results of a pass, in the order of their computation: each tap, the last hidden state, and
the logits. Each is float32, and has the pass's rows on its leading axes."""


def expect(what: str, array: Any, dtype: str, *shape: int) -> None:
    if described(array) != (wanted := f"{dtype}{list(shape)}"):
        raise PlanError(
            f"{what} is {described(array)}, but the target's spec asks for {wanted}. Make the two "
            "agree. If you changed the weights of a CustomTarget's model, create the target again."
        )


def _stages(
    plan: Plan, target: Target, method: str, out: Activations, rows: tuple[int, ...], taps: Taps
) -> list[Array]:
    spec = plan.target
    expect(f"The hidden state from {method}", out.hidden, spec.dtype, *rows, spec.hidden_size)
    width = len(taps) * spec.hidden_size
    expect(
        f"For {len(taps)} taps, `features` from {method}", out.features, spec.dtype, *rows, width
    )
    logits = target.logits(plan.kernels, out.hidden)
    expect("The result of logits", logits, "float32", *rows, spec.vocab_size)
    return [*jnp.split(out.features, len(taps), axis=-1), out.hidden, logits]


def _all_taps(plan: Plan) -> Taps:
    return tuple(range(plan.target.layers + 1))


def _on_host(stages: list[Array]) -> Stages:
    return [np.asarray(x).astype(np.float32) for x in stages]


@xla_options.jit
def _prefill(plan: Plan, target: Target, cache: Arrays, *fields: Array) -> tuple[Any, Arrays]:
    out, cache = target.prefill(plan.kernels, cache, Chunk(*fields), _all_taps(plan))
    plan.check_group("target", cache)
    return _stages(plan, target, "prefill", out, (plan.chunk,), _all_taps(plan)), cache


def prefill(plan: Plan, target: Target, prompts: list[np.ndarray]) -> tuple[list[Stages], Arrays]:
    """Prefill one prompt for each of the plan's sequences. Returns their stages and the cache."""
    cache, results = plan.allocate("target"), []
    for sequence, ids in enumerate(prompts):
        chunks = []
        for start in range(0, len(ids), plan.chunk):
            part = ids[start : start + plan.chunk]
            place = np.array([sequence, start, len(part)], np.int32)
            padded = np.pad(part, (0, plan.chunk - len(part)))
            stages, cache = _prefill(plan, target, cache, *place, padded)
            chunks.append([x[: len(part)] for x in _on_host(stages)])
        results.append([np.concatenate(parts) for parts in zip(*chunks, strict=True)])
    return results, cache


def _verify_and_commit(
    plan: Plan, taps: Taps, target: Target, cache: Arrays, nodes: Nodes
) -> tuple[list[Array], Arrays]:
    out, records = target.verify(plan.kernels, cache, nodes, taps)
    path, count = nodes.path[:, -1], nodes.depth[:, -1] + 1
    cache = target.commit(plan.kernels, cache, records, nodes.committed, path, count)
    plan.check_group("target", cache)
    if nodes.tokens.shape[1] == plan.nodes:
        plan.check_group("records", records)
    return _stages(plan, target, "verify", out, nodes.tokens.shape, taps), cache


_round = xla_options.jit(_verify_and_commit, static_argnums=(0, 1))


def verify(
    plan: Plan,
    target: Target,
    cache: Arrays,
    lengths: np.ndarray,
    tokens: np.ndarray,
    paths: tuple[tuple[int, ...], ...] = ((0,),),
    taps: Taps | None = None,
) -> tuple[Stages, Arrays]:
    """Verify the tree whose nodes have these `paths`, and commit the path of its last node."""
    longest = max(map(len, paths))
    depth = np.array([len(path) - 1 for path in paths], np.int32)
    padded = np.array([path + path[-1:] * (longest - len(path)) for path in paths], np.int32)
    nodes = Nodes(tokens, lengths, *(np.stack([x] * len(tokens)) for x in (depth, padded)))  # type: ignore[arg-type]
    stages, cache = _round(plan, taps or _all_taps(plan), target, cache, nodes)
    return _on_host(stages), cache


@functools.partial(xla_options.jit, static_argnums=(0, 1))
def _read(plan: Plan, start: int, target: Any, tokens: Array) -> list[Array]:
    kernels, taps = mixed_precision(plan.target.dtype), _all_taps(plan)
    out = target.read(kernels, tokens, taps, **({"start": start} if start else {}))
    return _stages(plan, target, "read", out, tokens.shape, taps)


def read(plan: Plan, target: Target, tokens: np.ndarray, start: int = 0) -> Stages:
    """Run whole sequences as training does. Only a `BaseTarget` takes a `start`."""
    return _on_host(_read(plan, start, target, tokens))
