"""Rotary position embeddings (RoPE)."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.qkv_rope.reference import Rotation


@dataclasses.dataclass(frozen=True)
class Rope:
    """The parameters of a RoPE, with any context scaling already applied.

    `frequencies` gives the angle per position by which each pair of a head's elements rotates.
    `gain` multiplies the cosines and the sines, and is the attention factor of YaRN or LongRoPE.
    """

    theta: float
    frequencies: tuple[float, ...]
    gain: float = 1.0

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    def disabled(self) -> "Rope":
        """Return a RoPE that turns by no angle, so that a layer without one runs the same kernels."""
        return Rope(self.theta, (0.0,) * len(self.frequencies))

    def rotation(self, positions: Array) -> Rotation:
        frequencies = np.array([self.frequencies], np.float32)
        angles = positions.astype(jnp.float32)[:, None] * frequencies
        return Rotation(jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain)
