"""EAGLE-3: a one-layer stepwise draft that reads the hidden states of several target layers."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxspec.drafts.heads import Vocabulary
from jaxspec.drafts.search import Children
from jaxspec.drafts.stepwise import Projected, StepwiseDraft, stepwise_spec
from jaxspec.layers.block import DecoderLayer
from jaxspec.layers.linear import flatten_rows, linear
from jaxspec.layers.params import Weights, fused_param, matrix, param, value
from jaxspec.layers.stack import StackSpec
from jaxspec.protocols import Target
from jaxspec.runtime.devices import array_bytes
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_to
from pallas_kernels.norm.reference import rms_norm


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    """An EAGLE-3 draft's architecture. The flags cover the variants among published checkpoints."""

    stack: StackSpec
    taps: tuple[int, ...]
    vocab_size: int
    default_depth: int
    meta: CheckpointMeta
    norm_before_residual: bool = False
    """Whether the residual stream starts from the normalised hidden state, not the raw one."""
    norm_before_fc: bool = False
    """Whether one RMSNorm applies to the concatenated features, before the `fc` projection."""
    norm_each_tap: bool = False
    """Whether each tap's hidden state has its own RMSNorm, before the `fc` projection."""
    norm_output: bool = False
    """Whether the next level gets the hidden state from after the final norm, not before it."""


class Eagle3Draft(StepwiseDraft):
    """A `jaxspec.protocols.Draft` for every EAGLE-3 format."""

    def __init__(self, config: Eagle3Config, weights: Weights, target: Target) -> None:
        self.config = c = config
        c.stack.check_mesh(weights.mesh)
        hidden, (layer,), self.norm_spec = c.stack.hidden, c.stack.layers, c.stack.final_norm
        # Configs do not say reliably whether there is a QK norm, so the tensors decide.
        declared = bool(layer.attention.qk_norm)
        normed = weights.has("layers.0.self_attn.q_norm.weight", default=declared)
        mixer = dataclasses.replace(layer.attention, qk_norm=self.norm_spec if normed else None)
        layer, width = dataclasses.replace(layer, mixer=mixer), len(c.taps) * hidden
        self.fc = matrix(weights, ("fc.weight", (hidden, width)))
        self.fc_norm = param(weights, "input_norm.weight", width) if c.norm_before_fc else None
        tap_norms = [(f"fc_norm.{tap}.weight", (hidden,)) for tap in range(len(c.taps))]
        self.tap_norms = fused_param(weights, *tap_norms) if c.norm_each_tap else None
        self.state_norm = param(weights, "layers.0.hidden_norm.weight", hidden)
        self.layer = DecoderLayer(layer, weights, "layers.0.", hidden, inputs=2)
        self.norm = param(weights, "norm.weight", hidden)
        self.vocabulary = Vocabulary(weights, target, c.vocab_size)
        self.spec = stepwise_spec(
            c.stack,
            weights.dtype,
            name="EAGLE-3",
            default_depth=c.default_depth,
            max_topk=c.vocab_size,
            taps=c.taps,
            target=target.spec,
            round_bytes=array_bytes((self.fc, self.layer.mixer.qkv)),
            level_bytes=array_bytes((self.layer, self.vocabulary.head(target))),
        )

    def fuse(self, kernels: Kernels, target: Target, features: Array) -> Array:
        """Project the target's concatenated hidden states down to one hidden state."""
        x, eps = features.astype(jnp.float32), self.norm_spec.eps
        if self.fc_norm is not None:
            x = rms_norm(x, self.fc_norm[...], eps)
        if self.tap_norms is not None:
            count = len(self.config.taps)
            taps, scales = (jnp.split(a, count, -1) for a in (x, self.tap_norms[...]))
            normed = [rms_norm(*pair, eps) for pair in zip(taps, scales, strict=True)]
            x = jnp.concatenate(normed, axis=-1)
        return linear(kernels, round_to(x, features.dtype), self.fc.get_value())

    def project(
        self, kernels: Kernels, target: Target, tokens: Array, states: Array, positions: Array
    ) -> Projected:
        """Project the normalised embedding and hidden state, concatenated, to Q, K and V."""
        token = self._normed(kernels, self.layer.input_norm, self.vocabulary.embed(target, tokens))
        state = self._normed(kernels, self.state_norm, states)
        residual = state if self.config.norm_before_residual else flatten_rows(kernels, states, 2)
        qkv = self._project_qkv(kernels, jnp.concatenate([token, state], axis=-1), positions)
        return Projected(residual.astype(jnp.float32), qkv)

    def finish(
        self, kernels: Kernels, target: Target, rows: Projected, attended: Array
    ) -> Children:
        residual, x = self._rest_of_layer(kernels, rows, attended)
        logits = linear(kernels, x, self.vocabulary.head(target))
        memory = x.astype(jnp.float32) if self.config.norm_output else residual
        return Children(logits, value(self.vocabulary.token_map), memory)
