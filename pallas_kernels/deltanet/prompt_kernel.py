"""The kernel that runs the gated delta rule over a chunk of a prompt, in one launch.

A thread block keeps 32 value columns of one head's state in registers for the whole chunk, and steps
through the tokens in float32. The state is held transposed, so that a thread loads four elements of a
key at once.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.deltanet.reference import COLUMNS, DeltaSteps
from pallas_kernels.gpu.layouts import BY_ROW, IN_EACH_WARP
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import Launcher, broadcast, load, store

STAGES, TOKENS, UNROLL = 2, 32, 4
"""The stages of the pipeline, the tokens in a stage, and the tokens in one turn of the inner loop."""
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
_BY_VALUE, _BY_KEY = _STATE.reduce(1), _STATE.reduce(0)


class _Tokens(NamedTuple):
    """The inputs of some tokens, for one head."""

    queries: Any  # [tokens, key]
    keys: Any  # [tokens, key]
    values: Any  # [tokens, columns]
    decay: Any  # [tokens]
    beta: Any  # [tokens]


def _step(state: Array, tokens: _Tokens, row: Array) -> tuple[Array, Array]:
    """Apply one token's step to a `[value, key]` state. Return the new state and the token's output."""
    query, key = (broadcast(load(x.at[row], _BY_KEY), state.shape, 1, _STATE) for x in tokens[:2])
    value, decay = load(tokens.values.at[row], _BY_VALUE), tokens.decay[row]
    change = (value - jnp.sum(state * key, axis=1) * decay) * tokens.beta[row]
    state = state * decay + key * broadcast(change, state.shape, 0, _STATE)
    return state, jnp.sum(state * query, axis=1)


def _run_stage(state: Array, tokens: _Tokens) -> tuple[Array, Array]:
    """Step through a stage. Its outputs are gathered as `[value, token]`, since a store costs barriers."""
    shape = (COLUMNS, TOKENS)
    place = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_STATE)

    def turn(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, outputs = carry
        for row in (index * UNROLL + offset for offset in range(UNROLL)):
            state, out = _step(state, tokens, row)
            outputs = jnp.where(place == row, broadcast(out, shape, 0, _STATE), outputs)
        return state, outputs

    empty = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _STATE)
    return lax.fori_loop(0, TOKENS // UNROLL, turn, (state, empty))


@functools.partial(jax.jit, static_argnames="launch")
def run_prompt(
    launch: Launcher, state: Array, queries: Array, steps: DeltaSteps
) -> tuple[Array, Array]:
    """See `pallas_kernels.deltanet.reference.run_prompt`."""
    rows, (heads, key, width) = len(queries), state.shape
    queries, steps = jax.tree.map(lambda x: pad_axis(x, 0, TOKENS), (queries, steps))
    inputs = _Tokens(queries, steps.keys, steps.values, jnp.exp(steps.log_decay).T, steps.beta.T)
    count = len(queries) // TOKENS
    ring = Pipeline(launch, min(STAGES, count), copies=0, others=len(inputs))

    def body(state_ref: Any, inputs: _Tokens, after_ref: Any, out_ref: Any, *scratch: Any) -> None:
        head, columns = lax.axis_index("head"), pl.ds(lax.axis_index("columns") * COLUMNS, COLUMNS)
        key_head = lax.div(head, heads // queries.shape[1])
        (ready, *buffers), layouts = scratch, (BY_ROW,) * 3 + (IN_EACH_WARP,) * 2
        pipeline = ring.bind(ready)

        def fetch(step: Any) -> None:
            span, slot = pl.ds(step * TOKENS, TOKENS), pipeline.slot(step)
            places = [(span, key_head)] * 2 + [(span, head, columns)] + [(head, span)] * 2
            for source, at, buffer, layout in zip(inputs, places, buffers, layouts, strict=True):
                pipeline.copy_any(source.at[at], buffer.at[slot], slot, layout)

        def run_stage(step: Array, state: Array) -> Array:
            slot = pipeline.slot(step)
            pipeline.wait(slot, step, count)
            state, outputs = _run_stage(state, _Tokens(*(x.at[slot] for x in buffers)))
            pipeline.refill(step, count, fetch, loaded=True)
            store(out_ref.at[head, columns, pl.ds(step * TOKENS, TOKENS)], outputs)
            return state

        pl.loop(0, ring.stages)(fetch)
        first = load(state_ref.at[head, columns], _STATE)
        store(after_ref.at[head, columns], lax.fori_loop(0, count, run_stage, first))

    shapes = [(TOKENS, key)] * 2 + [(TOKENS, COLUMNS)] + [(TOKENS,)] * 2
    after, out = launch(
        body,
        "delta_prompt",
        out_type=[
            jax.ShapeDtypeStruct((heads, width, n), jnp.float32) for n in (key, len(queries))
        ],
        grid=(heads, width // COLUMNS),
        grid_names=("head", "columns"),
        scratch_types=[
            ring.barriers,
            *(plgpu.SMEM((ring.stages, *x), jnp.float32) for x in shapes),
        ],
    )(state.swapaxes(1, 2), inputs)
    return after.swapaxes(1, 2), jnp.moveaxis(out, 2, 0)[:rows]
