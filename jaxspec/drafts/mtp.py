"""A draft that runs the multi-token prediction (MTP) head of a Qwen3.5 checkpoint."""

import jax.numpy as jnp
from jax import Array

from jaxspec.drafts.search import Children
from jaxspec.drafts.stepwise import Projected, StepwiseDraft, stepwise_spec
from jaxspec.layers.block import DecoderLayer
from jaxspec.layers.linear import linear, lookup
from jaxspec.layers.params import Weights, matrix, own_head, param
from jaxspec.layers.stack import StackSpec
from jaxspec.protocols import Target
from jaxspec.runtime.devices import array_bytes
from jaxspec.targets.transformer import Transformer
from pallas_kernels import Kernels
from pallas_kernels.norm.reference import norm_scale, rms_norm
from pallas_kernels.quantised import Matrix

DEFAULT_DEPTH = 3
"""The head is trained to look one token ahead, and each further level runs on its own output."""
OWN_HEAD = "mtp.lm_head.weight"
"""The name of a quantised copy of the target's LM head. No published checkpoint has it."""


class MtpDraft(StepwiseDraft):
    """An MTP head: one attention layer shaped like the target's.

    The head shares the target's embedding, and its LM head unless it has a quantised copy.
    """

    def __init__(self, weights: Weights, target: Transformer) -> None:
        hidden, layer = target.spec.hidden_size, target.stack.spec.widest_attention
        self.norm_spec = target.stack.spec.final_norm
        self.fc = matrix(weights, ("mtp.fc.weight", (hidden, 2 * hidden)))
        self.token_norm = param(weights, "mtp.pre_fc_norm_embedding.weight", hidden)
        self.state_norm = param(weights, "mtp.pre_fc_norm_hidden.weight", hidden)
        self.layer = DecoderLayer(layer, weights, "mtp.layers.0.", hidden)
        self.norm = param(weights, "mtp.norm.weight", hidden)
        self.own_head = own_head(weights, OWN_HEAD, target.head)
        self.spec = stepwise_spec(
            StackSpec(hidden, (layer,), self.norm_spec),
            weights.dtype,
            name="MTP",
            default_depth=DEFAULT_DEPTH,
            max_topk=target.spec.vocab_size,
            taps=(target.spec.layers,),
            target=target.spec,
            round_bytes=array_bytes((self.fc, self.layer.mixer.qkv)),
            level_bytes=array_bytes((self.fc, self._head(target))) + self.layer.pass_bytes,
        )

    def _head(self, target: Target) -> Matrix:
        return target.head if self.own_head is None else self.own_head.get_value()

    def fuse(self, kernels: Kernels, target: Target, features: Array) -> Array:
        """Apply the target's final norm, which the head expects and the last tap comes before."""
        assert isinstance(target, Transformer)
        scale = norm_scale(target.stack.norm[...], self.norm_spec.zero_centred)
        return rms_norm(features.astype(jnp.float32), scale, self.norm_spec.eps)

    def project(
        self, kernels: Kernels, target: Target, tokens: Array, states: Array, positions: Array
    ) -> Projected:
        """Merge the normalised embedding and hidden state with `fc`, then project to Q, K and V."""
        token = self._normed(kernels, self.token_norm, lookup(target.embedding, tokens))
        state = self._normed(kernels, self.state_norm, states)
        partials = kernels.matmul(jnp.concatenate([token, state], axis=-1), self.fc.get_value())
        norm = self.layer.spec.input_norm
        residual, x = norm.add_norm(kernels, self.layer.input_norm, None, partials)
        return Projected(residual, self._project_qkv(kernels, x, positions))

    def finish(
        self, kernels: Kernels, target: Target, rows: Projected, attended: Array
    ) -> Children:
        _, x = self._rest_of_layer(kernels, rows, attended)
        return Children(linear(kernels, x, self._head(target)), None, x.astype(jnp.float32))
