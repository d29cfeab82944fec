"""The kernel that runs the gated delta rule over a prompt's tokens, in its chunked form.

A thread block keeps 64 value columns of one head's state in registers, in float32, and takes 64 tokens at
a time through the tensor cores. The state and everything derived from it are held transposed, with values
along the rows, so that one product feeds the next from registers.

Every operand of a product, the state included, is rounded to float16. They all derive from normalised
inputs, so they need little range, and bfloat16 would give errors of several percent if the keys are alike.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.deltanet.reference import CHUNK, DeltaSteps
from pallas_kernels.gpu.layouts import SWIZZLED, TILE, WGMMA, load_transposed, store_transposed
from pallas_kernels.gpu.pipeline import commit_smem
from pallas_kernels.gpu.tensor_cores import Transposed, products
from pallas_kernels.mosaic import Launcher, broadcast, load, store

_SQUARE, _ROWS, _COLUMNS = (CHUNK, CHUNK), 0, 1


class _Tokens(NamedTuple):
    """The queries and the `DeltaSteps` of some tokens, in global memory."""

    queries: Any
    keys: Any
    values: Any
    log_decay: Any  # the tokens are the last axis of this and of `beta`
    beta: Any


class _Shared(NamedTuple):
    """What a thread block holds of one chunk in shared memory. The squares are `[token, earlier token]`."""

    queries: Any  # [token, key]
    keys: Any  # [token, key]
    total: Any  # the running sum of the log decay, in float32
    scores: Any  # query . earlier key, times the decay between the two
    overlap: Any  # key . earlier key, times that decay and the token's beta
    inverse: Any  # the inverse of (identity + overlap)


def _along(axis: int, ref: Any) -> Array:
    """Load a number for each token, and lay the numbers along one axis of a square."""
    return broadcast(load(ref, WGMMA.reduce(1 - axis)), _SQUARE, axis, WGMMA)


def _indices() -> list[Array]:
    return [plgpu.broadcasted_iota(jnp.int32, _SQUARE, x, layout=WGMMA) for x in (_ROWS, _COLUMNS)]


def _share(launch: Launcher, ref: Any, value: Array) -> None:
    store(ref, value.astype(ref.dtype))
    commit_smem(launch)


def _times(launch: Launcher, x: Array, ref: Any) -> Array:
    """Return `x @ ref.T`."""
    return products(launch, [x.astype(jnp.float16)], ref)[0]


def _invert(launch: Launcher, shared: _Shared) -> None:
    """Fill in `inverse`, starting from the 2 x 2 blocks on its diagonal and doubling their size.

    Summing the powers of `-overlap` would give the same matrix. But those powers are huge when the keys
    repeat, and rounding them would ruin the sum.
    """
    row, column = _indices()

    def double(level: Array, inverse: Array) -> Array:
        joins_blocks = (row ^ column) >> level == 1
        left = _times(launch, inverse, Transposed(shared.overlap))
        corner = _times(launch, left, Transposed(shared.inverse))
        inverse = jnp.where(joins_blocks, -corner, inverse)
        _share(launch, shared.inverse, inverse)
        return inverse

    pairs = jnp.where((row ^ column) == 1, -load(shared.overlap, WGMMA).astype(jnp.float32), 0)
    inverse = jnp.where(row == column, 1, pairs)
    _share(launch, shared.inverse, inverse)
    lax.fori_loop(1, CHUNK.bit_length() - 1, double, inverse)


def _prepare(launch: Launcher, shared: _Shared, chunk: _Tokens) -> None:
    """Fill shared memory from one chunk of one head. None of this depends on the state."""
    row, column = _indices()
    log_decay, beta = _along(_COLUMNS, chunk.log_decay), _along(_ROWS, chunk.beta)
    queries, keys = load(chunk.queries, WGMMA), load(chunk.keys, WGMMA)
    _share(launch, shared.queries, queries)
    _share(launch, shared.keys, keys)
    store(shared.total, jnp.sum(jnp.where(column <= row, log_decay, 0), axis=1))
    between = _along(_ROWS, shared.total) - _along(_COLUMNS, shared.total)
    decay = jnp.exp(jnp.where(column <= row, between, -jnp.inf))
    scores, overlap = products(launch, [shared.queries, shared.keys], shared.keys)
    _share(launch, shared.scores, decay * scores)
    _share(launch, shared.overlap, jnp.where(column < row, beta * decay * overlap, 0))
    _invert(launch, shared)


def _advance(launch: Launcher, shared: _Shared, state: Array, chunk: _Tokens, out: Any) -> Array:
    """Write a prepared chunk's outputs, and return the `[value, key]` state after it."""
    total, last = _along(_COLUMNS, shared.total), shared.total[CHUNK - 1]
    errors = load_transposed(chunk.values) - jnp.exp(total) * _times(launch, state, shared.keys)
    changes = _times(launch, _along(_COLUMNS, chunk.beta) * errors, shared.inverse)
    from_state = jnp.exp(total) * _times(launch, state, shared.queries)
    store_transposed(out, from_state + _times(launch, changes, shared.scores))
    remaining = changes * jnp.exp(last - total)
    return state * jnp.exp(last) + _times(launch, remaining, Transposed(shared.keys))


@functools.partial(jax.jit, static_argnames="launch")
def run_prompt(
    launch: Launcher, state: Array, queries: Array, steps: DeltaSteps
) -> tuple[Array, Array]:
    """See `pallas_kernels.deltanet.reference.run_prompt`."""
    rows, (heads, key, width) = len(queries), state.shape
    queries, steps = jax.tree.map(lambda x: pad_axis(x, 0, CHUNK), (queries, steps))
    tokens = _Tokens(queries, steps.keys, steps.values, steps.log_decay.T, steps.beta.T)

    def body(state_ref: Any, tokens: _Tokens, after_ref: Any, out_ref: Any, shared: Any) -> None:
        head, columns = lax.axis_index("head"), pl.ds(lax.axis_index("columns") * TILE, TILE)
        key_head = lax.div(head, heads // queries.shape[1])

        def run_chunk(index: Array, state: Array) -> Array:
            span = pl.ds(index * CHUNK, CHUNK)
            places = [(span, key_head)] * 2 + [(span, head, columns)] + [(head, span)] * 2
            chunk = _Tokens(*(x.at[at] for x, at in zip(tokens, places, strict=True)))
            _prepare(launch, shared, chunk)
            return _advance(launch, shared, state, chunk, out_ref.at[span, head, columns])

        first = load_transposed(state_ref.at[head, :, columns])
        last = lax.fori_loop(0, len(queries) // CHUNK, run_chunk, first)
        store_transposed(after_ref.at[head, :, columns], last)

    by_key, square = (
        plgpu.SMEM((CHUNK, n), jnp.float16, transforms=SWIZZLED) for n in (key, CHUNK)
    )
    after, out = launch(
        body,
        "delta_prompt",
        approximate=True,
        out_type=[jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (state, steps.values)],
        grid=(heads, width // TILE),
        grid_names=("head", "columns"),
        scratch_types=[_Shared(by_key, by_key, plgpu.SMEM((CHUNK,), jnp.float32), *[square] * 3)],
    )(state, tokens)
    return after, out[:rows]
