"""EAGLE-3: a stepwise draft whose first state is fused from several of the target's layers."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxspec.devices import array_bytes
from jaxspec.drafts.heads import Vocabulary
from jaxspec.drafts.search import Children
from jaxspec.drafts.stepwise import Projected, StepwiseDraft, stepwise_state
from jaxspec.layers.decoder import DecoderLayer, flat_and_padded
from jaxspec.layers.geometry import Geometry
from jaxspec.layers.weights import Weights, joined, linear, param, value
from jaxspec.origin import Origin
from jaxspec.protocols import DraftSpec, Target
from pallas_kernels import Kernels
from pallas_kernels.norm import rms_norm
from pallas_kernels.ordered import round_to


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    geometry: Geometry
    taps: tuple[int, ...]
    vocab_size: int
    default_depth: int
    origin: Origin
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_each_tap: bool = False
    norm_output: bool = False


class Eagle3Draft(StepwiseDraft):
    """A `jaxspec.protocols.Draft` for every EAGLE-3 format."""

    def __init__(self, config: Eagle3Config, weights: Weights, target: Target) -> None:
        self.config = c = config
        hidden, dtype = c.geometry.hidden, weights.dtype
        normed = weights.has("layers.0.self_attn.q_norm.weight", usual=c.geometry.head_norms)
        geometry = dataclasses.replace(c.geometry, head_norms=normed)
        width = len(c.taps) * hidden
        self.fc = param(weights, "fc.weight", hidden, width)
        self.fc_norm = param(weights, "input_norm.weight", width) if c.norm_before_fc else None
        tap_norms = [(f"fc_norm.{tap}.weight", (hidden,)) for tap in range(len(c.taps))]
        self.tap_norms = joined(weights, *tap_norms) if c.norm_each_tap else None
        self.state_norm = param(weights, "layers.0.hidden_norm.weight", hidden)
        self.layer = DecoderLayer(geometry, weights, "layers.0.", inputs=2)
        self.norm = param(weights, "norm.weight", hidden)
        self.vocabulary = Vocabulary(weights, target, c.vocab_size)
        self.spec = DraftSpec(
            name="EAGLE-3",
            default_depth=c.default_depth,
            max_topk=c.vocab_size,
            stepwise=True,
            taps=c.taps,
            state=stepwise_state(geometry, dtype),
            target=target.spec,
            round_bytes=array_bytes((self.fc, self.layer.qkv)),
            level_bytes=array_bytes((self.layer, self.vocabulary.head(target))),
            kernel_obstacle=geometry.kernel_obstacle(dtype),
        )

    def fuse(self, kernels: Kernels, target: Target, features: Array) -> Array:
        x, geometry = features.astype(jnp.float32), self.config.geometry
        if self.fc_norm is not None:
            x = rms_norm(x, self.fc_norm[...], geometry.eps)
        if self.tap_norms is not None:
            taps, scales = (
                jnp.split(a, len(self.config.taps), -1) for a in (x, self.tap_norms[...])
            )
            normed = [rms_norm(*pair, geometry.eps) for pair in zip(taps, scales, strict=True)]
            x = jnp.concatenate(normed, axis=-1)
        return linear(kernels, round_to(x, features.dtype), self.fc[...])

    def project(
        self, kernels: Kernels, target: Target, tokens: Array, states: Array, positions: Array
    ) -> Projected:
        geometry = self.config.geometry
        embedded = self.vocabulary.embed(target, tokens).astype(jnp.float32)
        embedded, states, positions = (
            flat_and_padded(kernels, x, 2) for x in (embedded, states, positions)
        )
        _, token = kernels.add_norm(embedded, None, self.layer.input_norm[...], geometry.eps)
        _, state = kernels.add_norm(states, None, self.state_norm[...], geometry.eps)
        x = jnp.concatenate([token, state], axis=-1)
        residual = state.astype(jnp.float32) if self.config.norm_before_residual else states
        return Projected(
            residual, self.layer.project(kernels, x, geometry.rope.rotation(positions))
        )

    def finish(
        self, kernels: Kernels, target: Target, rows: Projected, attended: Array
    ) -> Children:
        residual, x = self._rest_of_layer(kernels, rows, attended)
        logits = linear(kernels, x, self.vocabulary.head(target))
        memory = x.astype(jnp.float32) if self.config.norm_output else residual
        return Children(logits, value(self.vocabulary.token_map), memory)
