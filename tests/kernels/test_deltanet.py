"""The gated delta rule over trees, against float64 and against one step at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import XLA
from pallas_kernels.deltanet.reference import DeltaSteps
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.support import slow

PATHS = [[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4]]  # nodes 1 and 3 follow their parents directly
PATH = np.array([[p + p[-1:] * (3 - len(p)) for p in PATHS]] * 2, np.int32)
DEPTH = np.array([[len(p) - 1 for p in PATHS]] * 2, np.int32)
LENGTHS = np.array([9, 0], np.int32)


def arrays(key_heads, heads, key, value):
    """Two sequences and two layers. The second sequence is new, so its slot's NaNs must not be read."""

    def random(seed, *shape):
        return normal(seed, 2, *shape, dtype=jnp.float32)

    rows = (len(PATHS), 2)
    steps = DeltaSteps(
        random(1, *rows, key_heads, key) / key**0.5,
        random(2, *rows, heads, value),
        -abs(random(3, *rows, heads)) / 4,
        jax.nn.sigmoid(random(4, *rows, heads)),
    )
    return (
        random(0, 2, heads, key, value).at[1].set(np.nan),
        steps,
        random(5, len(PATHS), key_heads, key),
    )


def advance(state, keys, values, log_decay, beta):
    keys = np.repeat(keys, len(values) // len(keys), 0)
    state = state * np.exp(log_decay)[:, None, None]
    change = (values - np.einsum("hk,hkv->hv", keys, state)) * beta[:, None]
    return state + keys[:, :, None] * change[:, None]


def reference(states, steps, sequence, layer, path):
    state = wide(states[sequence, layer]) if LENGTHS[sequence] else np.zeros(states.shape[2:])
    for row in path:
        state = advance(state, *(wide(x)[sequence, row, layer] for x in steps))
    return state


def verify(kernels, states, lengths, queries, steps, path, depth):
    second = jax.tree.map(lambda x: x[:, :, 1], steps)
    return jax.jit(kernels.delta_verify)(states, np.int32(1), lengths, queries, second, path, depth)


def test_verify_and_commit_follow_the_rule(kernels):
    states, steps, queries = arrays(2, 4, 16, 32)
    read = verify(kernels, states, LENGTHS, queries, steps, PATH, DEPTH)
    after = jax.jit(kernels.delta_commit)(states, LENGTHS, steps, PATH[:, 3], np.int32([3, 2]))
    for sequence in (0, 1):
        for node, path in enumerate(PATHS):
            query = np.repeat(wide(queries[sequence, node]), 2, 0)
            state = reference(states, steps, sequence, 1, path)
            assert_close(read[sequence, node], np.einsum("hk,hkv->hv", query, state), 1e-5)
        for layer in (0, 1):
            wanted = reference(states, steps, sequence, layer, PATHS[3][: 3 - sequence])
            assert_close(after[sequence, layer], wanted, 1e-4)


@pytest.mark.parametrize(
    ("spread", "decay", "tolerance"),
    [(100, 0.02, 2e-3), (100, 20, 2e-3), (0.1, 1e-4, 6e-3)],
    ids=["unrelated keys", "fast decay", "keys that are alike"],
)
def test_a_prompt_follows_the_rule(kernels, spread, decay, tolerance):
    """A chunk and a half, whose last row is padding. The kernels multiply in float16."""
    rows, live = 96, np.arange(96)[:, None] < 95
    keys = wide(normal(0, 1, 1, 128)) + spread * wide(normal(1, rows, 1, 128))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    queries, values = keys + wide(normal(2, rows, 1, 128)) / 8, wide(normal(3, rows, 2, 64))
    log_decay, beta = -decay * abs(wide(normal(4, rows, 2))), jax.nn.sigmoid(normal(5, rows, 2) + 2)
    steps = DeltaSteps(keys, values, live * log_decay, live * wide(beta))
    state, tolerance = wide(normal(6, 2, 128, 64)), 1e-4 if kernels is XLA else tolerance
    after, out = jax.jit(kernels.delta_prompt)(*jax.tree.map(np.float32, (state, queries, steps)))
    for row in range(rows - 1):
        state = advance(state, *(x[row] for x in steps))
        assert_close(out[row], np.einsum("k,hkv->hv", queries[row, 0], state), tolerance)
    assert_close(after.reshape(2, -1), state.reshape(2, -1), tolerance)


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the references promise equal bits on the CPU only"
)
@pytest.mark.parametrize("heads", [3, 6, 14])
def test_the_twin_decays_alike_inside_and_outside_a_loop(heads):
    """A vector of so many heads can take XLA's `exp` to another routine."""
    states, steps, queries = jax.tree.map(lambda x: x[:1], arrays(1, heads, 12, 8))
    lengths, root = LENGTHS[:1], np.zeros((1, 1), np.int32)
    for shift in range(12):
        steps = steps._replace(log_decay=steps.log_decay - shift / 37)
        query, step = jax.tree.map(lambda x: x[:, :1], (queries, steps))
        alone = verify(XLA, states, lengths, query, step, root[None], root)
        together = verify(XLA, states, lengths, queries, steps, PATH[:1], DEPTH[:1])
        assert_same_bits(alone[:, 0], together[:, 0])


@pytest.mark.parametrize("node", [slow(3), 4])
def test_a_path_gives_the_bits_of_plain_steps(kernels, node):
    """At the real head widths."""
    states, steps, queries = jax.tree.map(lambda x: x[:1], arrays(1, 1, 128, 128))
    lengths, root, commit = LENGTHS[:1], np.zeros((1, 1), np.int32), jax.jit(kernels.delta_commit)
    read = verify(kernels, states, lengths, queries, steps, PATH[:1], DEPTH[:1])
    after = commit(states, lengths, steps, PATH[:1, node], np.int32([3]))
    for row in PATHS[node]:
        query, step = jax.tree.map(lambda x, row=row: x[:, row, None], (queries, steps))
        alone = verify(kernels, states, lengths, query, step, root[None], root)
        assert_same_bits(alone[:, 0], read[:, row])
        states = commit(states, lengths, step, root, np.int32([1]))
    assert_same_bits(states, after)
