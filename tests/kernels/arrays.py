import jax.numpy as jnp
import numpy as np


def normal(seed, *shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, tolerance):
    """Compare row by row, so that one wrong row cannot hide among many."""
    actual = wide(actual)
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert error.max() < tolerance


def assert_same_bits(a, b):
    assert np.isfinite(wide(a)).all()
    np.testing.assert_array_equal(wide(a), wide(b))
