"""The gated delta rule, in XLA: one step routine for decoding, and a chunked form for prompts.

A value head's state is `[key, value]`. A step decays it, moves the value stored under the row's key
towards the row's value, and reads it with the row's query.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import narrow_exp, no_fma, ordered_sum, pad_axis

CHUNK = 64
WIDTH = 128
"""Of a head's keys and values, where the kernels run."""
COLUMNS = 32
"""The value columns of a head that one thread block of the kernels takes."""

States = Float[Array, "*lanes heads key value"]


class DeltaSteps(NamedTuple):
    """What rows do to the state, in float32. Value head `h` reads key head `h // group`."""

    keys: Float[Array, "*rows key_heads key"]
    values: Float[Array, "*rows heads value"]
    log_decay: Float[Array, "*rows heads"]
    beta: Float[Array, "*rows heads"]


def where_live(live: Array, x: Array) -> Array:
    """Zeros wherever `live`, which has the leading axes of `x`, is false."""
    return jnp.where(live.reshape(live.shape + (1,) * (x.ndim - live.ndim)), x, 0)


def _for_value_heads(x: Array, heads: int) -> Array:
    return jnp.repeat(x, heads // x.shape[-2], axis=-2)


def _read(state: States, keys: Array) -> Float[Array, "*lanes heads value"]:
    keys = _for_value_heads(keys, state.shape[-3])
    return ordered_sum(no_fma(state * keys[..., None]).swapaxes(-1, -2))


def _advance(state: States, step: DeltaSteps) -> States:
    """The one step of plain decoding, verify and commit. Every rounding in it is pinned."""
    state = no_fma(state * narrow_exp(step.log_decay)[..., None, None])
    change = (step.values - _read(state, step.keys)) * step.beta[..., None]
    keys = _for_value_heads(step.keys, state.shape[-3])
    return state + no_fma(keys[..., None] * change[..., None, :])


def _replay(state: States, records: DeltaSteps, path: Array, first: Array, end: Array) -> States:
    """Take each sequence through the records at `path[first:end]`. Arrays lead with the batch."""
    sequences = jnp.arange(len(path))

    def one(index: Array, state: States) -> States:
        step = jax.tree.map(lambda x: x[sequences, path[:, index]], records)
        live = ((index >= first) & (index < end)).reshape(-1, *[1] * (state.ndim - 1))
        return jnp.where(live, _advance(state, step), state)

    return (
        one(jnp.int32(0), state)
        if path.shape[1] == 1
        else lax.fori_loop(first.min(), end.max(), one, state)
    )


def verify_tree(
    states: Float[Array, "batch layers heads key value"],
    layer: Int[Array, ""] | int,
    lengths: Int[Array, " batch"],
    queries: Float[Array, "batch nodes key_heads key"],
    records: DeltaSteps,
    path: Int[Array, "batch nodes path"],
    depth: Int[Array, "batch nodes"],
) -> Float[Array, "batch nodes heads value"]:
    """Each node's output after the records on its path. The committed state is only read.

    A node that follows its parent takes one step. Any other starts again from the committed state, so
    no state is kept for a node. A sequence of length 0 starts from zeros.
    """
    state = where_live(lengths > 0, states[:, layer])

    def visit(
        carry: tuple[States, Array], node: tuple[Array, ...]
    ) -> tuple[tuple[States, Array], Array]:
        (latest, record), (query, path, depth) = carry, node
        parent, own = jnp.take_along_axis(
            path, jnp.stack([jnp.maximum(depth - 1, 0), depth], 1), 1
        ).T
        follows = (depth > 0) & (parent == record)
        start = jnp.where(follows[:, None, None, None], latest, state)
        latest = _replay(start, records, path, depth * follows, depth + 1)
        return (latest, own), _read(latest, query)

    nodes = tuple(x.swapaxes(0, 1) for x in (queries, path, depth))
    return lax.scan(visit, (state, jnp.full(len(state), -1, jnp.int32)), nodes)[1].swapaxes(0, 1)


def commit_path(
    states: Float[Array, "batch layers heads key value"],
    lengths: Int[Array, " batch"],
    records: DeltaSteps,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
) -> States:
    """Replay the first `count` records of each path, in all layers at once.

    The records are `[batch, rows, layers, ...]`.
    """
    return _replay(where_live(lengths > 0, states), records, path, jnp.zeros_like(count), count)


def _dot(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision=lax.Precision.HIGHEST)


def _one_chunk(state: States, chunk: tuple[Array, DeltaSteps]) -> tuple[States, Array]:
    """The chunk's steps at once, through one triangular solve (Yang et al., 2024)."""
    queries, (keys, values, log_decay, beta) = chunk
    queries, keys = (_for_value_heads(x, len(state)) for x in (queries, keys))
    earlier = jnp.tril(jnp.ones((len(keys), len(keys)), jnp.float32))
    total, beta = _dot("ij,jh->hi", earlier, log_decay), beta.T[..., None]
    # Masked before the exponential, which would overflow above the diagonal.
    decay = jnp.exp(jnp.where(earlier[None] > 0, total[:, :, None] - total[:, None], -jnp.inf))
    survival = jnp.exp(total)[..., None]
    missing = values.swapaxes(0, 1) - no_fma(survival * _dot("ihk,hkv->hiv", keys, state))
    overlap = beta * decay * _dot("ihk,jhk->hij", keys, keys)
    changes = jax.scipy.linalg.solve_triangular(
        overlap, beta * missing, lower=True, unit_diagonal=True
    )
    out = no_fma(survival * _dot("ihk,hkv->hiv", queries, state))
    out += _dot("hij,hjv->hiv", decay * _dot("ihk,jhk->hij", queries, keys), changes)
    state = no_fma(survival[:, -1:] * state) + _dot(
        "jhk,hjv->hkv", keys, decay[:, -1, :, None] * changes
    )
    return state, out.swapaxes(0, 1)


def run_prompt(
    state: Float[Array, "heads key value"],
    queries: Float[Array, "rows key_heads key"],
    steps: DeltaSteps,
) -> tuple[States, Float[Array, "rows heads value"]]:
    """The state after consecutive rows, and their outputs. It sums in another order than the steps do.

    A row with no decay and no strength is padding, and leaves the state as it is.
    """
    chunks = jax.tree.map(
        lambda x: pad_axis(x, 0, CHUNK).reshape(-1, CHUNK, *x.shape[1:]), (queries, steps)
    )
    state, out = lax.scan(_one_chunk, state, chunks)
    return state, out.reshape(-1, *out.shape[2:])[: len(queries)]
