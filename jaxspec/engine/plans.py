"""An engine's plans: the size of its pool, and the shapes of round that run on it."""

import bisect
import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxspec.cache_plan import MAX_AUTOMATA, CachePlan
from jaxspec.decoding.loop import FORCED
from jaxspec.decoding.store import model_specs, pools
from jaxspec.drafts.forced import ForcedDraft
from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import (
    DEFAULT_NODES,
    MAX_DEPTH,
    MAX_HEADROOM,
    Plan,
    Tree,
    check_memory,
    default_tree,
    with_tree,
)
from jaxspec.runtime import devices

POOL_SHARE, CPU_POOL_SHARE = 0.75, 0.25
"""The share of the free memory that the buffers take by default. The rest is for XLA's temporaries."""
SMALL_SNAPSHOT = 0.25
"""A snapshot is kept with every page if it adds no more than this share to the page's bytes."""
CHEAP_ROWS = 256
"""Up to about this many rows, an accelerator's pass can be bound by latency or by memory."""
SHORT_CHAIN = 3


class RoundShape(NamedTuple):
    """A shape of round, and its acceptance rule."""

    plan: Plan
    rule: str
    greedy: bool = False
    """Whether the round leaves out the sampler, and so serves only `Settings.is_plain_greedy` sequences."""


EXTRAS = ("constrained", "trace")
"""The fields of a plan that add work to a round. Only a request that needs one causes it to be compiled."""


def with_extras(plan: Plan, extras: Collection[str]) -> Plan:
    return dataclasses.replace(plan, constrained="constrained" in extras, trace="trace" in extras)


class PoolOptions(NamedTuple):
    """What an engine asks of its cache."""

    sampled: bool
    any_tree: bool
    """Whether every tree must fit, as scoring and the choice of tree need, or only the plan's own."""
    large_snapshots: int
    """How many snapshots to keep, if they are too large to keep one for each page."""
    cache_tokens: int | None = None
    constraints: int = 0
    """How many different constraints there may be."""


def _packs_chunks(plan: Plan) -> bool:
    """Packing costs more compilations, which a CPU's short chunks would seldom repay."""
    return plan.target.packs_chunks and plan.mesh is None and not devices.on_cpu()


def _with_pool(plan: Plan, options: PoolOptions, pages: int) -> Plan:
    windows = tuple(dict.fromkeys(spec.window for _, spec in model_specs(plan) if spec.paged))
    slots = plan.batch // axis_size(plan.mesh, DATA)
    headroom = MAX_HEADROOM if options.any_tree else plan.headroom
    shape = slots, plan.max_context, headroom, plan.chunk, pages, windows
    extras = (
        options.sampled,
        min(options.constraints, plan.batch, MAX_AUTOMATA),
        _packs_chunks(plan),
    )
    paged = dataclasses.replace(plan, cache=CachePlan(*shape, pages, *extras))
    snapshot = sum(buffer.row_bytes for buffer in paged.group("snapshots").values())
    page = sum(paged.buffers[name].row_bytes for name in pools(paged))
    if snapshot <= SMALL_SNAPSHOT * page:
        return paged
    few = CachePlan(*shape, options.large_snapshots, *extras)
    return dataclasses.replace(paged, cache=few)


def device_memory(plan: Plan) -> list[Any]:
    """Return the arguments `taken` and `limit` of `paged_plan`, as process 0 sees them now.

    Arrays other than the weights count in steps of a sixteenth of the memory. A pool that followed them
    more closely would have another size, and need other programs, at every call.
    """

    def measure() -> list[Any]:
        limit, others = devices.memory_bytes(), max(devices.bytes_in_use() - plan.weight_bytes, 0)
        return [plan.weight_bytes + int(others - others % (limit / 16)), limit]

    return on_leader(plan.mesh, measure)


