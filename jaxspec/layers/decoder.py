"""The attention layer of Llama and Qwen, and a stack of layers."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxspec.layers.delta import DeltaLayer
from jaxspec.layers.geometry import Geometry
from jaxspec.layers.layer import Layer, add_norm, biased
from jaxspec.layers.weights import Shape, Weights, joined, matrix, param, value
from jaxspec.protocols import Activations
from pallas_kernels import Kernels
from pallas_kernels.heads import Rotation
from pallas_kernels.norm import norm_scale
from pallas_kernels.ordered import pad_axis, round_to, sum_parts


class Heads(NamedTuple):
    """Attention's inputs for flat rows."""

    queries: Array
    fresh: Array
    """The keys stacked on the values."""
    gate: Array | None


class DecoderLayer(Layer):
    """An attention layer's weights. Query, key and value are stored as one matrix."""

    def __init__(self, geometry: Geometry, weights: Weights, prefix: str, inputs: int = 1) -> None:
        """`inputs` counts the hidden-size vectors that attention reads side by side."""
        self._inputs = inputs
        super().__init__(geometry, weights, prefix)

    def _take_mixer(self, whole: Geometry, weights: Weights, prefix: str) -> None:
        g, prefix = whole, prefix + "self_attn."
        heads = {"q": g.heads * (1 + g.gated), "k": g.kv_heads, "v": g.kv_heads}

        def fused(suffix: str, *rest: int) -> list[tuple[str, Shape]]:
            return [(f"{prefix}{x}_proj.{suffix}", (n * g.head, *rest)) for x, n in heads.items()]

        self.qkv = matrix(weights, *fused("weight", self._inputs * g.hidden), side="outputs")
        self.qkv_bias = joined(weights, *fused("bias"), side="outputs") if g.qkv_bias else None
        norms = [(f"{prefix}{x}_norm.weight", (g.head,)) for x in "qk"]
        self.head_norms = joined(weights, *norms) if g.head_norms else None
        self.out = matrix(
            weights, (prefix + "o_proj.weight", (g.hidden, g.heads * g.head)), side="inputs"
        )
        self.out_bias = param(weights, prefix + "o_proj.bias", g.hidden) if g.out_bias else None

    def project(self, kernels: Kernels, x: Array, rotation: Rotation) -> Heads:
        """From normed rows."""
        g, parts, gate = self.geometry, kernels.matmul(x, self.qkv.get_value()), None
        if g.gated:  # each head's query is followed by its gate
            both, rest = jnp.split(parts, [2 * g.heads * g.head], axis=-1)
            both = both.reshape(*rest.shape[:2], g.heads, 2, g.head)
            queries, gate = (
                half.reshape(*rest.shape[:2], -1) for half in jnp.unstack(both, axis=3)
            )
            parts, gate = jnp.concatenate([queries, rest], axis=-1), sum_parts(gate)
        return Heads(*self._split(kernels, parts, value(self.qkv_bias), rotation, x.dtype), gate)

    def entries(self, kernels: Kernels, x: Array, rotation: Rotation) -> Array:
        """The `fresh` of `project` alone, which spares the queries' weights."""
        g, bias = self.geometry, value(self.qkv_bias)
        skip = g.heads * (1 + g.gated) * g.head
        parts = kernels.matmul(x, self.qkv.get_value(), skip=skip)
        bias = None if bias is None else bias[skip:]
        return self._split(kernels, parts, bias, rotation, x.dtype)[1]

    def _split(
        self, kernels: Kernels, parts: Array, bias: Array | None, rotation: Rotation, dtype: Any
    ) -> tuple[Array, Array]:
        g = self.geometry
        norms = value(self.head_norms)
        if norms is not None:
            norms = norm_scale(norms, g.centred_norms).reshape(2, -1)
        unturned = g.head - 2 * len(g.rope.frequencies)
        options = {"kv_heads": g.kv_heads, "eps": g.eps, "dtype": dtype}
        options |= {"unturned": unturned} if unturned else {}
        return kernels.split_heads(parts, bias, norms, rotation, **options)

    def attention_output(self, kernels: Kernels, attended: Array, gate: Array | None) -> Array:
        """The parts that attention adds to the residual."""
        if gate is not None:
            attended = round_to(attended.astype(jnp.float32) * jax.nn.sigmoid(gate), attended.dtype)
        return biased(kernels.matmul(attended, self.out.get_value()), self.out_bias)


