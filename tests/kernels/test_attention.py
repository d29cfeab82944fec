"""Attention against float64, and a tree node against plain decoding at its position."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import XLA, pallas
from pallas_kernels.attention.reference import PromptView, TreeView
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.conftest import ON_HOPPER, needs_kernels
from tests.support import slow

LAYER, SCALE = jnp.int32(1), 0.11  # not any head's default
PARENTS = [-1, 0, 0, 2, 1, 3, 5]


def ancestry(parents, node):
    return [] if node < 0 else [*ancestry(parents, parents[node]), node]


def make_cache(lengths, kv_heads, head, capacity):
    """Pitfall G3: every dead slot holds NaN."""
    cache = normal(1, 2, 2, len(lengths), kv_heads, capacity, head)
    live = np.arange(capacity) < np.array(lengths)[:, None]
    return jnp.where(live[None, None, :, None, :, None], cache, jnp.nan)


def make_view(lengths, parents, window=None):
    paths = [ancestry(parents, node) for node in range(len(parents))]
    longest = max(map(len, paths))
    padded = np.array([path + [0] * (longest - len(path)) for path in paths])
    last = np.array(lengths)[:, None] + np.array([len(path) - 1 for path in paths])
    first = np.maximum(last - (window or 10**6) + 1, 0)
    rows = padded + len(parents) * np.arange(len(lengths))[:, None, None]
    return TreeView(*(jnp.asarray(x, jnp.int32) for x in (lengths, first, last, rows)))


def softmax_attention(queries, pair, sinks=None):
    scores = np.einsum("hgd,hkd->hgk", queries, pair[0]) * SCALE
    if sinks is not None:  # one more key, whose value is zero
        scores = np.concatenate([scores, wide(sinks)[..., None]], -1)
        pair = np.pad(pair, ((0, 0), (0, 0), (0, 1), (0, 0)))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hgk,hkd->hgd", weights / weights.sum(-1, keepdims=True), pair[1]).ravel()


def expected_tree(queries, new_kv, cache, view, sinks=None):
    queries, new_kv, cache = wide(queries), wide(new_kv), wide(cache)
    committed, first, last, path = map(np.asarray, view)
    rows = []
    for row, (b, node) in enumerate(np.ndindex(last.shape)):
        pair = np.concatenate([cache[1, :, b, :, : committed[b]], new_kv[:, :, path[b, node]]], 2)
        seen = pair[:, :, first[b, node] : last[b, node] + 1]
        rows.append(softmax_attention(queries[:, row], seen, sinks))
    return np.array(rows)


def tree_inputs(lengths, parents, kv_heads, group, head, window=None):
    rows = len(lengths) * len(parents)
    cache = make_cache(lengths, kv_heads, head, -(-(max(lengths) + len(parents)) // 64) * 64)
    queries, new_kv = normal(2, kv_heads, rows, group, head), normal(3, 2, kv_heads, rows, head)
    return queries, new_kv, cache, make_view(lengths, parents, window)


@pytest.mark.parametrize(
    ("lengths", "parents", "kv_heads", "group", "head", "window"),
    [
        ([0, 121], PARENTS, 1, 3, 64, None),  # an empty cache, and a full one
        ([1118], [-1, 0, 1], 2, 4, 128, None),  # some splits take two blocks
        ([3200], [-1], 1, 1, 64, None),  # the pipeline refills
        ([130], [-1], 4, 2, 64, None),  # each warp merges a head
        ([222], PARENTS, 1, 10, 256, 100),  # two tiles of queries, and a sliding window
        ([95], list(range(-1, 31)), 1, 1, 64, 5),  # the longest path, and a window inside it
        (
            [1118],
            [-1, 0],
            1,
            12,
            512,
            None,
        ),  # ancestors come in two pieces, and blocks in one stage
    ],
)
def test_tree_attention(kernels, lengths, parents, kv_heads, group, head, window):
    if kernels.name == "portable" and head > 256:
        pytest.skip("the portable kernels refuse such heads")
    queries, new_kv, cache, view = tree_inputs(lengths, parents, kv_heads, group, head, window)
    rows = queries.shape[1]
    out = kernels.tree_attention(queries, new_kv, cache, LAYER, view, rows=rows + 1, scale=SCALE)
    assert_close(out[:rows], expected_tree(queries, new_kv, cache, view), 6e-3)
    assert not wide(out[rows]).any()


def test_a_crowded_grid_has_one_stage_and_the_same_bits(kernels, monkeypatch):
    if kernels is XLA:
        pytest.skip("only the kernel has a pipeline")
    from pallas_kernels.attention import schedule

    queries, new_kv, cache, view = tree_inputs([1200], [-1, 0], 1, 4, 64)
    roomy = kernels.tree_attention(queries, new_kv, cache, LAYER, view, rows=2, scale=SCALE)
    monkeypatch.setattr(schedule, "NUM_SMS", 2)
    assert schedule.choose_schedule(16, 1, 8, cache.shape[4], 64, 227 * 1024).stages == 1
    crowded = kernels.tree_attention(
        queries, new_kv, cache, LAYER, view, rows=3, scale=SCALE
    )  # a new trace
    assert_same_bits(crowded[:2], roomy)


@pytest.mark.parametrize(
    ("lengths", "window"),
    [([2200], None), ([1210], 300), ([20, 400], None)],
    ids=["splits of two and three blocks", "blocks that wrap past the last split", "no far keys"],
)
def test_a_large_batch_merges_in_the_thread_block(kernels, monkeypatch, lengths, window):
    if kernels is XLA:
        pytest.skip("only the kernel has splits")
    from pallas_kernels.attention import schedule

    queries, new_kv, cache, view = tree_inputs(lengths, [-1, 0], 1, 4, 64, window)
    attend = functools.partial(kernels.tree_attention, queries, new_kv, cache, LAYER, view)
    rows = view.last.size
    apart = attend(rows=rows, scale=SCALE)
    monkeypatch.setattr(schedule, "MIN_MERGING_TILES", 1)
    merging = functools.partial(attend, rows=rows + 2, scale=SCALE)  # a new trace
    assert "merging_attention" in str(jax.make_jaxpr(merging)())
    merged = merging()[:rows]
    assert_close(merged, expected_tree(queries, new_kv, cache, view), 6e-3)
    assert_same_bits(merged, apart)


@pytest.mark.parametrize(
    ("limit", "parents", "group", "window"),
    [
        ("MAX_NODE_BLOCKS", [-1, 0, 1, 2, 3], 3, None),
        slow("MIN_MERGING_TILES", [-1, 0, 1, 1, 3, 2], 7, 70),
    ],
    ids=["a chain in two windows", "a tree whose runs cross tiles"],
)
def test_nodes_that_share_their_near_keys_keep_their_bits(
    kernels, monkeypatch, limit, parents, group, window
):
    """The last node's value is infinite, which must harm no other node of its run."""
    if kernels is XLA:
        pytest.skip("only the kernel has runs")
    from pallas_kernels.attention import kernel, schedule

    queries, new_kv, cache, view = tree_inputs([125], parents, 1, group, 64, window)
    rows, spoiled = len(parents), new_kv.at[1, :, -1, 5].set(jnp.inf)
    apart = kernels.tree_attention(queries, new_kv, cache, LAYER, view, rows=rows, scale=SCALE)
    monkeypatch.setattr(schedule, limit, 1)
    found, find_runs = [], kernel.find_runs
    monkeypatch.setattr(kernel, "find_runs", lambda *x: found.append(x) or find_runs(*x))
    shared = kernels.tree_attention(
        queries, spoiled, cache, LAYER, view, rows=rows + 1, scale=SCALE
    )  # a new trace
    assert found
    assert not np.isfinite(wide(shared)[rows - 1]).any()
    assert_close(shared[: rows - 1], expected_tree(queries, new_kv, cache, view)[:-1], 6e-3)
    if ON_HOPPER:  # the interpreter's order of summation depends on the shape
        assert_same_bits(shared[: rows - 1], apart[:-1])


