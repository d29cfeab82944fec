"""One decoder layer: a mixer and then an MLP, each with a pre-norm and a residual connection."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.deltanet import DeltaNetSpec
from jaxspec.layers.experts import ExpertsSpec, SideExperts
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import Weights, param
from jaxspec.runtime.devices import array_bytes
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma, sum_partials

MixerSpec = AttentionSpec | DeltaNetSpec
"""The spec of a mixer, which is the sublayer that passes information between tokens.

Every mixer spec has `cache`, `per_device`, `kernel_obstacle` and `build`. The module that `build`
returns has `reads_fp4`. It is called with the kernels, the normalised rows, the RoPE rotations and
the callable of the current pass (see `LayerCache`).
"""


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The architecture of one decoder layer. Any field can differ from one layer to the next."""

    mixer: MixerSpec
    mlp: MlpSpec | ExpertsSpec
    input_norm: NormSpec
    mlp_norm: NormSpec
    post_norm: NormSpec | None = None
    """A norm on the output of the mixer and on that of the MLP, as in Gemma."""
    side_experts: ExpertsSpec | None = None
    """Experts that run beside the MLP, as in Gemma 4."""
    scaled: bool = False
    """Whether a learned scalar multiplies the residual stream at the end of the layer."""

    @property
    def experts(self) -> ExpertsSpec | None:
        return self.mlp if isinstance(self.mlp, ExpertsSpec) else self.side_experts

    @property
    def attention(self) -> AttentionSpec:
        """The mixer's spec, for callers that know this to be an attention layer."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer


class DecoderLayer(nnx.Module):
    """The weights of one decoder layer, which `DecoderStack` or a stepwise draft runs.

    The mixer's input is `inputs` hidden-size vectors, concatenated. EAGLE-3 uses two.
    """

    def __init__(
        self, spec: LayerSpec, weights: Weights, prefix: str, hidden: int, inputs: int = 1
    ) -> None:
        def norm(name: str) -> nnx.Param:
            return param(weights, f"{prefix}{name}_layernorm.weight", hidden)

        self.spec, side = spec, spec.side_experts
        self.input_norm = norm("input")
        self.mixer: Any = spec.mixer.build(weights, prefix, inputs * hidden, hidden)
        self.mixer_post_norm = spec.post_norm and norm("post_attention")
        self.mlp_norm = norm("pre_feedforward" if spec.post_norm else "post_attention")
        self.mlp = spec.mlp.build(weights, prefix, hidden)
        self.side_experts = (
            SideExperts(side, spec.mlp_norm, weights, prefix, hidden) if side else None
        )
        self.mlp_post_norm = spec.post_norm and norm("post_feedforward")
        self.scalar = param(weights, prefix + "layer_scalar", 1) if spec.scaled else None

    @property
    def pass_bytes(self) -> int:
        """The bytes of weights that one token reads, which leaves out the experts that it skips."""
        side = self.side_experts.experts.idle_bytes if self.side_experts else 0
        return array_bytes(self) - self.mlp.idle_bytes - side

    def after_mixer(self, kernels: Kernels, partials: Array) -> Array:
        """Return what the mixer's partial sums add to the residual stream."""
        norm = self.spec.post_norm
        return norm.of_output(kernels, self.mixer_post_norm, partials) if norm else partials

    def after_mlp(
        self, kernels: Kernels, residual: Array, partials: Array, live: int | None = None
    ) -> tuple[Array, Array | None]:
        """End the layer. Returns the residual stream, and the partial sums still to add to it."""
        if self.side_experts is not None:
            partials = self.side_experts(kernels, residual, partials, live)
        if norm := self.spec.post_norm:
            partials = norm.of_output(kernels, self.mlp_post_norm, partials)
        if self.scalar is None:
            return residual, partials
        scalar = self.scalar[...].astype(jnp.float32)[None]
        return no_fma((residual + sum_partials(partials)) * scalar), None
