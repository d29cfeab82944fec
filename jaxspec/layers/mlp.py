"""The gated MLP, which is SwiGLU unless its spec names another activation."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from jaxspec.layers.activations import Activation
from jaxspec.layers.linear import add_bias, linear
from jaxspec.layers.params import Weights, matrix, param, value
from jaxspec.parallel.mesh import shard_size
from jaxspec.parallel.weights import Parallelism
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_to
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.quantised import Matrix, QuantisedMatrix, is_fp4


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False
    activation: Activation = swiglu

    def per_device(self, mesh: Mesh | None) -> "MlpSpec":
        return dataclasses.replace(self, width=shard_size("intermediate_size", self.width, mesh))

    def build(self, weights: Weights, prefix: str, hidden: int) -> "Mlp":
        return Mlp(self, weights, prefix + "mlp.", hidden)


class MlpWeights(NamedTuple):
    """The weights of one MLP, or those of all the experts of a layer."""

    gate: Matrix
    up: Matrix
    down: Matrix
    gate_bias: Array | None = None
    up_bias: Array | None = None
    down_bias: Array | None = None

    def apply(
        self, kernels: Kernels, x: Float[Array, "rows hidden"], activation: Activation
    ) -> Float[Array, "k_splits out_rows hidden"]:
        if self.gate_bias is None and activation is swiglu:
            x = kernels.gated_matmul(x, self.gate, self.up)
        else:
            gate = linear(kernels, x, self.gate, self.gate_bias)
            x = round_to(activation(gate, linear(kernels, x, self.up, self.up_bias)), x.dtype)
        return add_bias(kernels.matmul(x, self.down), self.down_bias)


class Mlp(nnx.Module):
    """A gated MLP. Its output is the down projection's split-K partial sums.

    Under tensor parallelism, the gate and up projections are column-parallel and the down
    projection is row-parallel.
    """

    idle_bytes = 0
    """The bytes of weights that one token does not read."""

    def __init__(self, spec: MlpSpec, weights: Weights, prefix: str, hidden: int) -> None:
        def bias(name: str, size: int, parallel: Parallelism | None = None) -> nnx.Param | None:
            return param(weights, prefix + name, size, parallel=parallel) if spec.bias else None

        self.spec, wide = spec, (spec.width, hidden)
        self.gate = matrix(weights, (prefix + "gate_proj.weight", wide), parallel="column")
        self.up = matrix(weights, (prefix + "up_proj.weight", wide), parallel="column")
        self.down = matrix(weights, (prefix + "down_proj.weight", wide[::-1]), parallel="row")
        self.gate_bias = bias("gate_proj.bias", spec.width, "column")
        self.up_bias = bias("up_proj.bias", spec.width, "column")
        self.down_bias = bias("down_proj.bias", hidden)

    @property
    def reads_fp4(self) -> bool:
        """Whether the input goes to NVFP4 matmuls. See `for_fp4` in `NormSpec.add_norm`."""
        return is_fp4(self.gate.get_value())

    def __call__(
        self, kernels: Kernels, x: Float[Array, "rows hidden"], live: int | None = None
    ) -> Float[Array, "k_splits rows hidden"]:
        """Apply the MLP. The rows after the first `live` are padding, which only experts care about."""
        gate, up, down = (weight.get_value() for weight in (self.gate, self.up, self.down))
        spec, biases = self.spec, map(value, (self.gate_bias, self.up_bias, self.down_bias))
        if spec.activation is swiglu or spec.bias or not (is_fp4(gate) and is_fp4(up)):
            return MlpWeights(gate, up, down, *biases).apply(kernels, x, spec.activation)
        # One launch for both projections fills the GPU more evenly than two.
        both = QuantisedMatrix(gate.segments + up.segments, (2 * gate.shape[0], gate.shape[1]))
        activated = spec.activation(*jnp.split(linear(kernels, x, both), 2, axis=1))
        return kernels.matmul(round_to(activated, x.dtype), down)
