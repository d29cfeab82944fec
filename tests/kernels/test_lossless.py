import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import XLA
from pallas_kernels.lossless import LIST_WORDS, pack, unpack_all
from pallas_kernels.quantised import QuantisedMatrix
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.conftest import ON_HOPPER
from tests.support import slow

compiled_pack = jax.jit(pack)


def round_trip(weight):
    packed, fits = compiled_pack(weight)
    return np.asarray(jax.jit(unpack_all)(packed)).view(np.uint16), bool(fits)


def test_every_bit_pattern_comes_back():
    """A row is 256 neighbouring patterns, which include both zeros, subnormals, infinities and NaNs."""
    patterns = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    restored, fits = round_trip(patterns.view(jnp.bfloat16))
    assert fits
    np.testing.assert_array_equal(restored, patterns)


@pytest.mark.parametrize("count", [LIST_WORDS - 1, LIST_WORDS])
def test_a_tile_holds_31_outliers_and_reports_one_more(count):
    random = np.random.default_rng(count)
    bits = random.uniform(1, 2, (256, 256)).astype(jnp.bfloat16).view(np.uint16)
    places = np.r_[0, 2**14 - 1, 1 + random.choice(2**14 - 2, count - 2, replace=False)]
    zero, minus_zero, subnormal, tiny = 0, 0x8000, 0x8003, 0x0123
    bits[64:128].reshape(-1)[places] = np.resize([zero, minus_zero, subnormal, tiny], count)
    restored, fits = round_trip(bits.view(jnp.bfloat16))
    assert fits == (count < LIST_WORDS)
    assert np.array_equal(restored, bits) == fits


def with_outliers(seed, n, k):
    """Each plane gets weights above the window, which would show if they were not restored."""
    weight = np.clip(np.abs(normal(seed, n, k)), 2**-6, 2) * np.sign(normal(seed + 9, n, k))
    weight = np.array(weight, jnp.bfloat16)
    weight[::21, 3::61], weight[5, 254:258] = 2.0**12, 0
    packed, fits = compiled_pack(weight)
    assert fits
    assert np.asarray(packed.outliers)[..., 0].min() >> 24 > 8
    return jnp.asarray(weight), QuantisedMatrix((packed,), (n, k))


def assert_as_unpacked(kernels, actual, expected):
    assert_close(actual, wide(expected), 1e-5 if actual.dtype == jnp.float32 else 1e-2)
    if (
        ON_HOPPER and kernels is not XLA
    ):  # the interpreter's order of summation depends on the shape
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("rows", "n", "k", "skip"),
    [(3, 64, 1536, 0), slow(72, 192, 256, 72), slow(8, 64, 5120, 0)],
    ids=["splits end within a step", "skipped outputs", "the pipeline refills"],
)
def test_a_matmul_gives_the_sums_of_the_unpacked_weight(kernels, rows, n, k, skip):
    x, weights = normal(0, rows, k), with_outliers(1, n, k)
    expected, actual = (kernels.matmul(x, weight, skip=skip) for weight in weights)
    assert_as_unpacked(kernels, actual, expected)


def test_a_gated_matmul_takes_either_weight_packed(kernels):
    x, (gate, packed_gate), (up, packed_up) = (
        normal(0, 8, 512) / 512,
        *(with_outliers(i, 64, 512) for i in (1, 2)),
    )
    expected = kernels.gated_matmul(x, gate, up)
    assert_as_unpacked(kernels, kernels.gated_matmul(x, packed_gate, packed_up), expected)
    assert_as_unpacked(kernels, kernels.gated_matmul(x, gate, packed_up), expected)
