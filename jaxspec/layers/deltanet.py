"""The Gated DeltaNet mixer: linear attention, as a short causal convolution and a recurrence."""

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
"""A function that runs the convolution and the recurrence, and returns each head's output.

It takes the state's shape, the convolution's weights, the layer's normalised input and the input
projection's split-K partial sums. Training, prefill and verify each supply their own function, so
the layer does not need to know where the state is stored.
"""


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    """The architecture of one Gated DeltaNet mixer."""

    cache: RecurrentState
    """The head counts, head sizes and convolution width, which also give the state's shape."""
    eps: float
    """The epsilon of the gated RMSNorm on each head's output."""

    def kernel_obstacle(self) -> str | None:
        return deltanet_obstacle(self.cache.key_dim, self.cache.value_dim)

    def per_device(self, mesh: Mesh | None) -> "DeltaNetSpec":
        key_heads = shard_size("linear_num_key_heads", self.cache.key_heads, mesh)
        heads = shard_size("linear_num_value_heads", self.cache.heads, mesh)
        return DeltaNetSpec(self.cache._replace(key_heads=key_heads, heads=heads), self.eps)

    def build(self, weights: Weights, prefix: str, inputs: int, hidden: int) -> "DeltaNet":
        return DeltaNet(self, weights, prefix + "linear_attn.", inputs, hidden)


class DeltaNet(nnx.Module):
    """A Gated DeltaNet mixer: the input projections, the gated RMSNorm and the output projection.

    The `recur` argument of a call supplies the convolution and the recurrence between them. `rates`
    projects the input to each head's decay rate and beta. Under tensor parallelism, `self.spec`
    counts the heads of one device.
    """

    reads_fp4 = False  # the `rates` projection reads the same input, and is never quantised

    def __init__(
        self, spec: DeltaNetSpec, weights: Weights, prefix: str, inputs: int, hidden: int
    ) -> None:
        self.spec, dims = spec.per_device(weights.mesh), spec.cache
        width = dims.heads * dims.value_dim
        qkv = (prefix + "in_proj_qkv.weight", (dims.channels, inputs))
        gate = (prefix + "in_proj_z.weight", (width, inputs))
        self.inputs = matrix(weights, qkv, gate, parallel="column", sections=(*dims.widths, width))
        rates = [(f"{prefix}in_proj_{x}.weight", (dims.heads, inputs)) for x in "ab"]
        self.rates = matrix(weights, *rates, parallel="column")
        conv = (prefix + "conv1d.weight", (dims.channels, 1, dims.conv_width))
        self.filter = fused_param(weights, conv, parallel="column", sections=dims.widths)
        decay = [(prefix + name, (dims.heads,)) for name in ("A_log", "dt_bias")]
        self.decay = fused_param(weights, *decay, parallel="column")
        self.out_norm = param(weights, prefix + "norm.weight", dims.value_dim)
        self.out = matrix(weights, (prefix + "out_proj.weight", (hidden, width)), parallel="row")

    def __call__(self, kernels: Kernels, x: Array, rotations: object, recur: Recur) -> Array:
        partials, out = kernels.matmul(x, self.inputs.get_value()), self.out.get_value()
        rates = self.rates.get_value()
        conv = ConvWeights(self.filter[:, 0], rates, self.decay[...].reshape(2, -1))
        heads = recur(self.spec.cache, conv, x, partials)
        heads = heads.reshape(-1, *heads.shape[-2:])
        options = {"eps": self.spec.eps, "for_fp4": is_fp4(out)}
        gated = kernels.gated_norm(heads, partials, self.out_norm[...], **options)
        return kernels.matmul(gated, out)
