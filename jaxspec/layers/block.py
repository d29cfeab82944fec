"""One decoder layer: a norm and a mixer, then a norm and an MLP, each added to the residual stream."""

import dataclasses
from typing import Any

from flax import nnx

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.deltanet import DeltaNetSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import Weights, param

MixerSpec = AttentionSpec | DeltaNetSpec
"""A mixer is the sublayer that passes information between tokens.

Its spec has `cache`, `per_device`, `kernel_obstacle` and `build`. The module that it builds has
`reads_fp4`, and is called with the normed rows, the RoPE rotations and its cache's pass.
"""


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """Everything that can differ from one layer to the next."""

    mixer: MixerSpec
    mlp: MlpSpec
    input_norm: NormSpec
    mlp_norm: NormSpec

    @property
    def attention(self) -> AttentionSpec:
        """The mixer, for callers whose layers are all attention layers."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer


class DecoderLayer(nnx.Module):
    """One layer's weights. With `inputs`, the mixer reads that many hidden-size vectors side by side."""

    def __init__(
        self, spec: LayerSpec, weights: Weights, prefix: str, hidden: int, inputs: int = 1
    ) -> None:
        self.spec = spec
        self.input_norm = param(weights, prefix + "input_layernorm.weight", hidden)
        self.mixer: Any = spec.mixer.build(weights, prefix, inputs * hidden, hidden)
        self.mlp_norm = param(weights, prefix + "post_attention_layernorm.weight", hidden)
        self.mlp = spec.mlp.build(weights, prefix, hidden)
