"""The Gated DeltaNet mixer: a short convolution, then a recurrence in place of attention."""

import dataclasses
from collections.abc import Callable

from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jaxspec.layers.params import Weights, fused_param, matrix, param
from jaxspec.layers.recurrent_state import RecurrentState
from jaxspec.parallel.mesh import shard_size
from pallas_kernels import Kernels
from pallas_kernels.backend import deltanet_obstacle
from pallas_kernels.deltanet.rowwise_reference import ConvWeights
from pallas_kernels.quantised import is_fp4

Recur = Callable[[RecurrentState, ConvWeights, Array, Array], Array]
"""The convolution and the recurrence, from the layer's normed input and its projection's partial sums.

Each kind of pass supplies its own, which knows where the state is.
"""


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    cache: RecurrentState
    """The heads and the convolution's width, which are also the shape of the state."""
    eps: float
    """For the gated RMSNorm on each head's output."""

    def kernel_obstacle(self) -> str | None:
        return deltanet_obstacle(self.cache.key_dim, self.cache.value_dim)

    def per_device(self, mesh: Mesh | None) -> "DeltaNetSpec":
        key_heads = shard_size("linear_num_key_heads", self.cache.key_heads, mesh)
        heads = shard_size("linear_num_value_heads", self.cache.heads, mesh)
        return DeltaNetSpec(self.cache._replace(key_heads=key_heads, heads=heads), self.eps)

    def build(self, weights: Weights, prefix: str, inputs: int, hidden: int) -> "DeltaNet":
        return DeltaNet(self, weights, prefix + "linear_attn.", inputs, hidden)


class DeltaNet(nnx.Module):
    """The weights, and the projections in and out. `spec` counts one device's heads."""

    reads_fp4 = False  # the rates read the same input, and are never quantised

    def __init__(
        self, spec: DeltaNetSpec, weights: Weights, prefix: str, inputs: int, hidden: int
    ) -> None:
        self.spec, d = spec.per_device(weights.mesh), spec.cache
        width = d.heads * d.value_dim
        qkv, z = (
            (prefix + "in_proj_qkv.weight", (d.channels, inputs)),
            (prefix + "in_proj_z.weight", (width, inputs)),
        )
        self.inputs = matrix(weights, qkv, z, parallel="column", sections=(*d.widths, width))
        rates = [(f"{prefix}in_proj_{x}.weight", (d.heads, inputs)) for x in "ab"]
        self.rates = matrix(weights, *rates, parallel="column")
        conv = (prefix + "conv1d.weight", (d.channels, 1, d.conv_width))
        self.filter = fused_param(weights, conv, parallel="column", sections=d.widths)
        decay = [(prefix + name, (d.heads,)) for name in ("A_log", "dt_bias")]
        self.decay = fused_param(weights, *decay, parallel="column")
        self.out_norm = param(weights, prefix + "norm.weight", d.value_dim)
        self.out = matrix(weights, (prefix + "out_proj.weight", (hidden, width)), parallel="row")

    def __call__(self, kernels: Kernels, x: Array, rotations: object, recur: Recur) -> Array:
        partials, out = kernels.matmul(x, self.inputs.get_value()), self.out.get_value()
        conv = ConvWeights(
            self.filter[:, 0], self.rates.get_value(), self.decay[...].reshape(2, -1)
        )
        read = recur(self.spec.cache, conv, x, partials)
        read = read.reshape(-1, *read.shape[-2:])
        options = {"eps": self.spec.eps, "for_fp4": is_fp4(out)}
        return kernels.matmul(
            kernels.gated_norm(read, partials, self.out_norm[...], **options), out
        )
