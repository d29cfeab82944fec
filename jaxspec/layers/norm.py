"""RMSNorm, fused with the residual add that comes before it."""

import dataclasses
from typing import Any

from jax import Array

from pallas_kernels import Kernels


@dataclasses.dataclass(frozen=True)
class NormSpec:
    eps: float
    zero_centred: bool = False
    """Whether the checkpoint stores `weight - 1`."""

    def add_norm(
        self, kernels: Kernels, weight: Any, residual: Array, partials: Any, for_fp4: bool = False
    ) -> tuple[Array, Array]:
        """Add a matmul's partial sums, if any, to the float32 residual. Returns the sum and its norm.

        `for_fp4` says that only NVFP4 matmuls read the norm, so a kernel may write it in their order.
        """
        return kernels.add_norm(
            residual, partials, weight[...], self.eps, self.zero_centred, for_fp4
        )