@pytest.mark.skipif(not ON_HOPPER, reason="only a GPU shows the order in which wgmma sums")
@pytest.mark.parametrize("parents", [[-1], list(range(-1, 7)), PARENTS])
@pytest.mark.parametrize(("batch", "group", "head"), [(8, 4, 128), (32, 4, 128), (24, 7, 64)])
def test_a_large_batch_gets_the_bits_of_single_sequences(batch, group, head, parents):
    lengths, nodes = [1150, *range(0, 31 * (batch - 1), 31)], len(parents)
    queries, new_kv, cache, view = tree_inputs(lengths, parents, 8, group, head)
    attend = functools.partial(pallas().tree_attention, scale=SCALE)
    together = attend(queries, new_kv, cache, LAYER, view, rows=batch * nodes)
    for index, length in enumerate(lengths):
        rows = slice(index * nodes, (index + 1) * nodes)
        own = queries[:, rows], new_kv[:, :, rows], cache[:, :, index : index + 1]
        alone = attend(*own, LAYER, make_view([length], parents), rows=nodes)
        assert_same_bits(together[rows], alone)


def test_sinks_take_their_share_of_the_softmax(kernels):
    """The sinks range from one that changes nothing to one whose exponential overflows."""
    queries, new_kv, cache, view = tree_inputs([70], [-1, 0], 2, 3, 64)
    sinks = jnp.array([[-100.0, 3, 5], [6, 4, 100]])
    out = kernels.tree_attention(
        queries, new_kv, cache, LAYER, view, rows=2, scale=SCALE, sinks=sinks
    )
    assert_close(out, expected_tree(queries, new_kv, cache, view, sinks), 6e-3)

    chunk = PromptView(jnp.int32(0), jnp.zeros(2, jnp.int32), jnp.array([68, 69]))
    expected = [
        softmax_attention(wide(queries)[:, row], wide(cache)[1, :, 0, :, : 69 + row], sinks)
        for row in range(2)
    ]
    out = kernels.prompt_attention(queries, cache, LAYER, chunk, scale=SCALE, sinks=sinks)
    assert_close(out, np.array(expected), 6e-3)


