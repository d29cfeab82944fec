"""One decoder layer: a mixer and then an MLP, each with a pre-norm and a residual connection."""

import dataclasses
from typing import Any

from flax import nnx

from jaxspec.layers.attention import AttentionSpec
from jaxspec.layers.deltanet import DeltaNetSpec
from jaxspec.layers.mlp import MlpSpec
from jaxspec.layers.norm import NormSpec
from jaxspec.layers.params import Weights, param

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
    mlp: MlpSpec
    input_norm: NormSpec
    mlp_norm: NormSpec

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
        self.spec = spec
        self.input_norm = param(weights, prefix + "input_layernorm.weight", hidden)
        self.mixer: Any = spec.mixer.build(weights, prefix, inputs * hidden, hidden)
        self.mlp_norm = param(weights, prefix + "post_attention_layernorm.weight", hidden)
        self.mlp = spec.mlp.build(weights, prefix, hidden)
