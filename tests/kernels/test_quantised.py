"""Products with quantised weights, against float64 on values that NumPy unpacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.loading.formats.quantised import assemble
from pallas_kernels import XLA
from pallas_kernels.batch_invariant import sum_partials
from pallas_kernels.quantised import QuantisedMatrix, dequantised_product
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.conftest import needs_kernels
from tests.loading.releases import quantise
from tests.support import slow


def packed(k, *runs, first_seed=0):
    """From each run's scheme and rows to the matrix, and the values that it stands for."""
    parts, values = [], []
    for seed, (scheme, n) in enumerate(runs, first_seed):
        # Groups of many sizes, down to those whose scales are subnormal.
        sizes = np.repeat(2.0 ** np.random.default_rng(seed).integers(-15, 1, (n, k // 16)), 16, 1)
        weight = np.float32(wide(normal(seed, n, k)) * sizes / (1 + seed))
        if scheme is None:
            parts.append(jnp.asarray(weight, jnp.bfloat16))
            values.append(parts[-1])
            continue
        stored, dequantised = quantise(scheme, weight)
        scales = stored.get("weight_scale", stored.get("weight_scale_inv"))
        form = {"modelopt": "nvfp4", "channel": "fp8", "block": "fp8-blocks"}[scheme]
        factor = [stored["weight_scale_2"]] if scheme == "modelopt" else []
        parts.append(jax.device_put(assemble(form, stored["weight"], scales, *factor)))
        values.append(dequantised.astype(jnp.bfloat16) if scheme == "block" else dequantised)
    return QuantisedMatrix(tuple(parts), (sum(n for _, n in runs), k)), np.concatenate(
        list(map(wide, values))
    )


@pytest.mark.parametrize(
    ("rows", "k", "runs"),
    [
        (3, 1024, [("modelopt", 64), ("modelopt", 40)]),
        (72, 80, [("modelopt", 64)]),
        (8, 640, [("block", 192), ("block", 64)]),
        (1, 144, [("channel", 70), ("channel", 64), (None, 8), ("modelopt", 8)]),
    ],
    ids=str,
)
def test_matmul(kernels, rows, k, runs):
    x, (weight, values) = normal(9, rows, k), packed(k, *runs)
    assert_close(sum_partials(kernels.matmul(x, weight)), wide(x) @ values.T, 1e-5)


@pytest.mark.parametrize(
    ("scheme", "panels"), [("modelopt", 3), slow("channel", 2), slow("block", 3)]
)
def test_many_rows_share_a_tile_across_segments(kernels, monkeypatch, scheme, panels):
    """Two thread blocks take turns, and with three panels the last tile overlaps the one before."""
    if kernels.name != "pallas":
        pytest.skip("only Hopper has a kernel for many rows")
    from pallas_kernels.gpu import warp_specialised
    from pallas_kernels.matmul import quantised_kernel

    monkeypatch.setattr(warp_specialised, "NUM_SMS", 2)
    monkeypatch.setattr(quantised_kernel, "choose_panels", lambda *_: panels)
    x, (weight, values) = normal(9, 128, 1024), packed(1024, (scheme, 64), (scheme, 192))
    assert "many_rows" in str(jax.make_jaxpr(kernels.matmul)(x, weight))
    many = kernels.matmul(x, weight)
    assert_close(sum_partials(many), wide(x) @ values.T, 1e-5)
    if jax.default_backend() != "cpu":
        assert_same_bits(many[:, :8], kernels.matmul(x[:8], weight))


@needs_kernels
@pytest.mark.parametrize(("n", "k"), [(34816, 5120), (43008, 5376), (248320, 5120), (33792, 5120)])
def test_only_the_panels_beyond_the_last_full_wave_are_split(n, k):
    from pallas_kernels.matmul.quantised_splits import NUM_SMS, choose_spans

    panels, steps = n // 64, k // 256
    most, *tail = choose_spans(panels, steps)
    assert (most.first, most.k_splits) == (0, 1)
    assert most.panels + sum(span.panels for span in tail) == panels
    assert bool(tail) == (n in (34816, 43008))  # neither an LM head nor whole waves have one
    for span in tail:
        assert span.first == most.panels <= panels - panels % NUM_SMS
        assert steps % span.k_splits == 0
        assert span.panels < span.panels * span.k_splits <= NUM_SMS


@pytest.mark.parametrize("rows", [8, slow(128)])
def test_a_tail_has_splits_of_its_own(kernels, monkeypatch, rows):
    if kernels is XLA:
        pytest.skip("the reference has no tail")
    from pallas_kernels.matmul import quantised_kernel
    from pallas_kernels.matmul.quantised_splits import Span

    spans = [Span(0, 6, 1), Span(6, 2, 2)]
    monkeypatch.setattr(quantised_kernel, "choose_spans", lambda *_: spans)
    monkeypatch.setattr(quantised_kernel, "choose_panels", lambda *_: 2)
    x, (gate, g) = normal(9, rows, 1024), packed(1024, ("modelopt", 256))
    up, u = packed(1024, ("modelopt", 256), first_seed=1)
    both = QuantisedMatrix(gate.segments + up.segments, (512, 1024))
    g, u = wide(x) @ g.T, wide(x) @ u.T
    (product,), gated = kernels.matmul(x, both), kernels.gated_matmul(x, gate, up)
    assert_close(product, np.concatenate([g, u], axis=1), 1e-5)
    assert_close(gated, g * jax.nn.sigmoid(g) * u, 4e-3)
    if jax.default_backend() != "cpu":
        assert_same_bits(product[:1], kernels.matmul(x[:1], both)[0])
        assert_same_bits(gated[:1], kernels.gated_matmul(x[:1], gate, up))


def test_an_accelerators_reference_multiplies_even_and_odd_columns_apart(monkeypatch):
    monkeypatch.setattr("pallas_kernels.quantised.on_cpu", lambda: False)
    x, (weight, values), widths = normal(9, 3, 256), packed(256, ("modelopt", 40)), []

    def product(a, b):
        widths.append(b.shape[1])
        return jnp.float32(a) @ jnp.float32(b).T

    with jax.default_matmul_precision("highest"):
        assert_close(dequantised_product(product, x, weight), wide(x) @ values.T, 1e-5)
    assert widths == [128, 128]


@pytest.mark.parametrize("skip", [64, 72])
def test_a_skipped_segment_is_not_read(kernels, skip):
    x, (weight, values) = normal(9, 8, 128), packed(128, ("channel", 64), ("channel", 64))
    unusable = jax.tree.map(lambda x: jnp.tile(x, 3), weight.segments[0])
    weight = QuantisedMatrix((unusable, weight.segments[1]), weight.shape)
    product = sum_partials(kernels.matmul(x, weight, skip=skip))
    assert_close(product, wide(x) @ values[skip:].T, 1e-5)


@pytest.mark.parametrize(("n", "scheme"), [(64, "channel"), (512, "modelopt")])
def test_gated_matmul(kernels, n, scheme):
    x, (gate, g) = normal(9, 8, 256), packed(256, ("modelopt", n))
    up, u = packed(256, (scheme, n), first_seed=1)
    g, u = wide(x) @ g.T, wide(x) @ u.T
    assert_close(kernels.gated_matmul(x, gate, up), g / (1 + np.exp(-g)) * u, 4e-3)


@pytest.mark.parametrize("scheme", ["modelopt", "channel", "block"])
def test_a_row_ignores_its_neighbours(kernels, scheme):
    if kernels is not XLA and jax.default_backend() == "cpu":
        pytest.skip("only a GPU shows the order in which wgmma sums")
    x, (weight, _) = normal(9, 72, 2048), packed(2048, (scheme, 128))
    product = jax.jit(lambda x, weight: sum_partials(kernels.matmul(x, weight)))
    for rows in (8, 72):
        assert_same_bits(product(x[:rows], weight)[:1], product(x[:1], weight))
