"""Speculative against plain decoding, timed on the user's own device."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.bench.timing import Workload
from jaxspec.errors import whole_number
from jaxspec.plan import Plan, Tree
from jaxspec.protocols import Draft, Target
from jaxspec.runtime import devices
from jaxspec.runtime.backends import pallas_obstacle
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.prompts import Prompt, encode_prompts


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written each second by a copy far larger than the caches."""
    size, passes = (2**26, 8) if devices.on_cpu() else (2**28, 100)
    copy = jax.jit(lambda x: lax.fori_loop(0, passes, lambda _, x: x + 1, x), donate_argnums=0)
    x, seconds = jnp.arange(size, dtype=jnp.int32).block_until_ready(), []
    for _ in range(4):
        started = time.perf_counter()
        x = copy(x).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * x.nbytes * passes / min(seconds[1:])


def round_bytes(plan: Plan, context: float) -> float:
    """The least that a round reads at a mean context length: weights, and the live caches."""
    weights = plan.target.pass_bytes
    if plan.draft is not None:
        weights += plan.draft.round_bytes + plan.depth * plan.draft.level_bytes
    caches = [
        b for name, b in plan.buffers.items() if name.endswith(".kv") and "capacity" in b.formula
    ]
    # A recurrent state is read once and written once.
    weights += 2 * sum(b.bytes for name, b in plan.buffers.items() if name.endswith(".recurrent"))
    return weights + sum(cache.bytes for cache in caches) * context / plan.size("capacity")


class Measurement(NamedTuple):
    """One way of decoding one batch. Times are medians, and leave out compilation."""

    backend: str
    compile_seconds: float
    first_token_ms: float
    round_ms: float
    tokens_per_second: float
    """Over the whole batch, after the first token."""
    accepted_length: float
    limit_ms: float
    """The bytes that a round must read, over the device's copy bandwidth."""
    share_of_limit: float


def measure(workload: Workload, plan: Plan, repeats: int = 3) -> Measurement:
    """Time a plan, and compare its round with the memory-bandwidth limit."""
    timing = workload.time(plan, repeats)
    context = statistics.mean(map(len, workload.prompts)) + workload.max_new_tokens / 2
    limit_ms = 1e3 * round_bytes(plan, context) / copy_bandwidth()
    timed = {name: x for name, x in timing._asdict().items() if name in Measurement._fields}
    return Measurement(
        plan.backend, limit_ms=limit_ms, share_of_limit=limit_ms / timing.round_ms, **timed
    )


@dataclasses.dataclass(frozen=True)
class Benchmark:
    device: str
    copy_bytes_per_second: float
    batch: int
    prompt_tokens: float
    """The prompts' mean length."""
    max_new_tokens: int
    plain: Measurement
    """On the faster of the backends that run here."""
    tree: Tree | None = None
    speculative: Measurement | None = None
    speedup: float | None = None
    break_even_accepted_length: float | None = None
    """Below this accepted length, speculation is slower than plain decoding."""

    def as_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {k: v._asdict() if isinstance(v, Measurement) else v for k, v in fields}


def bench(
    target: Target,
    prompts: Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    max_new_tokens: int = 128,
    backend: str = "auto",
    repeats: int = 3,
) -> Benchmark:
    """Time the prompts as one batch, with and without the draft. See `generate` for the arguments."""
    whole_number("repeats", repeats, 1)
    ids = encode_prompts(target, prompts)
    # Stop tokens are off, so that both ways decode the same number of tokens.
    workload = Workload(target, draft, ids, max_new_tokens, sampling, backend, (), seed)
    plan = workload.plan(len(ids), tree)
    with_kernels = plan.backend == "pallas" or not pallas_obstacle(target.spec)
    backends = ["pallas", "xla"] if with_kernels else ["xla"]
    plains = [dataclasses.replace(workload, draft=None, backend=name) for name in backends]
    plain = min((measure(w, w.plan(len(ids)), repeats) for w in plains), key=lambda m: m.round_ms)
    result = Benchmark(
        device=jax.local_devices()[0].device_kind,
        copy_bytes_per_second=copy_bandwidth(),
        batch=len(ids),
        prompt_tokens=statistics.mean(map(len, ids)),
        max_new_tokens=max_new_tokens,
        plain=plain,
    )
    if draft is None:
        return result
    speculative = measure(workload, plan, repeats)
    return dataclasses.replace(
        result,
        tree=plan.tree,
        speculative=speculative,
        speedup=speculative.tokens_per_second / plain.tokens_per_second,
        break_even_accepted_length=speculative.round_ms / plain.round_ms,
    )
