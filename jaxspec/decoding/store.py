"""The store: the arrays that an engine keeps on the device, keyed by their names in the plan.

It holds the pools of KV pages, a row for each slot (`slots.*`), the prefix cache's snapshots
(`snapshots.*`), and the latest packed pass's activations and logits (`packed.*`).

A program copies the rows that it works on out of the store, and writes them back at its end. So a
sequence that sits out a call is left exactly as it was.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxspec.plan import Plan
from jaxspec.specs import Arrays, BufferSpec

MODELS = ("target", "draft")
IDLE = -1
"""The slot or snapshot of a row that has no work."""


def model_specs(plan: Plan) -> Iterator[tuple[str, BufferSpec]]:
    """Yield each buffer that the target or the draft declares, with its group."""
    yield from (("target", spec) for spec in plan.target.cache)
    yield from (("draft", spec) for spec in (plan.draft.state if plan.draft else ()))


def pools(plan: Plan) -> dict[str, int]:
    """Map the name of each paged buffer to the index of its page table."""
    assert plan.cache is not None
    paged = [(group, spec) for group, spec in model_specs(plan) if spec.paged]
    return {f"{group}.{spec.name}": plan.cache.windows.index(spec.window) for group, spec in paged}


def stored_names(plan: Plan, *row_groups: str) -> list[str]:
    """Name the buffers that all sequences share, pools included, and those of `row_groups`."""
    shared = [(g, spec) for g, spec in model_specs(plan) if spec.paged or "batch" not in spec.axes]
    names = [f"{group}.{spec.name}" for group, spec in shared]
    names += [f"{group}.{name}" for group in row_groups for name in plan.group(group)]
    return [name for name in names if plan.buffers[name].bytes]


def _at(plan: Plan, name: str, rows: Array) -> tuple[slice | Array, ...]:
    """Index `rows` of a stored array. Each idle row gets an index of its own that is out of bounds."""
    axis, shape = plan.buffers[name].batch_axis, plan.buffers[name].shape
    assert axis is not None
    return *[slice(None)] * axis, jnp.where(rows == IDLE, shape[axis] + jnp.arange(len(rows)), rows)


def read_rows(plan: Plan, store: Arrays, group: str, rows: Array) -> Arrays:
    """Check the store against the plan, and copy `rows` of a group's arrays. An idle row gets zeros."""
    prefix = f"{group}."
    for name, array in store.items():
        plan.check(name, array)
    return {
        name.removeprefix(prefix): x.at[_at(plan, name, rows)].get(mode="fill", fill_value=0)
        for name, x in store.items()
        if name.startswith(prefix)
    }


def write_rows(plan: Plan, store: Arrays, group: str, rows: Array, values: Arrays) -> Arrays:
    """Write `values` to `rows` of a group's arrays, and replace the shared arrays among them."""
    written = dict(store)
    for name, value in values.items():
        if (stored := f"{group}.{name}") in store:
            place = store[stored].at[_at(plan, stored, rows)]
            written[stored] = place.set(value, mode="drop", unique_indices=True)
        elif name in store:
            written[name] = value
    return written


def model_states(plan: Plan, store: Arrays, rows: Arrays, tables: Array) -> tuple[Arrays, Arrays]:
    """Assemble the target's cache and the draft's state from the store, some rows and their pages.

    The store lacks a draft's buffer if it was planned with another tree, and the buffer's shape
    depends on that. Such a buffer is scratch for the tree, and starts as zeros.
    """
    assert plan.cache is not None
    states, found = {group: plan.allocate(group) for group in MODELS}, store | rows
    for group, spec in model_specs(plan):
        states[group][spec.name] = found.get(f"{group}.{spec.name}", states[group][spec.name])
        if spec.paged:
            states[group][spec.table] = tables[:, plan.cache.windows.index(spec.window)]
    for group, arrays in states.items():
        plan.check_group(group, arrays)
    return states["target"], states["draft"]


def named(**groups: Arrays) -> Arrays:
    """Merge groups of arrays, with each one's group before its name."""
    return {f"{group}.{name}": x for group, arrays in groups.items() for name, x in arrays.items()}
