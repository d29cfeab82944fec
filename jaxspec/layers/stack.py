"""A stack of decoder layers and its final norm."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.block import DecoderLayer, LayerSpec
from jaxspec.layers.cache_groups import CacheGroup, group_caches
from jaxspec.layers.experts import ExpertsSpec
from jaxspec.layers.linear import flatten_rows, unflatten_rows
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import Weights, param
from jaxspec.protocols import Activations, Taps
from jaxspec.runtime.devices import array_bytes
from jaxspec.specs import BufferSpec
from pallas_kernels import Kernels
from pallas_kernels.backend import experts_obstacle, model_obstacle
from pallas_kernels.batch_invariant import round_to

Around = Callable[[int, Callable[[Array], Array], Array], Array]
"""A hook that wraps every sublayer, which DFlash2 uses to add its convolutions.

It takes the sublayer's index, the sublayer and its normalised input, and returns the output. Layer
`i`'s mixer is sublayer `2i`, and its MLP is sublayer `2i + 1`.
"""


@dataclasses.dataclass(frozen=True)
class StackSpec:
    """The architecture of a stack of decoder layers, as read from a model's config."""

    hidden: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec

    @functools.cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_caches([layer.mixer.cache for layer in self.layers])

    def arrays(
        self, kind: Literal["buffers", "records", "scratch"], dtype: str
    ) -> tuple[BufferSpec, ...]:
        """Collect, over all groups, the buffers that the `LayerCache` method `kind` declares."""
        return tuple(
            spec._replace(name=prefix + spec.name)
            for cache, layers, prefix in self.cache_groups
            for spec in getattr(cache, kind)(len(layers), dtype)
        )

    @property
    def experts(self) -> list[ExpertsSpec]:
        return [layer.experts for layer in self.layers if layer.experts]

    @property
    def experts_scratch(self) -> tuple[BufferSpec, ...]:
        """The outputs of each row's experts, which one layer at a time holds, without tile padding."""
        top_k = max((experts.top_k for experts in self.experts), default=0)
        return (BufferSpec("experts", ("batch", "nodes", top_k, self.hidden), "float32"),) * (
            top_k > 0
        )

    @property
    def widest_attention(self) -> LayerSpec:
        """The attention layer with the widest queries. The first such layer wins a tie."""
        layers = [layer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]
        return max(layers, key=lambda layer: math.prod(layer.attention.shape))

    @property
    def without_kernel(self) -> tuple[str, ...]:
        mixers = [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]
        return () if all(mixer.has_rope_kernel for mixer in mixers) else ("RoPE",)

    def kernel_obstacle(self, dtype: str) -> str | None:
        """Why the Pallas kernels cannot run this stack, or None if they can."""
        obstacles = [layer.mixer.kernel_obstacle() for layer in self.layers]
        obstacles += [experts_obstacle(x.expert.width) for x in self.experts]
        return model_obstacle(dtype, self.hidden) or next(filter(None, obstacles), None)

    def check_mesh(self, mesh: Mesh | None) -> None:
        """Raise `PlanError`, naming the config key, if the mesh cannot shard every layer."""
        for layer in self.layers:
            layer.mixer.per_device(mesh)
            for mlp in filter(None, (layer.mlp, layer.side_experts)):
                mlp.per_device(mesh)


class DecoderStack(nnx.Module):
    """The decoder layers and the final RMSNorm. The residual stream is always float32."""

    def __init__(self, spec: StackSpec, weights: Weights, prefix: str) -> None:
        spec.check_mesh(weights.mesh)
        self.spec = spec
        layers = [
            DecoderLayer(layer, weights, f"{prefix}layers.{index}.", spec.hidden)
            for index, layer in enumerate(spec.layers)
        ]
        self.layers = nnx.List(layers)
        self.norm = param(weights, prefix + "norm.weight", spec.hidden)

    @property
    def pass_bytes(self) -> int:
        return sum(layer.pass_bytes for layer in self.layers) + array_bytes(self.norm)

    def __call__(
        self,
        kernels: Kernels,
        embedded: Float[Array, "*rows hidden"],
        positions: Int[Array, "*rows"],
        passes: Sequence[Callable[..., Array]],
        taps: Taps = (),
        around: Around = lambda _, sublayer, x: sublayer(x),
    ) -> Activations:
        """Run every layer, and return the final hidden states and the tapped residual streams.

        `passes` has one callable for each of the spec's `cache_groups` (see `LayerCache`). Each
        sublayer returns split-K partial sums, which the next norm adds to the residual stream.
        """
        flat_positions = flatten_rows(kernels, positions, positions.ndim)
        rotations = functools.cache(lambda rope: rope.rotation(flat_positions))
        residual = flatten_rows(kernels, embedded, positions.ndim).astype(jnp.float32)
        cache_of = {
            index: functools.partial(cache_pass, rank)
            for group, cache_pass in zip(self.spec.cache_groups, passes, strict=True)
            for rank, index in enumerate(group.layers)
        }

        def mix(index: int, x: Array) -> Array:
            return self.layers[index].mixer(kernels, x, rotations, cache_of[index])

        partials, streams = None, []
        for index, layer in enumerate(self.layers):
            norm, for_fp4 = layer.spec.input_norm, layer.mixer.reads_fp4
            residual, x = norm.add_norm(kernels, layer.input_norm, residual, partials, for_fp4)
            streams.append(residual)
            partials = around(2 * index, functools.partial(mix, index), x)
            partials = layer.after_mixer(kernels, partials)
            norm, for_fp4 = layer.spec.mlp_norm, layer.mlp.reads_fp4
            residual, x = norm.add_norm(kernels, layer.mlp_norm, residual, partials, for_fp4)
            mlp = functools.partial(layer.mlp, kernels, live=positions.size)
            partials = around(2 * index + 1, mlp, x)
            residual, partials = layer.after_mlp(kernels, residual, partials, positions.size)
        residual, hidden = self.spec.final_norm.add_norm(kernels, self.norm, residual, partials)
        streams.append(residual)
        tapped = [round_to(streams[tap], hidden.dtype) for tap in taps]
        features = jnp.concatenate(tapped, axis=-1) if taps else hidden[:, :0]
        return Activations(*(unflatten_rows(x, positions.shape) for x in (hidden, features)))
