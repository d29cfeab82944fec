"""The operations that treat each row alone, against float64 and across row counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import XLA
from pallas_kernels.batch_invariant import ordered_sum, sum_partials
from pallas_kernels.qkv_rope.reference import Rotation
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.conftest import ON_HOPPER, checked_pallas, interpreter, needs_kernels
from tests.support import slow


@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (1, 64, 64),
        (8, 128, 1024),
        (20, 192, 576),
        (136, 4480, 128),
        (8, 64, 2880),
        (3, 70, 40),
        (3, 136, 512),
    ],
)
def test_matmul(kernels, rows, n, k):
    x, weight = normal(0, rows, k), normal(1, n, k)
    assert_close(sum_partials(kernels.matmul(x, weight)), wide(x) @ wide(weight).T, 1e-5)
    assert kernels.matmul(x, weight, split_k=False).shape == (1, rows, n)


@pytest.mark.parametrize(("n", "skip"), [(256, 128), (200, 72), (136, 128), (70, 64)])
def test_matmul_leaves_out_its_first_outputs(kernels, n, skip):
    x, weight = normal(0, 8, 512), normal(1, n, 512)
    assert_close(
        sum_partials(kernels.matmul(x, weight, skip=skip)), wide(x) @ wide(weight)[skip:].T, 1e-5
    )


@pytest.mark.parametrize(("rows", "n"), [(1, 128), (72, 128), (8, 96)])
def test_gated_matmul(kernels, rows, n):
    x, gate, up = normal(0, rows, 320) / 16, normal(1, n, 320), normal(2, n, 320)
    g, u = wide(x) @ wide(gate).T, wide(x) @ wide(up).T
    assert_close(kernels.gated_matmul(x, gate, up), g / (1 + np.exp(-g)) * u, 4e-3)


@needs_kernels
@pytest.mark.parametrize(
    ("gated", "parts", "panels", "adds_splits"),
    [(False, 2, 3, False), slow(False, 1, 2, True), slow(True, 1, 2, False)],
)
def test_the_many_row_matmul_fills_every_tile(
    monkeypatch, capfd, gated, parts, panels, adds_splits
):
    """Three thread blocks take several tiles each, and the last tile overlaps the one before it."""
    from pallas_kernels.matmul import many_rows_kernel as kernel
    from pallas_kernels.mosaic import Launcher

    monkeypatch.setattr("pallas_kernels.gpu.warp_specialised.NUM_SMS", 3)
    monkeypatch.setattr(kernel, "SHARED_BYTES", 100 * 1024)
    x, weights = normal(0, 32, 256) / 16, [normal(seed, 384, 256) for seed in range(1, 2 + gated)]
    tiles = kernel.WideTiles(8, parts, panels, adds_splits)
    out = kernel.many_rows_matmul(Launcher(interpreter()), x, weights, 2 - gated, 64, tiles)
    g, *u = (wide(x) @ wide(weight)[64:].T for weight in weights)
    assert_close(sum_partials(out), g / (1 + np.exp(-g)) * u[0] if gated else g, 4e-3)
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.skipif(not ON_HOPPER, reason="only a GPU shows the order in which wgmma sums")
@pytest.mark.parametrize(("rows", "n"), [(256, 6144), (224, 4096), (512, 12352), (1024, 4096)])
def test_many_rows_get_the_bits_of_a_few(rows, n):
    kernels, x, weight = checked_pallas(), normal(0, rows, 1024) / 32, normal(1, 2 * n, 1024)
    for op in (
        lambda x: sum_partials(kernels.matmul(x, weight[:n])),
        lambda x: kernels.gated_matmul(x, weight, weight[::-1]),
    ):
        assert "many_rows" in str(jax.make_jaxpr(op)(x))
        assert_same_bits(op(x), jnp.concatenate([op(x[i : i + 32]) for i in range(0, rows, 32)]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_matmul_row_ignores_its_neighbours(kernels, dtype):
    """Pitfall D1."""
    if kernels is not XLA and (dtype == jnp.float32 or jax.default_backend() == "cpu"):
        pytest.skip("only a GPU shows the order in which wgmma sums, and only in bfloat16")
    x, weight = normal(0, 264, 2048, dtype=dtype), normal(1, 256, 2048, dtype=dtype)
    for op in (
        lambda x: sum_partials(kernels.matmul(x, weight)),
        lambda x: kernels.matmul(x, weight[:1])[0],
        lambda x: kernels.gated_matmul(x / 32, weight, weight[::-1]),
    ):
        alone = jax.jit(op)(x[:1])[0]
        for rows in (4, 8, 33, 64, 264):
            assert_same_bits(jax.jit(op)(jnp.roll(x[:rows], -1, axis=0))[-1], alone)


def rms(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * wide(weight)


@pytest.mark.parametrize(
    ("width", "parts", "zero_centred"), [(576, 3, False), (1024, 1, True), (384, 0, False)]
)
def test_add_norm(kernels, width, parts, zero_centred):
    """At a width of 1,024, one block writes each of 33 rows, two each of 17, and four a single row."""
    residual, weight = normal(0, 33, width, dtype=jnp.float32), normal(1, width)
    delta = normal(2, parts, 33, width, dtype=jnp.float32)
    run = jax.jit(
        lambda r, d: kernels.add_norm(r, d if parts else None, weight, 1e-6, zero_centred)
    )
    total, normed = run(residual, delta)
    expected = wide(residual) + wide(delta).sum(0)
    assert_close(total, expected, 1e-6)
    assert normed.dtype == weight.dtype
    assert_close(normed, rms(expected, wide(weight) + zero_centred), 4e-3)
    for start in (16, 32):
        few_totals, few_normed = run(residual[start:], delta[:, start:])
        assert_same_bits(few_totals, total[start:])
        assert_same_bits(few_normed, normed[start:])


def test_a_norm_takes_partial_sums_without_a_residual_and_in_bfloat16(kernels):
    partials, weight = normal(0, 2, 3, 384, dtype=jnp.float32), normal(1, 384)
    total, normed = kernels.add_norm(None, partials, weight, 1e-6)
    assert_close(normed, rms(wide(partials).sum(0), weight), 4e-3)
    assert_close(
        kernels.add_norm(total, normed[None], weight, 1e-6)[0], wide(total) + wide(normed), 1e-6
    )


@pytest.mark.parametrize(("rows", "width"), [(2, 384), (33, 512), (2, 5120)])
def test_a_norm_for_nvfp4_has_the_same_bits(kernels, rows, width):
    arrays = normal(0, rows, width, dtype=jnp.float32), None, normal(1, width)
    plain, reordered = (kernels.add_norm(*arrays, 1e-6, False, flag)[1] for flag in (False, True))
    assert_same_bits(reordered, plain)


@pytest.mark.parametrize(
    ("head", "half", "group", "biased", "normed"),
    [
        (64, 32, 3, False, False),
        (128, 64, 2, True, False),
        (256, 128, 1, True, True),
        (256, 32, 2, False, True),
    ],
)
def test_qkv_rope(kernels, head, half, group, biased, normed):
    rows, width = 10, (group + 2) * 2 * head
    parts, angles = normal(0, 2, rows, width, dtype=jnp.float32), wide(normal(1, rows, half))
    bias, norms = normal(2, width) if biased else None, normal(3, 2, head) if normed else None

    def run(start, skip=0):
        turn = Rotation(*(jnp.float32(f(angles[start:])) for f in (np.cos, np.sin)))
        options = {"kv_heads": 2, "eps": 1e-6, "dtype": jnp.bfloat16}
        options["pass_through_dims"] = head - 2 * half
        own_bias = bias[skip:] if biased else None
        return kernels.qkv_rope(parts[:, start:, skip:], own_bias, norms, turn, **options)

    def rotated(x, which):
        x = rms(x, norms[which]) if normed else x
        z = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)[:, None]
        return np.concatenate([z.real, z.imag, x[..., 2 * half :]], -1)

    x = (wide(parts).sum(0) + (wide(bias) if biased else 0)).reshape(rows, -1, head)
    queries, new_kv = run(0)
    expected = rotated(x[:, :-4], 0).reshape(rows, 2, group, head).swapaxes(0, 1)
    assert_close(queries[:, :rows], expected, 4e-3)
    assert_close(new_kv, np.stack([rotated(x[:, -4:-2], 1), x[:, -2:]]).swapaxes(1, 2), 4e-3)
    last_query, last_kv = run(9)
    assert_same_bits(last_query[:, 0], queries[:, 9])
    assert_same_bits(last_kv[:, :, 0], new_kv[:, :, 9])
    assert_same_bits(run(0, skip=2 * group * head)[1], new_kv)


def test_qkv_rope_skips_the_output_gates(kernels):
    heads = normal(0, 2, 3, 4 + 4, 64, dtype=jnp.float32)
    with_gates = jnp.insert(heads, np.arange(1, 5), np.nan, axis=2)
    turn = Rotation(*(f(normal(1, 3, 32, dtype=jnp.float32)) for f in (jnp.cos, jnp.sin)))

    def run(parts, **options):
        options |= {"kv_heads": 2, "eps": 1e-6, "dtype": jnp.bfloat16}
        return kernels.qkv_rope(parts.reshape(2, 3, -1), None, None, turn, **options)

    (queries, new_kv), (plain_queries, plain_kv) = run(with_gates, gated=True), run(heads)
    assert_same_bits(queries[:, :3], plain_queries[:, :3])
    assert_same_bits(new_kv, plain_kv)


@pytest.mark.parametrize(("width", "k"), [(96, 1), (5000, 4), (5000, 33)])
def test_likeliest(kernels, width, k):
    logits = np.array(normal(0, 4, width, dtype=jnp.float32))
    logits[0, -3:] = 9, 8, 7  # all in the last, partly filled run
    logits[1, width * 3 // 4 :][:2] = 6, 7  # where two runs overlap
    logits[2, :-2], logits[3, 5] = -np.inf, np.nan
    logprobs, columns = map(np.asarray, kernels.topk_logprobs(logits, k=k))
    assert 0 <= columns.min() <= columns.max() < width
    wanted = np.argsort(-logits[:3])[:, :k]
    expected = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits[:3])), wanted, axis=1)
    np.testing.assert_allclose(logprobs[:3], expected, atol=1e-5)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(columns[:3][finite], wanted[finite])
    assert np.isnan(logprobs[3]).all()
    assert_same_bits(kernels.topk_logprobs(logits[1:2], k=k)[0], logprobs[1:2])


def test_likeliest_adds_a_shared_term(kernels):
    logits, shared = (normal(rows, rows, 2100, dtype=jnp.float32) for rows in (4, 2))
    summed = logits + jnp.repeat(shared, 2, axis=0)
    apart, together = kernels.topk_logprobs(logits, shared, k=2), kernels.topk_logprobs(summed, k=2)
    for a, b in zip(apart, together, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("width", [1, 7, 128, 576])
def test_ordered_sum(width):
    x = normal(0, 36, width, dtype=jnp.float32)
    np.testing.assert_allclose(ordered_sum(x), wide(x).sum(-1), atol=1e-4)
    assert_same_bits(jax.jit(ordered_sum)(x[35:]), jax.jit(ordered_sum)(x)[35:])
