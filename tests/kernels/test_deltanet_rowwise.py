"""A DeltaNet layer's work before and after its recurrence, against float64 and across row counts."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.deltanet.rowwise_reference import ConvWeights
from tests.kernels.arrays import assert_close, assert_same_bits, normal, wide
from tests.kernels.test_quantised import packed

HEADS, CHANNELS, SIZES = 2, 4 * 128, {"key_heads": 1, "key": 128}
# The first sequence has a window. The second is new, so its window's NaNs must not be read.
PLACES = np.int32([[[-3, -2, -1, 0], [-1, 0, 1, 2]], [[-4, -4, -4, 3], [-4, -4, 3, 4]]])


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("scheme", [None, "channel"])
def test_tree_steps(kernels, scheme):
    rates, rate_values = packed(128, (scheme, HEADS), (scheme, HEADS))
    rates = rates if scheme else jnp.concatenate(rates.segments)
    mixer = ConvWeights(normal(0, CHANNELS, 4), rates, normal(1, 2, HEADS))
    x, parts = normal(2, 8, 128), normal(3, 2, 8, CHANNELS + 256, dtype=jnp.float32)
    windows = normal(4, 2, 2, 3, CHANNELS).at[1].set(np.nan)
    conv_input, queries, steps = kernels.delta_steps(
        mixer, x, parts, windows, np.int32(1), PLACES, **SIZES
    )

    new_kv = wide(parts.sum(0)[:, :CHANNELS].astype(jnp.bfloat16))
    history = np.concatenate([new_kv, np.zeros((1, CHANNELS)), wide(windows[0, 1])])[PLACES]
    assert_same_bits(conv_input, history[:, :, -1])
    mixed = silu(np.einsum("bntc,ct->bnc", history, wide(mixer.filter))).reshape(2, 2, -1, 128)
    unit = mixed / np.linalg.norm(mixed, axis=-1, keepdims=True)
    assert_close(queries, unit[:, :, :1] / 128**0.5, 1e-5)
    assert_close(steps.keys, unit[:, :, 1:2], 1e-5)
    assert_close(steps.values, mixed[:, :, 2:], 1e-5)
    rate, beta = np.split((wide(x[:4]) @ rate_values.T).reshape(2, 2, -1), 2, -1)
    log_scale, bias = wide(mixer.decay)
    assert_close(steps.log_decay, -np.exp(log_scale) * np.logaddexp(rate + bias, 0), 1e-4)
    assert_close(steps.beta, 1 / (1 + np.exp(-beta)), 1e-4)

    # As a plain step, once the node's ancestors have been committed.
    window = jnp.asarray(history[None, :1, 1, :3], jnp.bfloat16)
    _, query, step = kernels.delta_steps(
        mixer, x[1:2], parts[:, 2:3], window, np.int32(0), PLACES[:1, :1], **SIZES
    )
    for alone, together in zip((query, *step), (queries, *steps), strict=True):
        assert_same_bits(alone[0, 0], together[0, 1])


def test_convolve_prompt(kernels):
    """The 19 tokens end within the second tile, and the padding after them is not finite."""
    conv_filter, inputs = normal(0, CHANNELS, 4), normal(1, 3 + 24, CHANNELS).at[22:].set(np.nan)
    results = kernels.delta_convolve(conv_filter, inputs, jnp.int32(19), **SIZES)
    history = wide(inputs)[np.arange(19)[:, None] + np.arange(4)[None]]
    mixed = silu(np.einsum("ntc,ct->nc", history, wide(conv_filter))).reshape(19, -1, 128)
    unit = mixed / np.linalg.norm(mixed, axis=-1, keepdims=True)
    expected = unit[:, :1] / 128**0.5, unit[:, 1:2], mixed[:, 2:].reshape(19, -1)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result[:19], wanted, 1e-5)
        assert len(result) == 24
        assert not wide(result[19:]).any()


@pytest.mark.parametrize(("heads", "for_fp4"), [(2, False), (4, True), (3, True)])
def test_gated_norm(kernels, heads, for_fp4):
    read, weight = normal(0, 2, heads, 128, dtype=jnp.float32), normal(1, 128)
    parts = normal(2, 2, 3, (heads + 1) * 128, dtype=jnp.float32)
    out = kernels.gated_norm(read, parts, weight, eps=0.5, for_fp4=for_fp4)
    assert (out.shape, out.dtype) == ((3, heads * 128), jnp.bfloat16)
    assert np.isfinite(wide(out)).all()
    normed = wide(read) / np.sqrt((wide(read) ** 2).mean(-1, keepdims=True) + 0.5) * wide(weight)
    assert_close(out[:2], silu(wide(parts).sum(0)[:2, 128:]) * normed.reshape(2, -1), 4e-3)
    assert_same_bits(kernels.gated_norm(read[1:], parts[:, 1:2], weight, eps=0.5), out[1:2])
