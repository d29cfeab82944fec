"""The pre-norm SwiGLU decoder layer of Llama and Qwen, and a stack of them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

import pallas_kernels
from jaxspec.devices import cache_dtype
from jaxspec.layers.rope import Rope
from jaxspec.layers.weights import Weights, joined, linear, param, value
from jaxspec.protocols import Activations, BufferSpec
from pallas_kernels import Kernels
from pallas_kernels.heads import Rotation
from pallas_kernels.matmul import swiglu
from pallas_kernels.ordered import pad_axis, round_to


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shapes and constants of a stack of layers."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head: int
    eps: float
    rope: Rope = dataclasses.field(repr=False)
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None where it sees everything."""
    head_norms: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    def cache(self, dtype: str) -> BufferSpec:
        axes = (self.layers, 2, "batch", self.kv_heads, "capacity", self.head)
        return BufferSpec("kv", axes, cache_dtype(dtype))

    def records(self, dtype: str) -> BufferSpec:
        return BufferSpec("kv", (self.layers, 2, self.kv_heads, "batch", "rows", self.head), dtype)

    def kernel_obstacle(self, dtype: str) -> str | None:
        group = self.heads // self.kv_heads
        return pallas_kernels.model_obstacle(dtype, self.hidden, self.head, group)


class DecoderLayer(nnx.Module):
    """One layer's weights. Query, key and value are stored as one matrix."""

    def __init__(self, geometry: Geometry, weights: Weights, prefix: str, inputs: int = 1) -> None:
        """`inputs` counts the hidden-size vectors that attention reads side by side."""
        self.geometry = g = geometry
        widths = {"q": g.heads * g.head, "k": g.kv_heads * g.head, "v": g.kv_heads * g.head}

        def own(name: str, *shape: int, present: bool = True) -> nnx.Param | None:
            return param(weights, prefix + name, *shape) if present else None

        def fused(suffix: str, *rest: int) -> nnx.Param:
            names = {f"{prefix}self_attn.{x}_proj.{suffix}": width for x, width in widths.items()}
            return joined(weights, *((name, (n, *rest)) for name, n in names.items()))

        self.input_norm = param(weights, prefix + "input_layernorm.weight", g.hidden)
        self.qkv = fused("weight", inputs * g.hidden)
        self.qkv_bias = fused("bias") if g.qkv_bias else None
        norms = [(f"{prefix}self_attn.{x}_norm.weight", (g.head,)) for x in "qk"]
        self.head_norms = joined(weights, *norms) if g.head_norms else None
        self.out = param(weights, prefix + "self_attn.o_proj.weight", g.hidden, widths["q"])
        self.out_bias = own("self_attn.o_proj.bias", g.hidden, present=g.out_bias)
        self.mlp_norm = param(weights, prefix + "post_attention_layernorm.weight", g.hidden)
        self.gate = param(weights, prefix + "mlp.gate_proj.weight", g.intermediate, g.hidden)
        self.up = param(weights, prefix + "mlp.up_proj.weight", g.intermediate, g.hidden)
        self.down = param(weights, prefix + "mlp.down_proj.weight", g.hidden, g.intermediate)
        self.gate_bias = own("mlp.gate_proj.bias", g.intermediate, present=g.mlp_bias)
        self.up_bias = own("mlp.up_proj.bias", g.intermediate, present=g.mlp_bias)
        self.down_bias = own("mlp.down_proj.bias", g.hidden, present=g.mlp_bias)

    def project(self, kernels: Kernels, x: Array, rotation: Rotation) -> tuple[Array, Array]:
        """The queries of normed rows, and their keys stacked on their values."""
        norms = value(self.head_norms)
        return kernels.split_heads(
            kernels.matmul(x, self.qkv[...]),
            value(self.qkv_bias),
            None if norms is None else norms.reshape(2, -1),
            rotation,
            kv_heads=self.geometry.kv_heads,
            eps=self.geometry.eps,
            dtype=x.dtype,
        )

    def attention_output(self, kernels: Kernels, attended: Array) -> Array:
        """The parts that attention adds to the residual."""
        return _biased(kernels.matmul(attended, self.out[...]), self.out_bias)

    def mlp(self, kernels: Kernels, x: Array) -> Array:
        """The parts that the MLP of normed rows adds to the residual."""
        if self.geometry.mlp_bias:
            gate = linear(kernels, x, self.gate[...], value(self.gate_bias))
            up = linear(kernels, x, self.up[...], value(self.up_bias))
            x = round_to(swiglu(gate, up), x.dtype)
        else:
            x = kernels.gated_matmul(x, self.gate[...], self.up[...])
        return _biased(kernels.matmul(x, self.down[...]), self.down_bias)


def _biased(parts: Array, bias: nnx.Param | None) -> Array:
    return parts if bias is None else parts.at[0].add(bias[...].astype(jnp.float32)[None])


Attend = Callable[[int, Array, Array], Array]
"""From a layer's index, queries and fresh keys and values to attention's output, row for row."""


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
        self.layers = nnx.List(
            [
                DecoderLayer(geometry, weights, f"{prefix}layers.{i}.")
                for i in range(geometry.layers)
            ]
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
    ) -> Activations:
        eps = self.geometry.eps
        rotation = self.geometry.rope.rotation(flat_and_padded(kernels, positions, positions.ndim))
        residual = flat_and_padded(kernels, embedded, positions.ndim).astype(jnp.float32)

        def attention(index: int, x: Array) -> Array:
            layer = self.layers[index]
            return layer.attention_output(
                kernels, attend(index, *layer.project(kernels, x, rotation))
            )

        parts, streams = None, []
        for index, layer in enumerate(self.layers):
            residual, x = kernels.add_norm(residual, parts, layer.input_norm[...], eps)
            streams.append(residual)
            parts = around(2 * index, functools.partial(attention, index), x)
            residual, x = kernels.add_norm(residual, parts, layer.mlp_norm[...], eps)
            parts = around(2 * index + 1, functools.partial(layer.mlp, kernels), x)
        residual, hidden = kernels.add_norm(residual, parts, self.norm[...], eps)
        streams.append(residual)
        tapped = [round_to(streams[tap], hidden.dtype) for tap in taps]
        features = jnp.concatenate(tapped, axis=-1) if taps else hidden[:, :0]
        return Activations(*(unflattened(x, positions.shape) for x in (hidden, features)))
