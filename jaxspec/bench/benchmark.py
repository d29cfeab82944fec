"""`jaxspec bench`: speculative decoding timed against plain decoding on the user's own device."""

import dataclasses
import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.bench.expert_traffic import further_expert_bytes
from jaxspec.bench.timing import time_plan, timed_plan
from jaxspec.engine.request import Request
from jaxspec.errors import whole_number
from jaxspec.plan import Plan, Tree
from jaxspec.runtime import devices
from jaxspec.runtime.backends import pallas_obstacle
from jaxspec.runtime.devices import default_device


@functools.cache
def copy_bandwidth() -> float:
    """Measure the device's memory bandwidth, in bytes read plus bytes written per second.

    The measurement repeatedly updates an array that is far larger than the hardware's caches.
    """
    size, passes = (2**26, 8) if devices.on_cpu() else (2**28, 100)
    copy = jax.jit(lambda x: lax.fori_loop(0, passes, lambda _, x: x + 1, x), donate_argnums=0)
    x, seconds = jnp.arange(size, dtype=jnp.int32).block_until_ready(), []
    for _ in range(4):
        started = time.perf_counter()
        x = copy(x).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * x.nbytes * passes / min(seconds[1:])


def round_bytes(plan: Plan, context: float) -> float:
    """A lower bound on the memory traffic of one round, at a mean context of `context` tokens.

    The bound counts the weights, the filled part of the KV caches, and one read and one write of
    each recurrent state. Of a mixture's experts, it counts only those of a single token.
    """
    weights = plan.target.pass_bytes
    if plan.draft is not None:
        weights += plan.draft.round_bytes + plan.depth * plan.draft.level_bytes
    buffers = plan.buffers.items()
    caches = [b for name, b in buffers if name.endswith(".kv") and "capacity" in b.formula]
    weights += 2 * sum(b.bytes for name, b in buffers if name.endswith(".recurrent"))
    return weights + sum(cache.bytes for cache in caches) * context / plan.size("capacity")


def measure(request: Request, plan: Plan, repeats: int = 3) -> dict[str, Any]:
    """Time a plan, and return the fields of its `Timing` with the memory-bandwidth limit.

    `limit_ms` is the time that a round would take at full memory bandwidth, and `share_of_limit` is
    the fraction of that bandwidth that the plan reaches.
    """
    timing = time_plan(request, plan, repeats)
    context = statistics.mean(map(len, request.prompts)) + (request.max_new_tokens or 0) / 2
    traffic = round_bytes(plan, context) + further_expert_bytes(request, plan)
    limit_ms = 1e3 * traffic / copy_bandwidth()
    limits = {"limit_ms": limit_ms, "share_of_limit": limit_ms / timing.round_ms}
    return {"backend": plan.backend} | timing._asdict() | limits


def bench(request: Request, tree: Tree | None = None, repeats: int = 3) -> dict[str, Any]:
    """Time the prompts as one batch, with and without the draft. The result is ready for JSON.

    Plain decoding is timed on each backend that the device supports, and the faster is the
    baseline. Stop tokens are ignored, so that all runs decode the same number of tokens. Below the
    result's `break_even_accepted_length`, speculation is slower than plain decoding.
    """
    whole_number("repeats", repeats, 1)
    request, batch = request.replace(stop_ids=()), len(request.prompts)
    plan, backends = timed_plan(request, batch, tree), ["xla"]
    if plan.backend != "xla" or not pallas_obstacle(request.target.spec):
        # The baseline gets the fastest kernels, even if the portable ones were asked for.
        backends.insert(0, "pallas")
    plains = [request.replace(draft=None, backend=name) for name in backends]
    measured = [measure(plain, timed_plan(plain, batch), repeats) for plain in plains]
    plain = min(measured, key=lambda measurement: measurement["round_ms"])
    drafted = None if request.draft is None else measure(request, plan, repeats)
    return {
        "device": default_device().device_kind,
        "copy_bytes_per_second": copy_bandwidth(),
        "batch": batch,
        "prompt_tokens": statistics.mean(map(len, request.prompts)),
        "max_new_tokens": request.max_new_tokens,
        "plain": plain,
        "tree": drafted and dataclasses.asdict(plan.tree),
        "speculative": drafted,
        "speedup": drafted and drafted["tokens_per_second"] / plain["tokens_per_second"],
        "break_even_accepted_length": drafted and drafted["round_ms"] / plain["round_ms"],
    }
