"""The state of Gated DeltaNet layers: its buffers, the passes that use it, and the commit of a path.

A verify pass leaves the state alone and records each row's inputs. The commit replays the accepted rows
with the same step routine. A sequence of length 0 starts from zeros, whatever its slot held.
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
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_to, sum_partials
from pallas_kernels.deltanet.reference import DeltaSteps, run_prompt, where_live
from pallas_kernels.deltanet.rowwise_reference import ConvWeights, make_steps

_STEP_RECORDS = ("keys", "values", "log_decay", "strength")
"""The plan's names for the fields of `DeltaSteps`. Users see them, so `beta` keeps its released name."""


class RecurrentState(NamedTuple):
    """The `LayerCache` of Gated DeltaNet layers: each head's state, and the convolution's last inputs."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values, which the convolution takes side by side."""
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
        """What `commit` needs to replay a row: the convolution's input, and the recurrence's."""
        rows, scalars = ("batch", "rows", layers), (self.heads,)
        shapes = (self.key_heads, self.key_dim), (self.heads, self.value_dim), scalars, scalars
        steps = zip(_STEP_RECORDS, shapes, strict=True)
        conv_input = BufferSpec("unmixed", (*rows, self.channels), dtype, 3)
        return conv_input, *(BufferSpec(name, (*rows, *x), "float32", 3) for name, x in steps)

    def scratch(self, layers: int, dtype: str) -> tuple[BufferSpec, ...]:
        """XLA holds up to three copies of the state while it replays a path."""
        return (BufferSpec("replay", (3, *self.buffers(layers, dtype)[0].axes), "float32", 3),)

    def training_pass(self, kernels: Kernels, shape: tuple[int, ...]) -> Callable[..., Array]:
        def recur(_: int, d: RecurrentState, conv: ConvWeights, x: Array, partials: Array) -> Array:
            inputs = unflatten_rows(_conv_input(d, partials, x.dtype), shape)
            rates = linear(kernels, unflatten_rows(x, shape), conv.rates)
            state = jnp.zeros((d.heads, d.key_dim, d.value_dim), jnp.float32)
            window = jnp.zeros((d.conv_width - 1, d.channels), x.dtype)
            run = functools.partial(_run_rows, d, conv, state, window, shape[1])
            return jax.vmap(run)(inputs, rates)[0]

        return recur

    def prefill_pass(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> "PrefillRecurrence":
        return PrefillRecurrence(kernels, cache, chunk)

    def verify_pass(
        self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Earlier
    ) -> "TreeRecurrence":
        return TreeRecurrence(kernels, cache, nodes, earlier)

    def commit(self, kernels: Kernels, cache: Arrays, records: Arrays, *accepted: Array) -> Arrays:
        committed, path, count = accepted
        window, earlier = where_live(committed > 0, cache["window"]), self.conv_width - 1
        steps = DeltaSteps(*(records[name] for name in _STEP_RECORDS))
        places = earlier + _places(path, count[:, None] + jnp.arange(-earlier, 0)[None])
        inputs = jnp.concatenate([window.swapaxes(1, 2), records["unmixed"]], axis=1)
        return {
            "recurrent": kernels.delta_commit(cache["recurrent"], committed, steps, path, count),
            "window": jax.vmap(lambda rows, at: rows[at])(inputs, places).swapaxes(1, 2),
        }


def _conv_input(
    d: RecurrentState, partials: Array, dtype: DTypeLike
) -> Float[Array, "rows channels"]:
    return round_to(sum_partials(partials)[:, : d.channels], dtype)


def _run_rows(
    d: RecurrentState,
    conv: ConvWeights,
    state: Array,
    window: Array,
    count: Array | int,
    inputs: Array,
    rates: Array,
) -> tuple[Array, Array, Array]:
    """The outputs of one text's consecutive rows, and its state and window after `count` of them."""
    rows, inputs = len(inputs), jnp.concatenate([window, inputs])
    history = [inputs[tap : tap + rows] for tap in range(d.conv_width)]
    queries, steps = make_steps(conv, history, rates, d.key_heads, d.key_dim)
    steps = jax.tree.map(lambda x: where_live(jnp.arange(rows) < count, x), steps)
    state, read = run_prompt(state, queries, steps)
    return read, state, lax.dynamic_slice_in_dim(inputs, count, len(window))


def _places(path: Array, steps: Array) -> Array:
    """The record at each of these steps of a path. A negative step lies in the window, and stays.

    `path` and `steps` are `[batch, ..., path]` and `[batch, ..., taps]`.
    """
    return jnp.where(steps < 0, steps, jnp.take_along_axis(path, jnp.maximum(steps, 0), axis=-1))


class PrefillRecurrence:
    """The recurrence of each layer for one chunk of a prompt."""

    def __init__(self, kernels: Kernels, cache: Arrays, chunk: Chunk) -> None:
        self._kernels, self._chunk = kernels, chunk
        self._cache = {name: cache[name] for name in ("recurrent", "window")}

    def __call__(
        self, layer: int, d: RecurrentState, conv: ConvWeights, x: Array, partials: Array
    ) -> Array:
        chunk, here = self._chunk, (self._chunk.sequence, layer)
        inputs, rates = _conv_input(d, partials, x.dtype), linear(self._kernels, x, conv.rates)
        state, window = (where_live(chunk.start > 0, x[here]) for x in self._cache.values())
        read, *after = _run_rows(d, conv, state, window, chunk.count, inputs, rates)
        for name, value in zip(self._cache, after, strict=True):
            self._cache[name] = self._cache[name].at[here].set(value)
        return read

    def results(self) -> Arrays:
        return self._cache


class TreeRecurrence:
    """The recurrence of each layer in one pass over a tree. `earlier` is as for `Target.verify`."""

    def __init__(self, kernels: Kernels, cache: Arrays, nodes: Nodes, earlier: Earlier) -> None:
        self._kernels, self._cache, self._nodes, self._earlier = kernels, cache, nodes, earlier
        self._layers: list[Arrays] = []

    def _with_earlier(self, layer: int, name: str, new: Array) -> Array:
        if self._earlier is None:
            return new
        records, row = self._earlier
        return lax.dynamic_update_slice_in_dim(records[name][:, :, layer], new, row, 1)

    def _taps(self, taps: int, rows: int) -> Array:
        """Where each node's convolution finds its inputs, among `rows` records for each sequence."""
        nodes = self._nodes
        back = nodes.depth[..., None] + jnp.arange(1 - taps, 1)[None, None]
        back = jnp.where((back < 0) & (nodes.committed[:, None, None] == 0), -taps, back)
        return _places(flat_rows(nodes.path, rows), back)

    def __call__(
        self, layer: int, d: RecurrentState, conv: ConvWeights, x: Array, partials: Array
    ) -> Array:
        nodes, rows = self._nodes, self._nodes.tokens.shape[1]
        if self._earlier is not None:
            own = unflatten_rows(_conv_input(d, partials, x.dtype), nodes.tokens.shape)
            grown = self._with_earlier(layer, "unmixed", own)
            partials, rows = grown.reshape(1, -1, d.channels), grown.shape[1]
        history = partials, self._cache["window"], np.int32(layer), self._taps(d.conv_width, rows)
        inputs, queries, steps = self._kernels.delta_steps(
            conv, x, *history, key_heads=d.key_heads, key=d.key_dim
        )
        new = zip(("unmixed", *_STEP_RECORDS), (inputs, *steps), strict=True)
        self._layers.append({name: self._with_earlier(layer, name, x) for name, x in new})
        steps = DeltaSteps(*(self._layers[-1][name] for name in _STEP_RECORDS))
        state = self._cache["recurrent"], np.int32(layer), nodes.committed
        return self._kernels.delta_verify(*state, queries, steps, nodes.path, nodes.depth)

    def results(self) -> Arrays:
        return jax.tree.map(lambda *layers: jnp.stack(layers, axis=2), *self._layers)
