"""What turns a matmul kernel into a grouped one, in which each tile of rows has its own expert."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Groups:
    """The expert of each row tile, and the number of experts, which also marks a tile as idle."""

    tiles: Array
    count: int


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
        pl.when(expert < groups.count)(lambda: body(expert, *refs))

    return lambda *arrays: launch(for_own_expert, f"grouped_{name}", **options)(
        groups.tiles, *arrays
    )