@pytest.mark.parametrize(("length", "window"), [(125, None), (158, 70)])
def test_node_equals_plain_step(kernels, length, window):
    """Pitfalls C5 and D1: the path crosses a block's edge, and leaves the first child."""
    queries, new_kv, cache, view = tree_inputs([7, length], PARENTS, 1, 4, 64, window)
    tree = kernels.tree_attention(queries, new_kv, cache, LAYER, view, rows=14, scale=SCALE)
    alone = jnp.pad(cache[:, :, 1:], [(0, 0)] * 4 + [(0, 128), (0, 0)])
    for step, node in enumerate(ancestry(PARENTS, 6)):
        row = slice(7 + node, 8 + node)
        view = make_view([length + step], [-1], window)
        plain = kernels.tree_attention(
            queries[:, row], new_kv[:, :, row], alone, LAYER, view, rows=1, scale=SCALE
        )
        assert_same_bits(plain, tree[row])
        alone = alone.at[1, :, 0, :, length + step].set(new_kv[:, :, 7 + node])


on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU's routine")


@on_the_cpu
@pytest.mark.parametrize("parents", [[-1, 0, 1, 2, 3, 4], [*PARENTS, 0, 6, 3]])
@pytest.mark.parametrize(
    ("kv_heads", "group", "head", "window"), [(3, 3, 64, None), (1, 1, 128, 3), (4, 2, 8, 70)]
)
def test_a_nodes_place_among_others_changes_no_float32_bit(parents, kv_heads, group, head, window):
    lengths = [190, 128, 0]
    *arrays, view = tree_inputs(lengths, parents, kv_heads, group, head, window)
    queries, new_kv, cache = (jnp.float32(x) * 1.1 for x in arrays)
    together = XLA.tree_attention(
        queries, new_kv, cache, LAYER, view, rows=view.last.size, scale=SCALE
    )
    for row, (b, node) in enumerate(np.ndindex(view.last.shape)):
        earlier = np.array(ancestry(parents, parents[node]), int) + b * len(parents)
        length, own = lengths[b] + len(earlier), slice(row, row + 1)
        alone = np.array(cache[:, :, b : b + 1])
        alone[1, :, 0, :, lengths[b] : length] = np.array(new_kv)[:, :, earlier]
        step = make_view([length], [-1], window)
        plain = XLA.tree_attention(
            queries[:, own], new_kv[:, :, own], alone, LAYER, step, rows=1, scale=SCALE
        )
        assert_same_bits(plain, together[own])


@on_the_cpu
@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
def test_a_node_that_is_not_finite_harms_only_its_descendants(part):
    parents = [-1, 0, 1, 1, 2]
    queries, new_kv, cache, view = tree_inputs([70], parents, 2, 2, 16)
    clean = XLA.tree_attention(queries, new_kv, cache, LAYER, view, rows=5, scale=SCALE)
    spoiled = new_kv.at[part, :, 2].set(jnp.inf)
    out = XLA.tree_attention(queries, spoiled, cache, LAYER, view, rows=5, scale=SCALE)
    others = np.array([0, 1, 3])
    assert_same_bits(out[others], clean[others])
    assert not np.isfinite(wide(out)[[2, 4]]).any()


