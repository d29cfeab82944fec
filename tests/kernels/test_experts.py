"""Routing and mixing, against a loop over the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.experts.reference import Routes, mix_experts, route
from tests.kernels.arrays import normal


def test_the_lower_index_wins_a_tie_and_the_weights_are_a_softmax():
    logits = jnp.log(jnp.array([[1.0, 4, 1, 1, 3], [2, 2, 2, 2, 2]]))
    experts, weights = route(logits, 3, renormalise=False)
    assert experts.tolist() == [[1, 4, 0], [0, 1, 2]]
    np.testing.assert_allclose(weights, [[0.4, 0.3, 0.1], [0.2] * 3], rtol=1e-6)
    np.testing.assert_allclose(route(logits, 3, True).weights[0], [4 / 8, 3 / 8, 1 / 8], rtol=1e-6)


@pytest.mark.parametrize(
    "chosen",
    [
        np.tile([5, 0], (37, 1)),
        np.random.default_rng(0).integers(-3, 12, (37, 2)),
        np.full((37, 2), 9),
    ],
    ids=["all rows choose alike", "some experts are elsewhere", "all are elsewhere"],
)
def test_no_row_is_dropped_and_no_other_expert_runs(chosen):
    x, weights, ran = normal(0, 37, 4, dtype=jnp.float32), normal(1, 37, 2, dtype=jnp.float32), []

    def run_expert(expert, rows):
        jax.debug.callback(lambda index: ran.append(int(index)), expert)
        return rows + expert

    mixed = jax.jit(lambda *routes: mix_experts(run_expert, x, Routes(*routes), 8))(chosen, weights)
    is_here = (chosen >= 0) & (chosen < 8)
    outputs = (np.asarray(x)[:, None] + chosen[..., None]) * (np.asarray(weights) * is_here)[
        ..., None
    ]
    np.testing.assert_allclose(mixed, outputs.sum(1), atol=1e-5)
    jax.effects_barrier()
    assert set(ran) == set(chosen[is_here].tolist())
