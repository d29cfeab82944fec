"""What every decoder layer has, whatever mixes its tokens: two norms and a SwiGLU MLP."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.layers.geometry import Geometry
from jaxspec.layers.weights import Weights, linear, matrix, param, value
from pallas_kernels import Kernels
from pallas_kernels.matmul import swiglu
from pallas_kernels.ordered import round_to


def norm_scale(geometry: Geometry, weight: nnx.Param) -> Array:
    """One is added in float32, since bfloat16 would lose most of a small weight."""
    return weight[...].astype(jnp.float32) + 1 if geometry.centred_norms else weight[...]


def add_norm(
    kernels: Kernels, geometry: Geometry, residual: Array, parts: Array | None, weight: nnx.Param
) -> tuple[Array, Array]:
    """Add `parts` to the float32 residual. Returns it, and its norm in the weight's dtype."""
    residual, x = kernels.add_norm(residual, parts, norm_scale(geometry, weight), geometry.eps)
    return residual, round_to(x, weight.dtype)


def biased(parts: Array, bias: nnx.Param | None) -> Array:
    return parts if bias is None else parts.at[0].add(bias[...].astype(jnp.float32)[None])


class Layer(nnx.Module):
    def __init__(self, geometry: Geometry, weights: Weights, prefix: str) -> None:
        self.geometry = g = geometry

        def bias(name: str, size: int) -> nnx.Param | None:
            return param(weights, f"{prefix}mlp.{name}_proj.bias", size) if g.mlp_bias else None

        self.input_norm = param(weights, prefix + "input_layernorm.weight", g.hidden)
        self._take_mixer(weights, prefix)
        self.mlp_norm = param(weights, prefix + "post_attention_layernorm.weight", g.hidden)
        self.gate = matrix(weights, (prefix + "mlp.gate_proj.weight", (g.intermediate, g.hidden)))
        self.up = matrix(weights, (prefix + "mlp.up_proj.weight", (g.intermediate, g.hidden)))
        self.down = matrix(weights, (prefix + "mlp.down_proj.weight", (g.hidden, g.intermediate)))
        self.gate_bias = bias("gate", g.intermediate)
        self.up_bias = bias("up", g.intermediate)
        self.down_bias = bias("down", g.hidden)

    def _take_mixer(self, weights: Weights, prefix: str) -> None:
        raise NotImplementedError

    def mlp(self, kernels: Kernels, x: Array) -> Array:
        """The parts that the MLP of normed rows adds to the residual."""
        gate, up = self.gate.get_value(), self.up.get_value()
        if self.geometry.mlp_bias:
            gate = linear(kernels, x, gate, value(self.gate_bias))
            x = round_to(swiglu(gate, linear(kernels, x, up, value(self.up_bias))), x.dtype)
        else:
            x = kernels.gated_matmul(x, gate, up)
        return biased(kernels.matmul(x, self.down.get_value()), self.down_bias)