@pytest.mark.parametrize(("start", "window", "head"), [(0, 999, 64), (192, 70, 128)])
def test_prompt_attention(kernels, start, window, head):
    cache, queries = make_cache([3, start + 35], 2, head, 256), normal(2, 2, 40, 3, head)
    last = np.minimum(start + np.arange(40), start + 34)
    first = np.maximum(last - window + 1, 0)
    view = PromptView(jnp.int32(1), jnp.int32(first), jnp.int32(last))
    expected = [
        softmax_attention(wide(queries)[:, row], wide(cache)[1, :, 1, :, a : b + 1])
        for row, (a, b) in enumerate(zip(first, last, strict=True))
    ]
    assert_close(
        kernels.prompt_attention(queries, cache, LAYER, view, scale=SCALE), np.array(expected), 6e-3
    )


def scattered(cache):
    """The same cache as a shuffled pool of pages of 64 positions, with its page table."""
    layers, _, batch, heads, capacity, head = cache.shape
    pages = cache.reshape(layers, 2, batch, heads, -1, 64, head).swapaxes(3, 4)
    order = np.random.default_rng(0).permutation(batch * capacity // 64)
    pool = pages.reshape(layers, 2, -1, heads, 64, head)[:, :, order]
    return pool, jnp.int32(np.argsort(order).reshape(batch, -1))


def test_pages_change_no_bit(kernels):
    """The near keys of the first sequence span two pages, and the second's path enters a new one."""
    queries, new_kv, cache, view = tree_inputs([135, 190], PARENTS, 2, 2, 128)
    (pool, pages), options = scattered(cache), {"rows": 14, "scale": SCALE}
    dense = kernels.tree_attention(queries, new_kv, cache, LAYER, view, **options)
    paged = kernels.tree_attention(queries, new_kv, pool, LAYER, view, pages=pages, **options)
    assert_same_bits(paged, dense)

    chunk = PromptView(jnp.int32(1), jnp.zeros(14, jnp.int32), jnp.arange(170, 184))
    assert_same_bits(
        kernels.prompt_attention(queries, pool, LAYER, chunk, scale=SCALE, pages=pages),
        kernels.prompt_attention(queries, cache, LAYER, chunk, scale=SCALE),
    )


def test_packed_slabs_attend_as_their_own_sequences_do_alone(kernels):
    """Three query heads for each KV head do not fill a tile, which then reaches into the next slab."""
    queries, _, cache, _ = tree_inputs([8, 90], [-1] * 12, 1, 3, 64)
    last, sequences = jnp.r_[0:8, 64:80], jnp.array([0, 1, 1])
    first, options = jnp.maximum(last - 69, 0), {"scale": SCALE}
    packed = kernels.prompt_attention(
        queries, cache, LAYER, PromptView(sequences, first, last), **options
    )
    for sequence, rows in enumerate((slice(0, 8), slice(8, 24))):
        view = PromptView(jnp.int32(sequence), first[rows], last[rows])
        alone = kernels.prompt_attention(queries[:, rows], cache, LAYER, view, **options)
        assert_close(packed[rows], wide(alone), 1e-2)
        if kernels is XLA or ON_HOPPER:  # the interpreter's order of summation depends on the shape
            assert_same_bits(packed[rows], alone)


@needs_kernels
def test_the_widest_heads_fit_in_shared_memory():
    def lower(group, nodes):
        *arrays, view = tree_inputs([2000], list(range(-1, nodes - 1)), 1, group, 512)
        attend = jax.jit(functools.partial(pallas().tree_attention, rows=nodes, scale=SCALE))
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        export = jax.export.export(attend, platforms=["cuda"], disabled_checks=unchecked)
        return export(*arrays, LAYER, view).mlir_module()  # Mosaic checks the size as it lowers

    assert "mosaic_gpu_v2" in lower(16, 32)


def test_refuses_what_it_cannot_keep_exact(kernels):
    queries, new_kv, cache, view = tree_inputs([1], list(range(-1, 32)), 1, 1, 64)
    with pytest.raises(ValueError, match="33 uncommitted rows"):
        kernels.tree_attention(queries, new_kv, cache, LAYER, view, rows=33, scale=SCALE)
    with pytest.raises(ValueError, match="capacity 63"):
        kernels.tree_attention(
            queries, new_kv, cache[..., :63, :], LAYER, view, rows=33, scale=SCALE
        )
