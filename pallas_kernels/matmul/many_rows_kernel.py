"""The Hopper matmul for so many rows that arithmetic bounds it, and not the weight's bytes.

It adds the same products in the same order as `pallas_kernels.matmul.kernel`, in much larger tiles. A
thread block is warp-specialised: one warpgroup only copies, and each of the others multiplies its own
panel of the weight. The grid is persistent, so a tile's copies begin while the last one is being stored.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.layouts import NUM_SMS, ROWS, SWIZZLED, TILE, store_transposed
from pallas_kernels.matmul.reference import swiglu
from pallas_kernels.mosaic import Launcher

K_TILE, MAX_PART, MIN_ROWS = 64, 128, 192
SHARED_BYTES = 224 * 1024
MIN_BUSY = 0.8
"""The least share of the SMs' time that the tiles must fill. Otherwise smaller tiles are faster."""
_REGISTERS = {2: (232, 40), 3: (160, 24)}
"""By the number of panels, the registers of a thread that multiplies and of one that copies."""


class WideTiles(NamedTuple):
    """A tile's shape. A warpgroup has two accumulators: for a gate and an up weight, or for two parts."""

    part: int  # the activation rows of one accumulator
    parts: int
    panels: int


def choose_wide_tiles(rows: int, n: int, k_splits: int, gated: bool) -> WideTiles | None:
    """Choose the tiles that keep the SMs busiest, or None if this kernel would not pay."""
    parts = 1 if gated else 2
    row_tiles = pl.cdiv(rows, parts * MAX_PART)
    if rows < MIN_ROWS or rows % (row_tiles * parts * ROWS):
        return None

    def busy(panels: int) -> float:
        waves = pl.cdiv(k_splits * row_tiles * pl.cdiv(n, panels * TILE), NUM_SMS)
        return k_splits * row_tiles * n / (waves * NUM_SMS * panels * TILE)

    panels = max(_REGISTERS, key=busy)
    pays = busy(panels) >= MIN_BUSY and n >= panels * TILE
    return WideTiles(rows // (row_tiles * parts), parts, panels) if pays else None


def many_rows_matmul(
    launch: Launcher, x: Array, weights: Sequence[Array], k_splits: int, skip: int, tiles: WideTiles
) -> Array:
    """See `plain_matmul`. Both sides of the weights are multiples of 64."""
    height, width, gated = tiles.parts * tiles.part, tiles.panels * TILE, len(weights) == 2
    n = len(weights[0]) - skip
    steps = x.shape[1] // k_splits // K_TILE
    stages = SHARED_BYTES // (2 * K_TILE * (len(weights) * width + height))
    n_tiles, row_tiles = pl.cdiv(n, width), len(x) // height
    count = k_splits * n_tiles * row_tiles
    blocks = min(count, NUM_SMS)

    def body(x_ref: Any, w_refs: Any, out_ref: Any, *scratch: Any) -> None:
        w_smem, x_smem, ready, free = scratch
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        turns = lax.div(count - block + blocks - 1, blocks)

        def place(turn: Array) -> tuple[Array, Array, Array]:
            """Return a tile's split, first row and first column. Row tiles vary fastest."""
            index = turn * blocks + block
            row, rest = lax.rem(index, row_tiles), lax.div(index, row_tiles)
            return lax.div(rest, n_tiles), row * height, lax.rem(rest, n_tiles) * width

        def first_read(column: Array) -> Array:
            """The last tile ends with the weight, and so may overlap the one before it."""
            return pl.multiple_of(jnp.minimum(column, n - width), TILE)

        def copy_tile(turn: Array) -> None:
            split, row, column = place(turn)

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                done, k = turn * steps + step, pl.ds((split * steps + step) * K_TILE, K_TILE)
                slot = lax.rem(done, stages)
                pl.when(done >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                for index, w_ref in enumerate(w_refs):
                    source = w_ref.at[pl.ds(skip + first_read(column), width), k]
                    plgpu.copy_gmem_to_smem(source, w_smem.at[slot, index], ready.at[slot])
                source = x_ref.at[pl.ds(row, height), k]
                plgpu.copy_gmem_to_smem(source, x_smem.at[slot], ready.at[slot])

        def multiply_tile(turn: Array) -> None:
            panel = pl.multiple_of(warpgroup * TILE, TILE)

            def accumulate(*sums: Any) -> list[Array]:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    slot = lax.rem(turn * steps + step, stages)
                    plgpu.barrier_wait(ready.at[slot])
                    for index, total in enumerate(sums):
                        weight, part = divmod(index, tiles.parts)
                        wide = w_smem.at[slot, weight, pl.ds(panel, TILE)]
                        narrow = x_smem.at[slot, pl.ds(part * tiles.part, tiles.part)]
                        plgpu.wgmma(total, wide, narrow.transpose((1, 0)))
                    plgpu.wgmma_wait(0)  # the other warpgroups keep the tensor cores busy
                    plgpu.barrier_arrive(free.at[slot])

                return [total[...] for total in sums]

            results = pl.run_scoped(accumulate, *[plgpu.ACC((TILE, tiles.part), jnp.float32)] * 2)
            split, row, column = place(turn)
            own = pl.multiple_of(first_read(column) + panel, TILE)

            @pl.when(own >= column)
            def _() -> None:
                for part, result in enumerate([swiglu(*results)] if gated else results):
                    rows = pl.ds(row + part * tiles.part, tiles.part)
                    store_transposed(out_ref.at[split, rows, pl.ds(own, TILE)], result)

        def copy() -> None:
            plgpu.set_max_registers(_REGISTERS[tiles.panels][1], action="decrease")
            pl.loop(0, turns)(copy_tile)
            # Every arrival at a barrier must be awaited.
            pl.loop(0, jnp.minimum(turns * steps, stages))(lambda i: plgpu.barrier_wait(free.at[i]))

        def multiply() -> None:
            plgpu.set_max_registers(_REGISTERS[tiles.panels][0], action="increase")
            pl.loop(0, turns)(multiply_tile)

        lax.cond(warpgroup == tiles.panels, copy, multiply)

    return launch(
        body,
        "many_rows_gated_matmul" if gated else "many_rows_matmul",
        out_type=jax.ShapeDtypeStruct((k_splits, len(x), n), x.dtype if gated else jnp.float32),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=tiles.panels + 1,
        thread_name="warpgroup",
        scratch_types=[
            plgpu.SMEM((stages, len(weights), width, K_TILE), x.dtype, transforms=SWIZZLED),
            plgpu.SMEM((stages, height, K_TILE), x.dtype, transforms=SWIZZLED),
            plgpu.Barrier(num_arrivals=len(weights) + 1, num_barriers=stages),
            plgpu.Barrier(num_arrivals=tiles.panels, num_barriers=stages),
        ],
    )(x, tuple(weights))
