"""The recurrent state of Gated DeltaNet layers, which is their counterpart of the KV cache.

Unlike a KV cache, a recurrent state cannot be rolled back when draft tokens are rejected. So a
verify pass only reads the state, and records each row's inputs. The commit then replays the
accepted rows with the same step function that verify used.

A sequence of length 0 starts from a zero state, whatever an earlier sequence left in its slot.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxspec.layers.linear import linear, unflatten_rows
from jaxspec.layers.tree_attention import flat_rows
from jaxspec.protocols import Chunk, Earlier, Nodes
from jaxspec.specs import Arrays, BufferSpec
from pallas_kernels import XLA, Kernels
from pallas_kernels.batch_invariant import round_to, sum_partials
from pallas_kernels.deltanet.reference import DeltaSteps, where_live
from pallas_kernels.deltanet.rowwise_reference import ConvWeights, gates

_STEP_RECORDS = ("keys", "values", "log_decay", "strength")
"""The buffer names of the fields of `DeltaSteps`. They are public, and `beta` is "strength"."""


class RecurrentState(NamedTuple):
    """The `LayerCache` of Gated DeltaNet layers. It describes the buffers and holds no arrays.

    The buffer "recurrent" holds each value head's `[key_dim, value_dim]` state. The buffer "window"
    holds the last `conv_width - 1` inputs of the causal convolution.
    """

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values, which make up the convolution's input."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return sum(self.widths)

    def buffers(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        state = ("batch", layers, self.heads, self.key_dim, self.value_dim)
        window = ("batch", layers, self.conv_width - 1, self.channels)
        return BufferSpec("recurrent", state, "float32", 2), BufferSpec("window", window, dtype, 3)

    def records(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        """Declare what `commit` needs to replay a row.

        That is the convolution's input ("unmixed") and the recurrence's inputs (`DeltaSteps`).
        """
        rows, scalars = ("batch", "rows", layers), (self.heads,)
        shapes = (self.key_heads, self.key_dim), (self.heads, self.value_dim), scalars, scalars
        steps = zip(_STEP_RECORDS, shapes, strict=True)
        conv_input = BufferSpec("unmixed", (*rows, self.channels), dtype, 3)
        return conv_input, *(BufferSpec(name, (*rows, *x), "float32", 3) for name, x in steps)

    def scratch(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        """Declare the copies of the state, up to three, that XLA holds while it replays a path."""
        return (BufferSpec("replay", (3, *self.buffers(layers, dtype)[0].axes), "float32", 3),)

    def training_pass(self, kernels: Kernels, shape: tuple[int, ...]) -> Callable[..., Array]:
        """Return a function that runs `[batch, time]` whole sequences, each from a zero state."""

        def recur(
            _: int, dims: RecurrentState, conv: ConvWeights, x: Array, partials: Array
        ) -> Array:
            inputs = unflatten_rows(_conv_input(dims, partials, x.dtype), shape)
            rates = linear(kernels, unflatten_rows(x, shape), conv.rates)
            state = jnp.zeros((dims.heads, dims.key_dim, dims.value_dim), jnp.float32)
            window = jnp.zeros((dims.conv_width - 1, dims.channels), x.dtype)
            run = functools.partial(_run_rows, XLA, dims, conv, state, window, shape[1])
            return jax.vmap(run)(inputs, rates)[0]

        return recur

    def prefill_pass(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> "PrefillRecurrence":
        return PrefillRecurrence(kernels, cache, chunk)

    def verify_pass(
        self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Earlier
    ) -> "TreeRecurrence":
        return TreeRecurrence(kernels, cache, nodes, earlier)

    def commit(self, kernels: Kernels, cache: Arrays, records: Arrays, *accepted: Array) -> Arrays:
        """Advance the state and the window through the first `count` rows of each accepted path."""
        committed, path, count = accepted
        window, length = where_live(committed > 0, cache["window"]), self.conv_width - 1
        steps = DeltaSteps(*(records[name] for name in _STEP_RECORDS))
        indices = length + _record_indices(path, count[:, None] + jnp.arange(-length, 0)[None])
        inputs = jnp.concatenate([window.swapaxes(1, 2), records["unmixed"]], axis=1)
        return {
            "recurrent": kernels.delta_commit(cache["recurrent"], committed, steps, path, count),
            "window": jax.vmap(lambda rows, at: rows[at])(inputs, indices).swapaxes(1, 2),
        }


def _conv_input(
    dims: RecurrentState, partials: Array, dtype: DTypeLike
) -> Float[Array, "rows channels"]:
    return round_to(sum_partials(partials)[:, : dims.channels], dtype)


def _run_rows(
    kernels: Kernels,
    dims: RecurrentState,
    conv: ConvWeights,
    state: Array,
    window: Array,
    count: Array | int,
    inputs: Array,
    rates: Array,
) -> tuple[Array, Array, Array]:
    """Run consecutive rows of one sequence through the convolution and the recurrence.

    Returns the rows' outputs, then the state and the window after the first `count` rows. The
    remaining rows are padding.
    """
    rows, inputs = len(inputs), jnp.concatenate([window, inputs])
    sizes = {"key_heads": dims.key_heads, "key": dims.key_dim}
    queries, keys, values = kernels.delta_convolve(conv.filter, inputs, jnp.int32(count), **sizes)
    live_gates = (where_live(jnp.arange(rows) < count, x) for x in gates(conv, rates))
    steps = DeltaSteps(keys, values.reshape(rows, dims.heads, -1), *live_gates)
    state, outputs = kernels.delta_prompt(state, queries, steps)
    return outputs, state, lax.dynamic_slice_in_dim(inputs, count, len(window))


def _record_indices(path: Array, steps: Array) -> Array:
    """Look up the index of the record at each of the given steps along a path.

    A negative step refers to the window of committed inputs, and is returned unchanged. `path` has
    the shape `[batch, ..., path]` and `steps` has the shape `[batch, ..., taps]`.
    """
    return jnp.where(steps < 0, steps, jnp.take_along_axis(path, jnp.maximum(steps, 0), axis=-1))


class PrefillRecurrence:
    """The prefill pass of Gated DeltaNet layers. Each call runs one layer over a prompt chunk."""

    def __init__(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> None:
        self._kernels, self._chunk = kernels, chunk
        self._cache = {name: cache[name] for name in ("recurrent", "window")}

    def __call__(
        self, layer: int, dims: RecurrentState, conv: ConvWeights, x: Array, partials: Array
    ) -> Array:
        chunk, here = self._chunk, (self._chunk.sequence, layer)
        inputs, rates = _conv_input(dims, partials, x.dtype), linear(self._kernels, x, conv.rates)
        state, window = (where_live(chunk.start > 0, x[here]) for x in self._cache.values())
        outputs, *after = _run_rows(
            self._kernels, dims, conv, state, window, chunk.count, inputs, rates
        )
        for name, value in zip(self._cache, after, strict=True):
            self._cache[name] = self._cache[name].at[here].set(value)
        return outputs

    def results(self) -> Arrays:
        return self._cache


class TreeRecurrence:
    """The verify pass of Gated DeltaNet layers. Each call runs one layer over the tree's nodes.

    The state is only read, and `results` returns the records. `earlier` is as for `Target.verify`.
    """

    def __init__(self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Earlier) -> None:
        self._kernels, self._cache, self._nodes, self._earlier = kernels, cache, nodes, earlier
        self._layers: list[Arrays] = []

    def _with_earlier(self, layer: int, name: str, new: Array) -> Array:
        """Insert this pass's rows into the records of the tree's earlier passes, if it had any."""
        if self._earlier is None:
            return new
        records, row = self._earlier
        return lax.dynamic_update_slice_in_dim(records[name][:, :, layer], new, row, 1)

    def _conv_indices(self, taps: int, rows: int) -> Array:
        """Return the index of each input of each node's convolution: its ancestors, then itself.

        Indices count across the batch, with `rows` records for each sequence. A negative index
        counts back from the end of the window. An empty sequence has no valid window, so it gets an
        index before the window's start, which reads as zeros.
        """
        nodes = self._nodes
        back = nodes.depth[..., None] + jnp.arange(1 - taps, 1)[None, None]
        back = jnp.where((back < 0) & (nodes.committed[:, None, None] == 0), -taps, back)
        return _record_indices(flat_rows(nodes.path, rows), back)

    def __call__(
        self, layer: int, dims: RecurrentState, conv: ConvWeights, x: Array, partials: Array
    ) -> Array:
        nodes, rows = self._nodes, self._nodes.tokens.shape[1]
        if self._earlier is not None:
            own = unflatten_rows(_conv_input(dims, partials, x.dtype), nodes.tokens.shape)
            grown = self._with_earlier(layer, "unmixed", own)
            partials, rows = grown.reshape(1, -1, dims.channels), grown.shape[1]
        indices = self._conv_indices(dims.conv_width, rows)
        history = partials, self._cache["window"], np.int32(layer), indices
        inputs, queries, steps = self._kernels.delta_steps(
            conv, x, *history, key_heads=dims.key_heads, key=dims.key_dim
        )
        new = zip(("unmixed", *_STEP_RECORDS), (inputs, *steps), strict=True)
        self._layers.append({name: self._with_earlier(layer, name, x) for name, x in new})
        steps = DeltaSteps(*(self._layers[-1][name] for name in _STEP_RECORDS))
        state = self._cache["recurrent"], np.int32(layer), nodes.committed
        return self._kernels.delta_verify(*state, queries, steps, nodes.path, nodes.depth)

    def results(self) -> Arrays:
        return jax.tree.map(lambda *layers: jnp.stack(layers, axis=2), *self._layers)
