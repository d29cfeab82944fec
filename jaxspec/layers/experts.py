"""Mixtures of experts: MLPs of which a router chooses a few for each token."""

import dataclasses
import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float

from jaxspec.layers.activations import sigmoid
from jaxspec.layers.linear import add_bias, linear
from jaxspec.layers.mlp import Mlp, MlpSpec, MlpWeights
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import Shape, Weights, param, stacked_param
from jaxspec.parallel.collectives import LocalShard
from jaxspec.parallel.mesh import MODEL, shard_size
from jaxspec.runtime.devices import array_bytes
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma, pad_axis, sum_partials
from pallas_kernels.experts.reference import Routes, Tiles, mix_experts


@dataclasses.dataclass(frozen=True)
class ExpertsSpec:
    """The architecture of a mixture of experts that takes the place of a layer's MLP."""

    expert: MlpSpec
    """The architecture of each expert. If it has biases, so does the router."""
    count: int
    top_k: int
    renormalise: bool = True
    """Whether the weights of a token's experts are scaled to sum to 1."""
    shared: MlpSpec | None = None
    """An expert that every token uses, scaled by a sigmoid gate."""
    router: str = "gate"
    """The router's name in the checkpoint."""

    @property
    def width(self) -> int:
        """The width of the dense MLP that does as much arithmetic for a token."""
        return self.top_k * self.expert.width + (self.shared.width if self.shared else 0)

    def per_device(self, mesh: Mesh | None) -> "ExpertsSpec":
        if self.shared:
            shard_size("shared_expert_intermediate_size", self.shared.width, mesh)
        return dataclasses.replace(
            self, count=shard_size("the number of experts", self.count, mesh)
        )

    def route(self, kernels: Kernels, partials: Array, rows: int) -> Routes:
        """Route the first `rows` rows, given the split-K partial sums of the router's logits."""
        return Routes(
            *kernels.route(partials, rows=rows, top_k=self.top_k, renormalise=self.renormalise)
        )

    def build(self, weights: Weights, prefix: str, hidden: int) -> "MixtureOfExperts":
        return MixtureOfExperts(self, weights, prefix + "mlp.", hidden)


class Experts(nnx.Module):
    """The experts of one layer, with each of their projections concatenated into one parameter.

    On a mesh, each device of the "model" axis holds whole experts (expert parallelism). It returns
    the sum of its own, and the next norm adds those sums in device order.
    """

    def __init__(self, spec: ExpertsSpec, weights: Weights, prefix: str, hidden: int) -> None:
        def stacked(name: str, shape: Shape) -> nnx.Param:
            sources = [(f"{prefix}{index}.{name}", shape) for index in range(spec.count)]
            return stacked_param(weights, *sources)

        self.spec, wide = spec.per_device(weights.mesh), (spec.expert.width, hidden)
        shapes = {"gate_proj": wide, "up_proj": wide, "down_proj": wide[::-1]}
        params = [stacked(f"{name}.weight", shape) for name, shape in shapes.items()]
        if spec.expert.bias:
            params += [stacked(f"{name}.bias", shape[:1]) for name, shape in shapes.items()]
        self.params = nnx.List(params)
        self.share_read = spec.top_k / spec.count
        self.idle_bytes = round(array_bytes(params) * (1 - self.share_read))

    def __call__(
        self, kernels: Kernels, x: Float[Array, "padded_rows hidden"], routes: Routes
    ) -> Float[Array, "devices padded_rows hidden"]:
        """Mix the experts of the rows that have routes. The rows after them are padding."""
        spec, stacked = self.spec, [param.get_value() for param in self.params]
        if is_sharded := isinstance(stacked[0], LocalShard):
            stacked = [shard.local for shard in stacked]
            routes = routes._replace(experts=routes.experts - lax.axis_index(MODEL) * spec.count)

        def run_experts(rows: Array, tiles: Tiles, size: int) -> Array:
            groups = {"tiles": tiles, "size": size, "count": spec.count}
            grouped = dataclasses.replace(
                kernels,
                matmul=functools.partial(kernels.grouped_matmul, **groups),
                gated_matmul=functools.partial(kernels.grouped_gated_matmul, **groups),
            )
            owners = jnp.clip(tiles, 0, spec.count - 1).repeat(size)
            biases = [bias.reshape(spec.count, -1)[owners] for bias in stacked[3:]]
            return MlpWeights(*stacked[:3], *biases).apply(grouped, rows, spec.expert.activation)[0]

        mixed = pad_axis(mix_experts(run_experts, x, routes, spec.count), 0, len(x))
        return lax.all_gather(mixed, MODEL) if is_sharded else mixed[None]


