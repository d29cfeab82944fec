"""Routing, mixing and the grouped matmul, against a loop over the rows."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxspec.loading.random_weights import RandomWeights
from pallas_kernels import XLA
from pallas_kernels.experts.reference import Routes, mix_experts, tile_shape
from pallas_kernels.quantised import Mxfp4, QuantisedMatrix, dequantised, stacked_part
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.conftest import ON_HOPPER
from tests.support import exhaustive, slow


def test_the_lower_index_wins_a_tie_and_the_weights_are_a_softmax(kernels):
    logits = jnp.log(jnp.array([[1.0, 4, 1, 1, 3], [2, 2, 2, 2, 2], [9, 1, 1, 1, 1]]))
    route = functools.partial(kernels.route, jnp.stack([logits / 2] * 2), rows=2, top_k=3)
    experts, weights = route(renormalise=False)
    assert experts.tolist() == [[1, 4, 0], [0, 1, 2]]
    np.testing.assert_allclose(weights, [[0.4, 0.3, 0.1], [0.2] * 3], rtol=1e-6)
    np.testing.assert_allclose(route(renormalise=True)[1][0], [4 / 8, 3 / 8, 1 / 8], rtol=1e-6)


def test_a_router_chooses_the_likeliest_of_many_experts(kernels):
    logits = normal(0, 1, 3, 256, dtype=jnp.float32)
    experts, _ = kernels.route(logits, rows=3, top_k=8, renormalise=True)
    np.testing.assert_array_equal(experts, np.argsort(-np.asarray(logits[0]))[:, :8])


@pytest.mark.parametrize(
    "chosen",
    [
        np.tile([5, 0], (37, 1)),
        np.random.default_rng(0).integers(-3, 12, (37, 2)),
        np.full((37, 2), 9),
        np.array([[3, 1], [1, -1], [9, 3]]),
        np.array([[-2, 7]]),
    ],
    ids=["all rows choose alike", "some experts are elsewhere", "all are", "one tile", "one row"],
)
def test_no_row_is_dropped_and_no_other_expert_runs(chosen):
    x, weights = (normal(n, len(chosen), n, dtype=jnp.float32) for n in (4, 2))
    ran = []

    def run_experts(rows, tiles, size):
        jax.debug.callback(lambda tiles: ran.extend(tiles.tolist()), tiles)
        added = jnp.where((tiles >= 0) & (tiles < 8), tiles, jnp.nan)
        return (rows.reshape(-1, size, 4) + added[:, None, None]).reshape(-1, 4)

    mixed = jax.jit(lambda *routes: mix_experts(run_experts, x, Routes(*routes), 8))(
        chosen, weights
    )
    is_here = (chosen >= 0) & (chosen < 8)
    outputs = (np.asarray(x)[:, None] + chosen[..., None]) * (np.asarray(weights) * is_here)[
        ..., None
    ]
    np.testing.assert_allclose(mixed, outputs.sum(1), atol=1e-5)
    jax.effects_barrier()
    assert set(ran) & set(range(8)) == set(chosen[is_here].tolist())


@given(
    st.integers(1, 5000), st.integers(1, 8), st.integers(8, 256), st.randoms(use_true_random=True)
)
def test_the_tiles_hold_any_routing(rows, top_k, count, random):
    tiles, size = tile_shape(rows, top_k, count)
    cuts = sorted(random.randint(0, rows * top_k) for _ in range(count - 1))
    one_each = [*range(1, min(count, rows * top_k))]
    for bounds in (cuts, one_each):
        assert sum(-(-n // size) for n in np.diff([0, *bounds, rows * top_k])) <= tiles


@pytest.mark.parametrize(
    "scheme",
    [None, slow("nvfp4"), exhaustive("mxfp4"), exhaustive("fp8"), exhaustive("fp8-blocks")],
)
def test_a_tile_gets_its_own_experts_product_whatever_its_size(kernels, scheme):
    weights, n = (
        RandomWeights("bfloat16", 0, lambda _: scheme, None),
        192 if scheme == "fp8-blocks" else 128,
    )
    gate, up = (weights.take_stacked(*[("a.weight", (n, 256))] * 3) for _ in range(2))
    x, tiles = normal(0, 24, 256), {"tiles": jnp.array([1, 2, 3]), "size": 8, "count": 3}

    def product(weight):
        own = (dequantised(stacked_part(weight, 3, operator.itemgetter(e))) for e in (1, 2))
        return np.concatenate([wide(x[8 * i : 8 * i + 8]) @ wide(w).T for i, w in enumerate(own)])

    out = kernels.grouped_matmul(x, gate, **tiles)[0]
    assert_close(out[:16], product(gate), 0.01)
    gated = product(gate) / (1 + np.exp(-product(gate))) * product(up)
    assert_close(kernels.grouped_gated_matmul(x, gate, up, **tiles)[:16], gated, 0.02)
    one_tile = kernels.grouped_matmul(x, gate, tiles=jnp.array([2]), size=24, count=3)[0]
    assert_close(one_tile[8:16], wide(out[8:16]), 1e-5)
    shared = kernels.grouped_matmul(x[8:16], gate, **tiles | {"tiles": jnp.array([-1, 1, 2])})[0]
    assert_same_bits(shared[16:], out[8:16])
    # The interpreter's wgmma is NumPy's matmul, whose order of summation depends on the shape.
    if kernels is XLA or ON_HOPPER:
        assert_same_bits(one_tile[8:16], out[8:16])


@pytest.mark.parametrize("k", [576, exhaustive(64), exhaustive(256)])
def test_mxfp4_weights_are_unpacked_exactly(kernels, k):
    """Each activation row picks one column. With 576, the kernel's last step overlaps another."""
    random = np.random.default_rng(0)
    codes = random.integers(256, size=(2 * 64, k // 2), dtype=np.uint8)
    exponents = random.integers(2, 253, size=(2 * 64, k // 32), dtype=np.uint8)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([levels, -levels])[np.stack([codes & 15, codes >> 4], -1)]
    values = values.reshape(-1, k) * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    columns = np.linspace(0, k - 1, 64).astype(int)
    x = jnp.eye(k, dtype=jnp.bfloat16)[columns]
    weight = QuantisedMatrix((jax.device_put(Mxfp4(codes, exponents)),), values.shape)
    out = kernels.grouped_matmul(x, weight, tiles=jnp.array([1]), size=64, count=2)[0]
    np.testing.assert_array_equal(wide(out), values[64:, columns].T)
