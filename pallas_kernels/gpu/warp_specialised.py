"""The main loop of Hopper's matmuls for many rows: warp-specialised, on a persistent grid.

One warpgroup of a thread block only copies, and each of the others multiplies its own panel of the weight.
A thread block takes one tile after another, so a tile's copies begin while the last one is being stored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import Array, lax

from pallas_kernels.gpu.layouts import NUM_SMS, TILE
from pallas_kernels.mosaic import as_index, when

SHARED_BYTES = 224 * 1024
MIN_BUSY = 0.8
"""The least share of the SMs' time that the tiles must fill. Otherwise smaller tiles are faster."""
_REGISTERS = {3: (160, 24), 2: (232, 40)}
"""By the number of panels, the registers of a thread that multiplies and of one that copies."""


def choose_panels(n: int, tiles: int) -> int | None:
    """Choose the panels of a tile that keep the SMs busiest, or None if such large tiles would not pay.

    `n` is the weight's number of outputs, and `tiles` is the number of splits times that of row tiles.
    """

    def busy(panels: int) -> float:
        waves = pl.cdiv(tiles * pl.cdiv(n, panels * TILE), NUM_SMS)
        return tiles * n / (waves * NUM_SMS * panels * TILE)

    panels = max(_REGISTERS, key=busy)  # three win a tie, since they copy less
    return panels if busy(panels) >= MIN_BUSY and n >= panels * TILE else None


class Tile(NamedTuple):
    split: Array
    row_tile: Array
    column: Array
    """The first output that the tile reads. The last tile ends with the weight, and so may overlap."""


class WideGrid(NamedTuple):
    """A matmul's tiles, and the pipeline that brings their `steps` along `k` into shared memory."""

    k_splits: int
    row_tiles: int
    n: int
    panels: int
    steps: int
    stages: int
    in_turn: int = 1
    """How many splits of `steps` each tile computes in turn, adding their results in order."""

    @property
    def _n_tiles(self) -> int:
        return pl.cdiv(self.n, self.panels * TILE)

    @property
    def _tiles(self) -> int:
        return self.k_splits * self._n_tiles * self.row_tiles

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the launch that describe the grid."""
        grid = {"grid": (min(self._tiles, NUM_SMS),), "grid_names": ("block",)}
        return grid | {"num_threads": self.panels + 1, "thread_name": "warpgroup"}

    def barriers(self, copies: int) -> list[Any]:
        """Return the scratch types of `run`'s barriers, if `copies` copies fill a slot."""
        counts = copies, self.panels
        return [plgpu.Barrier(num_arrivals=x, num_barriers=self.stages) for x in counts]

    def run(
        self,
        barriers: Sequence[Any],
        accumulators: Sequence[Any],
        fetch: Callable[[Tile, Array, Array], None],
        multiply: Callable[..., None],
        finish: Callable[[Tile, Array, list[Array]], None],
    ) -> None:
        """Compute this thread block's tiles.

        A `step` counts from the start of `k`, not of the split. A `panel` counts within its tile.

        Args:
            fetch: `fetch(tile, step, slot)` starts a step's copies, which arrive at the first barrier.
            multiply: `multiply(tile, panel, step, slot, *accumulators)` issues a step's wgmmas and
                waits for them.
            finish: `finish(tile, panel, results)` stores a panel that no earlier tile has.
        """
        (ready, free), steps, stages = barriers, self.in_turn * self.steps, self.stages
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        (blocks,), width = self.options["grid"], self.panels * TILE
        turns = lax.div(self._tiles - block + blocks - 1, blocks)

        def place(turn: Array) -> tuple[Tile, Array]:
            """Return a tile, and the first output that it writes. Row tiles vary fastest."""
            index = turn * blocks + block
            row_tile, rest = lax.rem(index, self.row_tiles), lax.div(index, self.row_tiles)
            split, column = lax.div(rest, self._n_tiles), lax.rem(rest, self._n_tiles) * width
            read = pl.multiple_of(lax.min(column, self.n - width), TILE)
            return Tile(split, row_tile, read), column

        def copy_tile(turn: Array) -> None:
            tile = place(turn)[0]

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                done = turn * steps + step
                slot = lax.rem(done, stages)
                when(done >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                fetch(tile, tile.split * steps + step, slot)

        def multiply_tile(turn: Array) -> None:
            tile, first_written = place(turn)

            def accumulate(first: Any, *sums: Any) -> list[Array]:
                @pl.loop(first, first + self.steps)
                def _(step: Array) -> None:
                    slot = lax.rem(turn * steps + step, stages)
                    plgpu.barrier_wait(ready.at[slot])
                    multiply(tile, warpgroup, tile.split * steps + step, slot, *sums)
                    plgpu.barrier_arrive(free.at[slot])

                return [total[...] for total in sums]

            def products(index: Any) -> list[Array]:
                one_split = functools.partial(accumulate, index * self.steps)
                return pl.run_scoped(one_split, *accumulators)

            def add_split(index: Array, totals: list[Array]) -> list[Array]:
                return [a + b for a, b in zip(totals, products(index), strict=True)]

            results = products(0)
            if self.in_turn > 1:
                results = lax.fori_loop(1, self.in_turn, add_split, results)
            is_new = tile.column + warpgroup * TILE >= first_written
            when(is_new)(lambda: finish(tile, warpgroup, results))

        def producer() -> None:
            plgpu.set_max_registers(_REGISTERS[self.panels][1], action="decrease")
            pl.loop(0, turns)(copy_tile)
            # Every arrival at a barrier must be awaited.
            pl.loop(0, lax.min(turns * steps, stages))(lambda i: plgpu.barrier_wait(free.at[i]))

        def consumer() -> None:
            plgpu.set_max_registers(_REGISTERS[self.panels][0], action="increase")
            pl.loop(0, turns)(multiply_tile)

        lax.switch(as_index(warpgroup != self.panels), [producer, consumer])
