"""The reference matmuls of a few activation rows with a weight that is stored `[out, in]`."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels.batch_invariant import pad_axis, round_to
from pallas_kernels.device import on_cpu
from pallas_kernels.quantised import (
    Matrix,
    QuantisedMatrix,
    dequantised_product,
    without_first_rows,
)

MIN_ROWS = 16
"""On an accelerator, a product's rows are padded to a multiple of this, so that it is always a matmul."""
K_SPLITS, MAX_SPLIT_OUTPUTS = 4, 6144


def precision_for(operand: Array) -> lax.Precision | None:
    """Keep an accelerator from multiplying float32 operands in a narrower format."""
    return lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32, precision=precision_for(a))


def isolated_product(spec: str, a: Array, b: Array) -> Array:
    """Compute a float32 einsum into which XLA fuses nothing, since it would then round otherwise."""
    return lax.optimization_barrier(_einsum(spec, *lax.optimization_barrier((a, b))))


def _product(x: Array, weight: Array) -> Array:
    """Compute `x @ weight.T` in float32.

    An operand with a single row is padded. XLA would otherwise use a matrix-vector routine, which
    sums in a different order, and on a CPU is ten times slower in bfloat16.
    """
    rows, n = x.shape[0], weight.shape[0]
    weight = pad_axis(weight, 0, 8) if n == 1 else weight
    if on_cpu():
        return _einsum("mk,nk->mn", pad_axis(x, 0, 2) if rows == 1 else x, weight)[:rows, :n]
    return isolated_product("mk,nk->mn", pad_axis(x, 0, MIN_ROWS), weight)[:rows, :n]


def _splits(n: int, k: int) -> bool:
    """Return whether a weight has so few outputs that they alone would leave an accelerator idle."""
    return 8 <= n <= MAX_SPLIT_OUTPUTS and k % (K_SPLITS * 256) == 0


def matmul(
    x: Float[Array, "rows k"], weight: Matrix, *, split_k: bool = True, skip: int = 0
) -> Float[Array, "k_splits rows n"]:
    """Compute `x @ weight.T` in float32, as split-K partial sums that the consumer adds in order.

    Unless `split_k` is false, an accelerator may split `k`, by the weight's shape alone. For many
    rows it may return their sum, so a consumer must add the partial sums before it adds anything else.
    The first `skip` output columns are left out, and a kernel need not read their weights.
    """
    weight, skip = without_first_rows(weight, skip)
    if (
        split_k
        and not on_cpu()
        and not isinstance(weight, QuantisedMatrix)
        and _splits(*weight.shape)
    ):
        parts = (a.reshape(len(a), K_SPLITS, -1) for a in (pad_axis(x, 0, MIN_ROWS), weight))
        return isolated_product("msk,nsk->smn", *parts)[:, : len(x), skip:]
    return dequantised_product(_product, x, weight)[None, :, skip:]


def swiglu(gate: Array, up: Array | float) -> Array:
    return gate / (1 + jnp.exp(-gate)) * up


def gated_matmul(x: Float[Array, "rows k"], gate: Matrix, up: Matrix) -> Float[Array, "rows n"]:
    """Compute `silu(x @ gate.T) * (x @ up.T)` in float32, and round it once to `x.dtype`."""
    return round_to(
        swiglu(*(matmul(x, weight, split_k=False)[0] for weight in (gate, up))), x.dtype
    )
