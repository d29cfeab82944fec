"""Products on the tensor cores, through Hopper's wgmma or the portable `mma.sync`.

Both compute `wide @ narrow.T` in float32, and sum over the columns from first to last. The narrow
operand is a swizzled `[rows, k]` buffer in shared memory. A wide operand is `[64, k]`, and is either
such a buffer or an array in registers. The operands have one 16-bit type, and they and the result have
the layout `WGMMA`. A narrow operand that is stored the other way round is wrapped in `Transposed`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.layouts import SWIZZLED, TILE, WGMMA
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.mosaic import Launcher

_LHS, _RHS = plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16)
_SWIZZLE_COLUMNS = 64


class Transposed(NamedTuple):
    """A narrow operand that is stored as `[k, rows]`.

    A product transposes its narrow operand, and Mosaic refuses a buffer that is transposed twice.
    """

    ref: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape[::-1]


def _right_side(narrow: Any, columns: slice | None = None) -> Any:
    """Return `narrow.T`, or that of some of its columns."""
    if isinstance(narrow, Transposed):
        return narrow.ref.at[columns] if columns else narrow.ref
    return (narrow.at[:, columns] if columns else narrow).transpose((1, 0))


def _in_registers(operand: Any) -> bool:
    return isinstance(operand, Array)


def start_wgmma(launch: Launcher, total: Any, wide: Any, narrow: Any, staging: Any = None) -> None:
    """Start a wgmma. The interpreter can only read its operands from memory, so there they are staged.

    It allocates the buffer for that itself, except in a kernel of several warpgroups, which passes `staging`.
    """
    if launch.interpret is None or not _in_registers(wide):
        return plgpu.wgmma(total, wide, _right_side(narrow))

    def staged(ref: Any) -> None:
        ref[...] = wide
        start_wgmma(launch, total, ref, narrow)

    if staging is not None:
        return staged(staging)
    return pl.run_scoped(staged, plgpu.SMEM(wide.shape, wide.dtype, transforms=SWIZZLED))


def _as_lhs(x: Array) -> Array:
    """Rename the layout of a wide operand. Both instructions want it in the same registers."""

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, _LHS)
    )
    def rename(_: Any, x: Any) -> Any:
        layout = _LHS.to_mgpu()
        registers = x.registers.reshape(layout.registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return rename(x)


def _mma(launch: Launcher, totals: list[Array], wides: Sequence[Any], narrow: Any) -> list[Array]:
    """Add each wide operand's product to its total. The interpreter has no mma, and uses a dot."""
    if launch.interpret is not None:
        rhs = _right_side(narrow)[...].astype(jnp.float32)
        return [
            t + wide[...].astype(jnp.float32) @ rhs for t, wide in zip(totals, wides, strict=True)
        ]
    for start in range(0, narrow.shape[1], _SWIZZLE_COLUMNS):
        columns = slice(start, start + _SWIZZLE_COLUMNS)
        rhs = plgpu.load(_right_side(narrow, columns), layout=_RHS)
        lhs = [
            _as_lhs(wide[:, columns])
            if _in_registers(wide)
            else plgpu.load(wide.at[:, columns], layout=_LHS)
            for wide in wides
        ]
        totals = [plgpu.mma(total, x, rhs) for total, x in zip(totals, lhs, strict=True)]
    return totals


def _zeros(count: int, rows: int) -> list[Array]:
    return [plgpu.layout_cast(jnp.zeros((TILE, rows), jnp.float32), WGMMA)] * count


def products(launch: Launcher, wides: Sequence[Any], narrow: Any) -> list[Array]:
    """Return the product of each wide operand with `narrow`."""
    count, rows = len(wides), narrow.shape[0]
    if not launch.instructions.wgmma:
        return _mma(launch, _zeros(count, rows), wides, narrow)

    def multiply(*totals: Any) -> list[Array]:
        for total, wide in zip(totals, wides, strict=True):
            start_wgmma(launch, total, wide, narrow)
        return [total[...] for total in totals]

    return pl.run_scoped(multiply, *[plgpu.ACC((TILE, rows), jnp.float32)] * count)


def pipelined_products(
    pipeline: Pipeline,
    steps: int,
    x_smem: Any,
    fetch: Callable[[Any, Any], None],
    weights_of: Callable[[Array, Array], Sequence[Any]],
    count: int = 1,
) -> list[Array]:
    """Run a matmul's main loop: sum `steps` products for each of `count` weights.

    Args:
        x_smem: The activations in shared memory, `[stages, rows, columns]`.
        fetch: `fetch(step, slot)` starts to copy a step's weights and activations into a slot.
        weights_of: `weights_of(step, slot)` waits for those copies, and returns the wide operands.
    """
    launch, rows, refills = pipeline.launch, x_smem.shape[1], pipeline.stages < steps

    def refill(step: Array, slot: Array, loaded: bool) -> None:
        if refills:
            pipeline.refill(step, steps, lambda later: fetch(later, slot), loaded)

    def add_mma(step: Array, totals: list[Array]) -> list[Array]:
        slot = pipeline.slot(step)
        totals = _mma(launch, totals, weights_of(step, slot), x_smem.at[slot])
        refill(step, slot, loaded=True)
        return totals

    def with_wgmma(*totals: Any) -> list[Array]:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            slot = pipeline.slot(step)
            wides = weights_of(step, slot)
            for total, wide in zip(totals, wides, strict=True):
                start_wgmma(launch, total, wide, x_smem.at[slot])
            if refills or _in_registers(wides[0]):
                plgpu.wgmma_wait(0)
            refill(step, slot, loaded=_in_registers(wides[0]))

        return [total[...] for total in totals]

    for step in range(pipeline.stages):
        fetch(step, step)
    if launch.instructions.wgmma:
        return pl.run_scoped(with_wgmma, *[plgpu.ACC((TILE, rows), jnp.float32)] * count)
    return lax.fori_loop(0, steps, add_mma, _zeros(count, rows))
