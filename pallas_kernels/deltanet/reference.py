"""The reference for the gated delta rule: single steps for decoding, and chunks for prefill.

Each value head has a `[key, value]` matrix as its recurrent state. A token's step decays the state,
moves the value stored under the token's key towards the token's value by the fraction `beta`, and
then reads the state with the token's query.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.batch_invariant import narrow_exp, no_fma, ordered_sum, pad_axis

CHUNK = 64
WIDTH = 128
"""The only width of a head's keys and values that the kernels support."""

States = Float[Array, "*lanes heads key value"]


class DeltaSteps(NamedTuple):
    """Each token's inputs to the recurrence, in float32.

    Verify sets these aside as its records, and commit replays the accepted ones. Value head `h`
    reads key head `h // (heads // key_heads)`.
    """

    keys: Float[Array, "*rows key_heads key"]
    values: Float[Array, "*rows heads value"]
    log_decay: Float[Array, "*rows heads"]
    beta: Float[Array, "*rows heads"]


def where_live(live: Array, x: Array) -> Array:
    """Zero `x` wherever `live` is false. `live` has the leading axes of `x`."""
    return jnp.where(live.reshape(live.shape + (1,) * (x.ndim - live.ndim)), x, 0)


def _for_value_heads(x: Array, heads: int) -> Array:
    return jnp.repeat(x, heads // x.shape[-2], axis=-2)


def _read(state: States, keys: Array) -> Float[Array, "*lanes heads value"]:
    keys = _for_value_heads(keys, state.shape[-3])
    return ordered_sum(no_fma(state * keys[..., None]).swapaxes(-1, -2))


def _advance(state: States, step: DeltaSteps) -> States:
    """Apply one token's step to the state.

    Plain decoding, verify and commit all use this function. Its roundings and the order of its sums
    are fixed, so the three get the same bits.
    """
    state = no_fma(state * narrow_exp(step.log_decay)[..., None, None])
    change = (step.values - _read(state, step.keys)) * step.beta[..., None]
    keys = _for_value_heads(step.keys, state.shape[-3])
    return state + no_fma(keys[..., None] * change[..., None, :])


def _replay(state: States, records: DeltaSteps, path: Array, first: Array, end: Array) -> States:
    """Apply the records at `path[first:end]` to each sequence's state. The batch axis is first."""
    sequences = jnp.arange(len(path))

    def apply_record(index: Array, state: States) -> States:
        step = jax.tree.map(lambda x: x[sequences, path[:, index]], records)
        live = ((index >= first) & (index < end)).reshape(-1, *[1] * (state.ndim - 1))
        return jnp.where(live, _advance(state, step), state)

    if path.shape[1] == 1:
        return apply_record(jnp.int32(0), state)
    return lax.fori_loop(first.min(), end.max(), apply_record, state)


def verify_tree(
    states: Float[Array, "batch layers heads key value"],
    layer: Int[Array, ""] | int,
    lengths: Int[Array, " batch"],
    queries: Float[Array, "batch nodes key_heads key"],
    records: DeltaSteps,
    path: Int[Array, "batch nodes path"],
    depth: Int[Array, "batch nodes"],
) -> Float[Array, "batch nodes heads value"]:
    """Compute each node's output by applying the records on its path to the committed state.

    The committed state is only read, and no state is stored for a node. A node that comes directly
    after its parent takes one step from the parent's state. Any other node replays its whole path.
    A sequence of length 0 starts from zeros.
    """
    state = where_live(lengths > 0, states[:, layer])

    def visit(
        carry: tuple[States, Array], node: tuple[Array, ...]
    ) -> tuple[tuple[States, Array], Array]:
        (latest, record), (query, path, depth) = carry, node
        last_two = jnp.stack([jnp.maximum(depth - 1, 0), depth], 1)
        parent, own = jnp.take_along_axis(path, last_two, 1).T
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
    """Apply all of a chunk's steps at once, through one triangular solve (Yang et al., 2024)."""
    queries, (keys, values, log_decay, beta) = chunk
    queries, keys = (_for_value_heads(x, len(state)) for x in (queries, keys))
    causal = jnp.tril(jnp.ones((len(keys), len(keys)), jnp.float32))
    total, beta = _dot("ij,jh->hi", causal, log_decay), beta.T[..., None]
    # Masked before the exponential, which would overflow above the diagonal.
    decay = jnp.exp(jnp.where(causal[None] > 0, total[:, :, None] - total[:, None], -jnp.inf))
    state_decay = jnp.exp(total)[..., None]
    errors = values.swapaxes(0, 1) - no_fma(state_decay * _dot("ihk,hkv->hiv", keys, state))
    overlap = beta * decay * _dot("ihk,jhk->hij", keys, keys)
    changes = jax.scipy.linalg.solve_triangular(
        overlap, beta * errors, lower=True, unit_diagonal=True
    )
    out = no_fma(state_decay * _dot("ihk,hkv->hiv", queries, state))
    out += _dot("hij,hjv->hiv", decay * _dot("ihk,jhk->hij", queries, keys), changes)
    decayed = no_fma(state_decay[:, -1:] * state)
    state = decayed + _dot("jhk,hjv->hkv", keys, decay[:, -1, :, None] * changes)
    return state, out.swapaxes(0, 1)


def run_prompt(
    state: Float[Array, "heads key value"],
    queries: Float[Array, "rows key_heads key"],
    steps: DeltaSteps,
) -> tuple[States, Float[Array, "rows heads value"]]:
    """Run the recurrence over consecutive prompt tokens. Return the final state and their outputs.

    This chunked form sums in a different order than single steps do, so its bits differ from
    theirs. A row whose `log_decay` and `beta` are zero is padding, and leaves the state unchanged.
    """
    chunks = jax.tree.map(
        lambda x: pad_axis(x, 0, CHUNK).reshape(-1, CHUNK, *x.shape[1:]), (queries, steps)
    )
    state, out = lax.scan(_one_chunk, state, chunks)
    return state, out.reshape(-1, *out.shape[2:])[: len(queries)]