class MixtureOfExperts(nnx.Module):
    """A router, its experts and the shared expert, if any. Like `Mlp`, it returns partial sums."""

    reads_fp4 = False

    def __init__(self, spec: ExpertsSpec, weights: Weights, prefix: str, hidden: int) -> None:
        self.spec, router, shared = spec, prefix + spec.router, prefix + "shared_expert"
        self.router = param(weights, f"{router}.weight", spec.count, hidden)
        self.router_bias = (
            param(weights, f"{router}.bias", spec.count) if spec.expert.bias else None
        )
        self.experts = Experts(spec, weights, prefix + "experts.", hidden)
        self.shared = Mlp(spec.shared, weights, f"{shared}.", hidden) if spec.shared else None
        self.shared_gate = (
            param(weights, f"{shared}_gate.weight", 1, hidden) if spec.shared else None
        )
        self.idle_bytes = self.experts.idle_bytes

    def __call__(
        self, kernels: Kernels, x: Float[Array, "rows hidden"], live: int | None = None
    ) -> Float[Array, "k_splits rows hidden"]:
        """Apply the mixture. The rows after the first `live` are padding, and read no expert."""
        logits = add_bias(kernels.matmul(x, self.router.get_value()), self.router_bias)
        partials = self.experts(kernels, x, self.spec.route(kernels, logits, live or len(x)))
        if self.shared is None or self.shared_gate is None:
            return partials
        gate = sigmoid(linear(kernels, x, self.shared_gate.get_value()))
        return jnp.concatenate(
            [partials, no_fma(sum_partials(self.shared(kernels, x)) * gate)[None]]
        )


class SideExperts(nnx.Module):
    """Gemma 4's experts, which run beside a layer's dense MLP.

    They and their router each normalise the residual stream themselves. The output of the experts
    and that of the MLP are normalised separately, and then added.
    """

    def __init__(
        self, spec: ExpertsSpec, norm: NormSpec, weights: Weights, prefix: str, hidden: int
    ) -> None:
        self.spec, self.norm = spec, norm
        self.router = param(weights, prefix + "router.proj.weight", spec.count, hidden)
        self.router_norm = param(weights, prefix + "router.scale", hidden)
        self.expert_scales = param(weights, prefix + "router.per_expert_scale", spec.count)
        self.input_norm = param(weights, prefix + "pre_feedforward_layernorm_2.weight", hidden)
        self.experts = Experts(spec, weights, prefix + "experts.", hidden)
        self.output_norm = param(weights, prefix + "post_feedforward_layernorm_2.weight", hidden)
        self.mlp_output_norm = param(
            weights, prefix + "post_feedforward_layernorm_1.weight", hidden
        )

    def __call__(
        self, kernels: Kernels, residual: Array, mlp_partials: Array, live: int | None
    ) -> Array:
        _, x = self.norm.add_norm(kernels, self.router_norm, residual, None)
        logits = no_fma(linear(kernels, x, self.router.get_value()) * x.shape[1] ** -0.5)
        experts, shares = self.spec.route(kernels, logits[None], live or len(x))
        routes = Routes(experts, shares * self.expert_scales[...].astype(jnp.float32)[experts])
        _, x = self.norm.add_norm(kernels, self.input_norm, residual, None)
        mixed = self.norm.of_output(kernels, self.output_norm, self.experts(kernels, x, routes))
        dense = self.norm.of_output(kernels, self.mlp_output_norm, mlp_partials)
        return dense.astype(jnp.float32) + mixed.astype(jnp.float32)
