"""RMSNorm, fused with the residual add that comes before it."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """The settings of an RMSNorm."""

    eps: float
    zero_centred: bool = False
    """Whether the checkpoint stores `weight - 1`."""

    def add_norm(
        self, kernels: Kernels, weight: Any, residual: Any, partials: Any, for_fp4: bool = False
    ) -> tuple[Array, Array]:
        """Add a matmul's split-K partial sums, if any, to the float32 residual, then apply RMSNorm.

        The residual may be None too. Returns the new one and its normalised value. `for_fp4` says that
        only NVFP4 matmuls read the normalised value, so a kernel may write it in their order.
        """
        scale = weight[...]
        return kernels.add_norm(residual, partials, scale, self.eps, self.zero_centred, for_fp4)

    def of_output(self, kernels: Kernels, weight: Any, partials: Array) -> Array:
        """Normalise a sublayer's output. The result is a single partial sum, in the weight's dtype."""
        normed = self.add_norm(kernels, weight, None, partials)[1]
        return (no_fma(normed) if normed.dtype == jnp.float32 else normed)[None]
