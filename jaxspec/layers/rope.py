"""Rotary position embeddings, with Llama-3 and YaRN scaling."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.qkv_rope.reference import Rotation


@dataclasses.dataclass(frozen=True)
class Rope:
    """The angle that each pair of a head turns by for each position, and a gain on both."""

    theta: float
    frequencies: tuple[float, ...]
    gain: float = 1.0

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    def rotation(self, positions: Array) -> Rotation:
        frequencies = np.array([self.frequencies], np.float32)
        angles = positions.astype(jnp.float32)[:, None] * frequencies
        return Rotation(jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain)


def _frequencies(width: int, theta: float) -> np.ndarray:
    return theta ** (-np.arange(0, width, 2) / width)


def _stretch(frequencies: np.ndarray, unscaled: np.ndarray, factor: float) -> tuple[float, ...]:
    unscaled = np.clip(unscaled, 0, 1)
    return tuple((frequencies * (unscaled + (1 - unscaled) / factor)).tolist())


def plain_rope(width: int, theta: float) -> Rope:
    return Rope(theta, tuple(_frequencies(width, theta).tolist()))


def llama3_rope(
    width: int, theta: float, factor: float, original: int, low: float, high: float
) -> Rope:
    """Slow down the pairs that turn fewer than `high` times within the `original` context."""
    frequencies = _frequencies(width, theta)
    turns = original * frequencies / (2 * math.pi)
    return Rope(theta, _stretch(frequencies, (turns - low) / (high - low), factor))


def yarn_rope(
    width: int,
    theta: float,
    factor: float,
    original: int,
    *,
    fast: float,
    slow: float,
    truncate: bool,
    gain: float | None,
) -> Rope:
    """YaRN (Peng et al., 2023): a ramp between the pairs that turn `fast` and `slow` times."""
    start, end = (
        width * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))
        for turns in (fast, slow)
    )
    if truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, width - 1)
    ramp = (np.arange(width // 2) - start) / ((end - start) or 1e-3)
    if gain is None:
        gain = 1 + 0.1 * math.log(max(factor, 1))
    return Rope(theta, _stretch(_frequencies(width, theta), 1 - ramp, factor), gain)