@functools.lru_cache(maxsize=64)
def paged_plan(plan: Plan, options: PoolOptions, taken: int, limit: float) -> Plan:
    """Give a dense plan a paged cache, or raise `PlanError` if none fits.

    Args:
        plan: The plan of a round that has a row for every slot.
        options: What the cache must hold. By default, the pool is as large as the device has room for,
            up to a whole context for each slot.
        taken: The bytes of each device that are not available, the weights included.
        limit: The bytes of each device.
    """
    replicas, least = axis_size(plan.mesh, DATA), -(-plan.max_context // plan.chunk)
    most = least * plan.batch // replicas
    if options.cache_tokens is not None:
        if (tokens := options.cache_tokens) < (needed := replicas * plan.max_context):
            raise PlanError(
                f"cache_tokens={tokens} cannot hold a sequence of max_context={plan.max_context}"
                f"{' on each replica' * (replicas > 1)}. Pass cache_tokens={needed} or more, or a "
                "smaller max_context."
            )
        paged = _with_pool(plan, options, -(-tokens // (replicas * plan.chunk)))
    else:
        room = (limit - taken) * (CPU_POOL_SHARE if devices.on_cpu() else POOL_SHARE)
        if (paged := _with_pool(plan, options, most)).buffer_bytes > room:
            sizes = range(least + 1, most)
            fitting = bisect.bisect(
                sizes, room, key=lambda n: _with_pool(plan, options, n).buffer_bytes
            )
            paged = _with_pool(plan, options, least + fitting)
    check_memory(paged, limit, others=max(taken - paged.weight_bytes, 0))
    return paged


@functools.lru_cache(maxsize=64)
def scoring_round(plan: Plan) -> RoundShape:
    """Return the round that scores: the longest chain, for as many rows as are cheap."""
    replicas = axis_size(plan.mesh, DATA)
    batch = min(plan.batch, replicas * (1 if devices.on_cpu() else CHEAP_ROWS // (MAX_DEPTH + 1)))
    chain = {"depth": MAX_DEPTH, "topk": 1, "nodes": MAX_DEPTH + 1}
    scoring = dataclasses.replace(plan, draft=ForcedDraft.spec, batch=batch, **chain)  # type: ignore[arg-type]
    return RoundShape(scoring, FORCED)


def _batches(plan: Plan) -> list[int]:
    """List the batch sizes to compile, from all the slots down to one row for each replica."""
    replicas = axis_size(plan.mesh, DATA)
    rows = (1, 4, 16, 64, 256, 1024) if devices.on_cpu() else (1, 8, 32, 128, 512, 2048)
    return [plan.batch, *(n * replicas for n in rows if n * replicas < plan.batch)]


def engine_rounds(plan: Plan, adaptive: bool, rule: str) -> list[RoundShape]:
    """List the rounds among which an `Engine` chooses. The first can serve any load.

    Unless `adaptive`, they all have the plan's tree. Under the rejection rule, they have the default chain.
    """
    if adaptive and plan.draft is not None and rule == "rejection":
        plan, adaptive = with_tree(plan, plan.batch, default_tree(plan.draft, 1, chain=True)), False
    plans = [dataclasses.replace(plan, batch=batch) for batch in _batches(plan)]
    if adaptive and plan.draft is not None:
        for batch in _batches(plan):
            rows = batch // axis_size(plan.mesh, DATA)
            chain = with_tree(plan, batch, default_tree(plan.draft, rows, chain=True))
            plans += [chain, dataclasses.replace(chain, depth=0, nodes=1, paused=True)]
            if rows * DEFAULT_NODES <= CHEAP_ROWS:
                plans.append(with_tree(plan, batch, default_tree(plan.draft, 1)))
            if rows > 1 and chain.depth > SHORT_CHAIN:
                plans.append(with_tree(plan, batch, Tree(SHORT_CHAIN)))
    rounds = [RoundShape(plan, rule) for plan in dict.fromkeys(plans)]
    # In a chain, the sampler costs greedy sequences next to nothing, but it slows a tree's search.
    return rounds + [shape._replace(greedy=True) for shape in rounds if shape.plan.topk > 1]
