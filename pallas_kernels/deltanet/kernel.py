"""The kernels for the gated delta rule.

A thread block keeps 32 value columns of one head's state in registers. The columns are independent
of one another, and each lies within one warp, so a step needs no barrier between warps. Verify and
commit both step through `_Block.replay`, so they get the same bits.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.deltanet.reference import DeltaSteps
from pallas_kernels.mosaic import Launcher, broadcast, load, store

COLUMNS = 32
"""The number of a head's value columns that one thread block handles."""
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((8, COLUMNS), (8, 8), (2,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1
)
_BY_KEY, _BY_VALUE = _STATE.reduce(1), _STATE.reduce(0)


class _Block:
    """One thread block's slice of the recurrent state, and the records that update it."""

    def __init__(self, records: DeltaSteps) -> None:
        self.records = records
        self.sequence, self.head = lax.axis_index("sequence"), lax.axis_index("head")
        self.key_head = lax.div(self.head, records.values.shape[-2] // records.keys.shape[-2])
        self.columns = pl.ds(lax.axis_index("columns") * COLUMNS, COLUMNS)

    def state(self, states_ref: Any, layer: Array) -> Any:
        return states_ref.at[self.sequence, layer, self.head, :, self.columns]

    def committed(self, states_ref: Any, layer: Array, lengths_ref: Any) -> Array:
        """Load the slice's committed state, or zeros for an empty sequence."""
        state = load(self.state(states_ref, layer), _STATE)
        return jnp.where(lengths_ref[self.sequence] > 0, state, 0)

    def replay(self, state: Array, path_ref: Any, first: Any, end: Array, *layer: Array) -> Array:
        """Apply the records at `path_ref[first:end]`. Pass `layer` if they have a layer axis."""
        records = self.records

        def step(index: Array, state: Array) -> Array:
            row = (self.sequence, path_ref[index], *layer)
            key = load(records.keys.at[*row, self.key_head], _BY_KEY)
            keys = broadcast(key, state.shape, 0, _STATE)
            values = load(records.values.at[*row, self.head, self.columns], _BY_VALUE)
            # The barrier leaves the last add only one possible FMA, so both kernels round alike.
            state = lax.optimization_barrier(state * jnp.exp(records.log_decay[*row, self.head]))
            change = (values - jnp.sum(state * keys, axis=0)) * records.beta[*row, self.head]
            return state + keys * broadcast(change, state.shape, 1, _STATE)

        return lax.fori_loop(first, end, step, state)


@functools.partial(jax.jit, static_argnames="launch")
def verify_tree(
    launch: Launcher,
    states: Array,
    layer: Array,
    lengths: Array,
    queries: Array,
    records: DeltaSteps,
    path: Array,
    depth: Array,
) -> Array:
    """See `pallas_kernels.deltanet.reference.verify_tree`."""
    (batch, _, heads, _, width), nodes = states.shape, depth.shape[1]

    def body(states_ref: Any, layer_ref: Any, lengths_ref: Any, *refs: Any) -> None:
        queries_ref, records, path_ref, depth_ref, out_ref = refs
        block = _Block(records)
        committed = block.committed(states_ref, layer_ref[0], lengths_ref)

        def visit(node: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (state, latest), here = carry, (block.sequence, node)
            own_path, last = path_ref.at[here], depth_ref[here]
            follows = (last > 0) & (own_path[jnp.maximum(last - 1, 0)] == latest)
            query = load(queries_ref.at[*here, block.key_head], _BY_KEY)
            state, first = jnp.where(follows, state, committed), jnp.where(follows, last, 0)
            state = block.replay(state, own_path, first, last + 1)
            read = jnp.sum(state * broadcast(query, state.shape, 0, _STATE), axis=0)
            store(out_ref.at[*here, block.head, block.columns], read)
            return state, own_path[last]

        lax.fori_loop(0, nodes, visit, (committed, jnp.int32(-1)))

    return launch(
        body,
        "delta_verify",
        out_type=jax.ShapeDtypeStruct((batch, nodes, heads, width), jnp.float32),
        grid=(batch, heads, width // COLUMNS),
        grid_names=("sequence", "head", "columns"),
    )(states, layer.reshape(1), lengths, queries, records, path, depth)


@functools.partial(jax.jit, static_argnames="launch")
def commit_path(
    launch: Launcher, states: Array, lengths: Array, records: DeltaSteps, path: Array, count: Array
) -> Array:
    """See `pallas_kernels.deltanet.reference.commit_path`. The states are updated in place."""
    batch, layers, heads, _, width = states.shape
    states_ref = jax.new_ref(states)

    def body(lengths_ref: Any, records: DeltaSteps, path_ref: Any, count_ref: Any) -> None:
        block, layer = _Block(records), lax.axis_index("layer")
        state = block.committed(states_ref, layer, lengths_ref)
        own_path, end = path_ref.at[block.sequence], count_ref[block.sequence]
        state = block.replay(state, own_path, 0, end, layer)
        store(block.state(states_ref, layer), state)

    launch(
        body,
        "delta_commit",
        out_type=(),
        grid=(layers, heads, width // COLUMNS, batch),
        grid_names=("layer", "head", "columns", "sequence"),
    )(lengths, records, path, count)
    return jax.freeze(states_ref)
