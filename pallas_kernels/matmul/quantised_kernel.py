"""The matmul for quantised weights, which dequantises them in registers.

As in `pallas_kernels.matmul.kernel`, the weight is the 64-row operand, and its shape alone
decides the order of a sum. For many rows, Hopper has a second kernel with larger tiles, in which
several panels share each copy of the activations.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis, round_up, sum_partials
from pallas_kernels.gpu.fp4_order import to_fp4_order
from pallas_kernels.gpu.groups import Groups, launch_tiles, tile_rows
from pallas_kernels.gpu.layouts import (
    ROWS,
    SWIZZLED,
    TILE,
    store_transposed,
)
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.gpu.tensor_cores import pipelined_products, start_wgmma
from pallas_kernels.gpu.warp_specialised import SHARED_BYTES, Tile, WideGrid, choose_panels
from pallas_kernels.matmul.quantised_panels import (
    PANEL_BYTES,
    Panel,
    count_copies,
    padded,
    panel_buffers,
    step_columns,
)
from pallas_kernels.matmul.quantised_splits import Span, choose_spans
from pallas_kernels.mosaic import Launcher, when
from pallas_kernels.quantised import Fp4, Quantised

MAX_ROW_TILE, WIDE_ROW_TILE = 64, 128
STAGES = 2


def _few_rows(
    launch: Launcher, x: Array, segments: Sequence[Any], spans: list[Span], experts: Groups | None
) -> list[Array]:
    """Give each thread block one panel, one split and up to 64 rows. Each span has its own result."""
    count, rows = (experts.count, experts.rows) if experts else (1, len(x))
    row_tile = round_up(pl.cdiv(rows, pl.cdiv(rows, MAX_ROW_TILE)), ROWS)
    row_tile, columns = experts.size if experts else row_tile, step_columns(segments[0])
    all_steps = x.shape[1] // columns
    others = count_copies(segments[0])  # any scales, and the activations
    ring = Pipeline(launch, min(STAGES, all_steps), copies=1, others=others)

    def body(expert: Array | None, x_ref: Any, segment_refs: Any, outs: Any, *scratch: Any) -> None:
        *buffers, x_smem, ready = scratch
        pipeline, x_rows = ring.bind(ready), tile_rows(x_ref, row_tile)

        def multiply(span: Span, out_ref: Any, task: Array) -> None:
            split, column = lax.div(task, span.panels), lax.rem(task, span.panels) * TILE
            panel = Panel(launch, segment_refs, span.first * TILE + column, expert, count)
            steps = all_steps // span.k_splits

            def fetch(step: Any, slot: Any) -> None:
                step += split * steps
                panel.fetch(pipeline, step, slot, *(buffer.at[slot] for buffer in buffers))
                source = x_ref.at[x_rows, pl.ds(step * columns, columns)]
                pipeline.copy_activations(source, x_smem.at[slot], slot)

            def unpack(step: Array, slot: Array) -> list[Array]:
                pipeline.wait(slot, step, steps)
                return [panel.unpack(split * steps + step, *(b.at[slot] for b in buffers))]

            (result,) = pipelined_products(pipeline, steps, x_smem, fetch, unpack)
            out = out_ref.at[split, tile_rows(out_ref, row_tile), pl.ds(column, TILE)]
            store_transposed(out, panel.scaled(result))

        task = lax.axis_index("task")
        for span, out_ref in zip(spans, outs, strict=True):
            is_own = (task >= 0) & (task < span.panels * span.k_splits)
            when(len(spans) == 1 or is_own)(functools.partial(multiply, span, out_ref, task))
            task -= span.panels * span.k_splits

    shapes = [(span.k_splits, round_up(rows, row_tile), span.panels * TILE) for span in spans]
    (results,) = launch_tiles(
        launch,
        body,
        experts,
        "quantised_matmul",
        out_type=([jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],),
        grid=(sum(span.panels * span.k_splits for span in spans), pl.cdiv(rows, row_tile)),
        grid_names=("task", "rows"),
        scratch_types=[
            *panel_buffers(segments[0], ring.stages),
            plgpu.SMEM((ring.stages, row_tile, columns), x.dtype, transforms=SWIZZLED),
            ring.barriers,
        ],
    )(pad_axis(x, 0, row_tile), tuple(segments))
    return [result[:, :rows] for result in results]


def _many_rows(
    launch: Launcher, x: Array, segments: Sequence[Any], span: Span, panels: int
) -> Array:
    """Give each tile `panels` panels, one split and 128 rows. `span.first` must be 0."""
    n, k_splits, columns = span.panels * TILE, span.k_splits, step_columns(segments[0])
    steps, copies = x.shape[1] // columns // k_splits, count_copies(segments[0])
    stages = SHARED_BYTES // (2 * WIDE_ROW_TILE * columns + panels * PANEL_BYTES)
    grid = WideGrid(k_splits, len(x) // WIDE_ROW_TILE, n, panels, steps, stages)

    def body(x_ref: Any, segment_refs: Any, out_ref: Any, *scratch: Any) -> None:
        *buffers, x_smem, staging, ready, free = scratch
        pipeline = Pipeline(launch, stages, copies, ready=ready)

        def panel(tile: Tile, index: Any) -> Panel:
            return Panel(launch, segment_refs, tile.column + index * TILE)

        def rows(tile: Tile) -> Any:
            return pl.ds(tile.row_tile * WIDE_ROW_TILE, WIDE_ROW_TILE)

        def fetch(tile: Tile, step: Array, slot: Array) -> None:
            @pl.loop(0, panels)
            def _(index: Array) -> None:
                panel(tile, index).fetch(
                    pipeline, step, slot, *(b.at[slot, index] for b in buffers)
                )

            source = x_ref.at[rows(tile), pl.ds(step * columns, columns)]
            pipeline.copy(source, x_smem.at[slot], slot)

        def multiply(tile: Tile, index: Array, step: Array, slot: Array, total: Any) -> None:
            wide = panel(tile, index).unpack(step, *(b.at[slot, index] for b in buffers))
            own = None if staging is None else staging.at[index]
            start_wgmma(launch, total, wide, x_smem.at[slot], own)
            plgpu.wgmma_wait(0)  # meanwhile, the other warpgroups dequantise
            plgpu.commit_smem()  # the loads of the codes must end before the slot is refilled

        def finish(tile: Tile, index: Array, results: list[Array]) -> None:
            own = panel(tile, index)
            out = out_ref.at[tile.split, rows(tile), pl.ds(own.top, TILE)]
            store_transposed(out, own.scaled(*results))

        total = plgpu.ACC((TILE, WIDE_ROW_TILE), jnp.float32)
        grid.run((ready, free), [total], fetch, multiply, finish)

    return launch(
        body,
        "many_rows_quantised_matmul",
        out_type=jax.ShapeDtypeStruct((k_splits, len(x), n), jnp.float32),
        scratch_types=[
            *panel_buffers(segments[0], stages, panels),
            plgpu.SMEM((stages, WIDE_ROW_TILE, columns), x.dtype, transforms=SWIZZLED),
            launch.interpret and plgpu.SMEM((panels, TILE, columns), x.dtype, transforms=SWIZZLED),
            *grid.barriers(copies=panels * copies + 1),
        ],
        **grid.options,
    )(x, tuple(segments))


def span_products(
    launch: Launcher,
    x: Array,
    segments: Sequence[Quantised],
    split_k: bool,
    experts: Groups | None = None,
) -> list[Array]:
    """Multiply `x` by quantised segments of one format, each padded to whole panels.

    Returns the split-K partial sums of each `Span`. With `experts`, each segment holds every expert's rows.
    """
    columns, segments = step_columns(segments[0]), list(map(padded, segments))
    x = pad_axis(x, 1, columns)
    x = to_fp4_order(x) if isinstance(segments[0], Fp4) else x
    n = sum(len(segment.codes) for segment in segments) // (experts.count if experts else 1)
    spans = choose_spans(n // TILE, x.shape[1] // columns) if split_k else [Span(0, n // TILE, 1)]
    most, *tail = spans
    is_wide = launch.instructions.wgmma and experts is None and len(x) % WIDE_ROW_TILE == 0
    tiles = most.k_splits * len(x) // WIDE_ROW_TILE
    if is_wide and (panels := choose_panels(most.panels * TILE, tiles)):
        rest = _few_rows(launch, x, segments, tail, None) if tail else []
        return [_many_rows(launch, x, segments, most, panels), *rest]
    return _few_rows(launch, x, segments, spans, experts)


def quantised_matmul(
    launch: Launcher,
    x: Array,
    segments: Sequence[Quantised],
    split_k: bool,
    experts: Groups | None = None,
) -> Array:
    """Multiply `x` by quantised segments of one format, concatenating the outputs.

    The result is as for `pallas_kernels.matmul.reference.matmul`. With `experts`, each expert's rows
    must be a multiple of 64.
    """
    sizes = [len(segment.codes) // (experts.count if experts else 1) for segment in segments]
    assert experts is None or not any(size % TILE for size in sizes)
    starts = list(itertools.accumulate((round_up(size, TILE) for size in sizes), initial=0))
    out, *tail = span_products(launch, x, segments, split_k, experts)
    out = jnp.concatenate([out, *(sum_partials(partials)[None] for partials in tail)], axis=2)
    if starts[-1] == sum(sizes):
        return out
    places = zip(starts, sizes, strict=False)
    return jnp.concatenate([out[..., start : start + size] for start, size in places], axis=2)
