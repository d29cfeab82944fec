"""The attention of the XLA backend on an accelerator. It runs on any device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from pallas_kernels.attention import blockwise
from pallas_kernels.attention.reference import PromptView
from pallas_kernels.batch_invariant import round_up
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.test_attention import (
    LAYER,
    PARENTS,
    SCALE,
    ancestry,
    expected_tree,
    make_cache,
    make_view,
    scattered,
    softmax_attention,
    tree_inputs,
)


def compiled(function, **static):
    bound = functools.partial(function, scale=SCALE, **static)
    return jax.jit(bound, compiler_options=jaxspec.compiler_options("xla"))


def in_float32(*arrays):
    """A CPU has no batched matmul in bfloat16."""
    return [jnp.float32(x) if jax.default_backend() == "cpu" else x for x in arrays]


@pytest.mark.parametrize(
    ("lengths", "head", "window", "sinks"),
    [
        ([0, 121], 16, 20, None),  # an empty cache, and no loop
        ([2400, 30], 64, None, [[-100.0, 3, 5], [6, 4, 100]]),  # three steps
        ([1500, 2900], 64, 300, None),  # each sequence's loop begins at its own window
    ],
)
def test_a_tree_matches_the_softmax_in_a_dense_or_a_paged_cache(lengths, head, window, sinks):
    *arrays, view = tree_inputs(lengths, PARENTS, 2, 3, head, window)
    (queries, new_kv, cache), sinks = in_float32(*arrays), sinks and jnp.array(sinks)
    attend, (pool, pages) = compiled(blockwise.tree_attention, rows=15), scattered(cache)
    dense = attend(queries, new_kv, cache, LAYER, view, sinks=sinks)
    assert_close(dense[:14], expected_tree(queries, new_kv, cache, view, sinks), 6e-3)
    assert not wide(dense[14]).any()
    assert_same_bits(attend(queries, new_kv, pool, LAYER, view, pages=pages, sinks=sinks), dense)


@pytest.mark.parametrize(("length", "window"), [(1085, None), (2333, 700)])
def test_a_node_equals_a_plain_step_whatever_the_batch_and_the_capacity(length, window):
    *arrays, view = tree_inputs([2900, length], PARENTS, 1, 4, 64, window)
    queries, new_kv, cache = in_float32(*arrays)
    tree = compiled(blockwise.tree_attention, rows=14)(queries, new_kv, cache, LAYER, view)
    # A CPU's matmul sums the last of an odd number of blocks in another order.
    capacity = round_up(length + 8, 1024 if jax.default_backend() == "cpu" else 64)
    alone, attend = cache[:, :, 1:, :, :capacity], compiled(blockwise.tree_attention, rows=1)
    for step, node in enumerate(ancestry(PARENTS, 6)):
        row, view = slice(7 + node, 8 + node), make_view([length + step], [-1], window)
        assert_same_bits(attend(queries[:, row], new_kv[:, :, row], alone, LAYER, view), tree[row])
        alone = alone.at[1, :, 0, :, length + step].set(new_kv[:, :, 7 + node])


def test_a_packed_prompt_matches_the_softmax_and_its_lone_chunk():
    cache, queries = in_float32(make_cache([8, 1040], 2, 64, 1088), normal(2, 2, 32, 3, 64))
    last, sequences = np.r_[0:8, 1016:1040], np.array([0, 1, 1, 1])
    first, attend = np.maximum(last - 999, 0), compiled(blockwise.prompt_attention)
    packed = attend(queries, cache, LAYER, PromptView(sequences, first, last))
    expected = [
        softmax_attention(wide(queries)[:, row], wide(cache)[1, :, sequence, :, a : b + 1])
        for row, (sequence, a, b) in enumerate(zip(sequences.repeat(8), first, last, strict=True))
    ]
    assert_close(packed, np.array(expected), 6e-3)
    rows = np.minimum(np.arange(32), 7)
    alone = attend(
        queries, cache[..., :64, :], LAYER, PromptView(np.int32(0), first[rows], last[rows])
    )
    assert_same_bits(packed[:8], alone[:8])


def test_the_temporaries_do_not_grow_with_the_capacity():
    def temporary_bytes(capacity):
        queries, new_kv, _, view = tree_inputs([5], PARENTS, 2, 4, 64)
        cache = jax.ShapeDtypeStruct((2, 2, 1, 2, capacity, 64), jnp.float32)
        lowered = compiled(blockwise.tree_attention, rows=7).lower(
            queries, new_kv, cache, LAYER, view
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**17) <= 1.1 * temporary_bytes(2**12)