Attend = Callable[[int, Array, Array], Array]
"""From an attention layer's index among its kind, queries, and fresh keys and values to its output."""

Recur = Callable[[int, DeltaLayer, Array], Array]
"""From a recurrent layer's index among its kind, the layer and normed rows to the residual's parts."""


def flat_and_padded(kernels: Kernels, x: Array, axes: int) -> Array:
    """Merge the first `axes` axes into rows, as many as the kernels like."""
    return pad_axis(x.reshape(-1, *x.shape[axes:]), 0, kernels.row_multiple)


def unflattened(x: Array, shape: tuple[int, ...]) -> Array:
    """Undo `flat_and_padded` on the last axis but one."""
    return x[..., : math.prod(shape), :].reshape(*x.shape[:-2], *shape, x.shape[-1])


Around = Callable[[int, Callable[[Array], Array], Array], Array]
"""Runs a sublayer on its normed input. Layer `i`'s attention is sublayer `2i`, and its MLP `2i + 1`."""


class DecoderStack(nnx.Module):
    """Layers and their final norm. The residual stream is float32 whatever the weights are."""

    def __init__(self, geometry: Geometry, weights: Weights, prefix: str) -> None:
        self.geometry = geometry
        recurrent = geometry.delta.places if geometry.delta else ()
        kinds = (DeltaLayer if i in recurrent else DecoderLayer for i in range(geometry.layers))
        self.layers: nnx.List[Any] = nnx.List(
            [kind(geometry, weights, f"{prefix}layers.{i}.") for i, kind in enumerate(kinds)]
        )
        self.norm = param(weights, prefix + "norm.weight", geometry.hidden)

    def __call__(
        self,
        kernels: Kernels,
        embedded: Float[Array, "*rows hidden"],
        positions: Int[Array, "*rows"],
        attend: Attend,
        taps: tuple[int, ...] = (),
        around: Around = lambda _, sublayer, x: sublayer(x),
        recur: Recur | None = None,
    ) -> Activations:
        geometry = self.geometry
        rotation = geometry.rope.rotation(flat_and_padded(kernels, positions, positions.ndim))
        residual = flat_and_padded(kernels, embedded, positions.ndim).astype(jnp.float32)

        def mix(index: int, x: Array) -> Array:
            layer = self.layers[index]
            rank = sum(type(other) is type(layer) for other in self.layers[:index])
            if isinstance(layer, DeltaLayer):
                assert recur is not None
                return recur(rank, layer, x)
            queries, fresh, gate = layer.project(kernels, x, rotation)
            return layer.attention_output(kernels, attend(rank, queries, fresh), gate)

        parts, streams = None, []
        for index, layer in enumerate(self.layers):
            reader = None if isinstance(layer, DeltaLayer) else layer.qkv
            residual, x = add_norm(kernels, geometry, residual, parts, layer.input_norm, reader)
            streams.append(residual)
            parts = around(2 * index, functools.partial(mix, index), x)
            residual, x = add_norm(kernels, geometry, residual, parts, layer.mlp_norm, layer.gate)
            parts = around(2 * index + 1, functools.partial(layer.mlp, kernels), x)
        residual, hidden = add_norm(kernels, geometry, residual, parts, self.norm)
        streams.append(residual)
        tapped = [round_to(streams[tap], hidden.dtype) for tap in taps]
        features = jnp.concatenate(tapped, axis=-1) if taps else hidden[:, :0]
        return Activations(*(unflattened(x, positions.shape) for x in (hidden, features)))
