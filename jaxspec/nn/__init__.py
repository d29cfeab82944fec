"""Batch-invariant layers, from which to build the model of a `CustomTarget`.

Every layer takes its input and the current `ForwardPass`, and returns float32. docs/own-target.md
has a worked example.
"""

from jaxspec.nn.arithmetic import elementwise, ordered_sum
from jaxspec.nn.forward_pass import ForwardPass
from jaxspec.nn.modules import Embed, LayerNorm, Linear, RMSNorm

__all__ = ["Embed", "ForwardPass", "LayerNorm", "Linear", "RMSNorm", "elementwise", "ordered_sum"]
