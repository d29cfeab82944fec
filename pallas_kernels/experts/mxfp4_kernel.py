"""The grouped matmul for gpt-oss's MXFP4 experts, which dequantises them in registers.

A row of 2,880 weights is not a whole number of pipeline steps, and padding it would copy every expert
at each call. So the last step ends at the row's end, and overlaps the step before it. The activations
have zeros for the columns that it reads again.
"""

from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.gpu.bitcast import by_quarters
from pallas_kernels.gpu.fp4_order import RUN, to_fp4_order
from pallas_kernels.gpu.fp4_unpack import load_quarters, unpack_mxfp4
from pallas_kernels.gpu.groups import Groups, launch_tiles, tile_rows
from pallas_kernels.gpu.layouts import SWIZZLED, TILE, store_transposed
from pallas_kernels.gpu.pipeline import Pipeline
from pallas_kernels.gpu.tensor_cores import pipelined_products
from pallas_kernels.matmul.quantised_kernel import STAGES
from pallas_kernels.mosaic import Launcher
from pallas_kernels.quantised import MXFP4_GROUP, Mxfp4


def _with_overlap(x: Array) -> Array:
    """Insert zeros before the columns that only the last step reads, so that each step has `RUN`."""
    whole, rest = jnp.split(x, [x.shape[1] // RUN * RUN], axis=1)
    return jnp.concatenate([whole, jnp.pad(rest, ((0, 0), (-x.shape[1] % RUN, 0)))], axis=1)


def mxfp4_matmul(launch: Launcher, x: Array, weight: Mxfp4, groups: Groups) -> Array:
    """See `pallas_kernels.experts.reference.grouped_matmul`. An expert's sizes are multiples of 64."""
    if x.shape[1] < RUN:  # there is no step to overlap
        x = pad_axis(x, 1, RUN)
        weight = Mxfp4(
            pad_axis(weight.codes, 1, RUN // 2), pad_axis(weight.exponents, 1, RUN // MXFP4_GROUP)
        )
    k, n = x.shape[1], len(weight.codes) // groups.count
    assert n % TILE == k % TILE == 0
    row_tile, steps = groups.size, pl.cdiv(k, RUN)
    stages = min(STAGES, steps)
    ring = Pipeline(launch, stages, copies=0, others=2)

    def body(expert: Array, x_ref: Any, weight_ref: Mxfp4, out_ref: Any, *scratch: Any) -> None:
        codes_smem, x_smem, ready = scratch
        top, pipeline = lax.axis_index("n") * TILE, ring.bind(ready)
        panel = pl.ds(pl.multiple_of(expert * n + top, TILE), TILE)
        x_rows = tile_rows(x_ref, row_tile)

        def window(ref: Any, step: Any, weights_per_byte: int) -> Any:
            """Return the part of the codes or the exponents that a step reads."""
            size = RUN // weights_per_byte
            start = jnp.minimum(step * size, ref.shape[1] - size)
            return ref.at[panel, pl.ds(pl.multiple_of(start, TILE // weights_per_byte), size)]

        def fetch(step: Any, slot: Any) -> None:
            codes, columns = window(weight_ref.codes, step, 2), pl.ds(step * RUN, RUN)
            pipeline.copy_any(codes, codes_smem.at[slot], slot, by_quarters(RUN // 2))
            pipeline.copy_activations(x_ref.at[x_rows, columns], x_smem.at[slot], slot)

        def unpack(step: Array, slot: Array) -> list[Array]:
            # The exponents skip shared memory, since TMA needs rows of a multiple of 16 bytes.
            exponents = load_quarters(window(weight_ref.exponents, step, MXFP4_GROUP))
            pipeline.wait(slot, step, steps)
            return [unpack_mxfp4(launch, load_quarters(codes_smem.at[slot]), exponents)]

        (result,) = pipelined_products(pipeline, steps, x_smem, fetch, unpack)
        store_transposed(out_ref.at[tile_rows(out_ref, row_tile), pl.ds(top, TILE)], result)

    return launch_tiles(
        launch,
        body,
        groups,
        "mxfp4_matmul",
        out_type=jax.ShapeDtypeStruct((groups.rows, n), jnp.float32),
        grid=(n // TILE, len(groups.tiles)),
        grid_names=("n", "rows"),
        scratch_types=[
            plgpu.SMEM((stages, TILE, RUN // 2), jnp.uint8),  # a swizzle needs aligned steps
            plgpu.SMEM((stages, row_tile, RUN), x.dtype, transforms=SWIZZLED),
            ring.barriers,
        ],
    )(to_fp4_order(_with_overlap(x)), weight)[None]
