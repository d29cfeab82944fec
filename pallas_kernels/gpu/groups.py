"""What turns a matmul kernel into a grouped one, in which each tile of rows has its own expert."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
from jax import Array, lax

from pallas_kernels.mosaic import when


@dataclasses.dataclass(frozen=True)
class Groups:
    """The expert of each row tile, the rows in a tile, and the number of experts."""

    tiles: Array
    size: int
    count: int

    @property
    def rows(self) -> int:
        return len(self.tiles) * self.size


def tile_rows(ref: Any, size: int) -> Any:
    """Return this thread block's rows of `ref`. If `ref` has only one tile, all the blocks share it."""
    return pl.ds(0 if ref.shape[-2] == size else lax.axis_index("rows") * size, size)


def launch_tiles(
    launch: Callable[..., Any],
    body: Callable[..., None],
    groups: Groups | None,
    name: str,
    **options: Any,
) -> Callable[..., Any]:
    """Launch `body(expert, *refs)`, whose grid has the axis "rows". Without groups, `expert` is None."""
    if groups is None:
        return launch(lambda *refs: body(None, *refs), name, **options)

    def for_own_expert(tiles_ref: Any, *refs: Any) -> None:
        expert = tiles_ref[lax.axis_index("rows")]
        when((expert >= 0) & (expert < groups.count))(lambda: body(expert, *refs))

    return lambda *arrays: launch(for_own_expert, f"grouped_{name}", **options)(
        groups.tiles, *arrays
    )
