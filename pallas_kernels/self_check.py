"""A check of a backend's kernels on the device at hand, which takes no model.

Equal bits alone would not show a kernel that is always wrong in the same way. So each kernel is compared
with its reference, and its first row alone is compared with that row among many.
"""

import functools
import math
import textwrap
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention.reference import PromptView, TreeView
from pallas_kernels.backend import XLA, Kernels
from pallas_kernels.deltanet.reference import WIDTH, DeltaSteps
from pallas_kernels.deltanet.rowwise_reference import ConvWeights
from pallas_kernels.device import default_device, on_cpu
from pallas_kernels.lossless import pack
from pallas_kernels.qkv_rope.reference import Rotation
from pallas_kernels.quantised import FP4_GROUP, MXFP4_GROUP, Fp4, Fp8, Mxfp4, QuantisedMatrix

TOLERANCE = 0.02
"""The largest error of a row, relative to its norm. Rounding to bfloat16 gives about a tenth of this."""
ROWS, MANY_ROWS, LARGE_BATCH, CHUNK, K = 16, 256, 48, 96, 1024

Run = Callable[[Kernels, int], Any]
"""Runs one operation on its first rows or sequences. They are the first axis of each result."""


class Finding(NamedTuple):
    kernel: str
    error: float
    """The largest relative error of a row. It is NaN if the kernel's result is not finite."""
    is_batch_invariant: bool
    raised: str = ""
    """The error that the kernel raised, if it could not be compiled or run."""

    @property
    def fault(self) -> str | None:
        if self.raised:
            return f"raised {self.raised}"
        if not self.error < TOLERANCE:
            return f"has a relative error of {self.error:.1e}"
        return None if self.is_batch_invariant else "is not batch-invariant"

    @property
    def passed(self) -> bool:
        return self.fault is None


def _normal(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def _floats(seed: int, *shape: int) -> Any:
    return _normal(seed, *shape, dtype=np.float32)


def _ints(values: Any) -> Array:
    return jnp.asarray(np.array(values, np.int32))


def _quantised(kind: type, n: int) -> QuantisedMatrix:
    random, fp8 = np.random.default_rng(0), jnp.float8_e4m3fn
    codes, scales = (
        random.integers(256, size=(n, K // 2), dtype=np.uint8),
        random.uniform(1, 4, (n, K)),
    )
    arrays = {
        Fp4: (codes, scales[:, : K // FP4_GROUP].astype(fp8), np.float32(0.01)),
        Mxfp4: (codes, (120 + scales[:, : K // MXFP4_GROUP]).astype(np.uint8)),
        Fp8: (_normal(1, n, K, dtype=fp8), scales[:, :1].astype(np.float32)),
    }
    return QuantisedMatrix((kind(*arrays[kind]),), (n, K))


def _lossless(n: int) -> QuantisedMatrix:
    weight = _normal(1, n, K)
    weight[::16, 100::150] = 2.0**20  # outliers, which outweigh all the rest
    return QuantisedMatrix((jax.jit(pack)(weight)[0],), (n, K))


def _matmul(weight: Any, kernels: Kernels, rows: int) -> Any:
    return np.asarray(kernels.matmul(_normal(0, MANY_ROWS, K)[:rows], weight)).sum(0)


def _gated_matmul(n: int, kernels: Kernels, rows: int) -> Any:
    x = (_floats(0, MANY_ROWS, K)[:rows] / 32).astype(jnp.bfloat16)
    return kernels.gated_matmul(x, _normal(1, n, K), _normal(2, n, K))


def _grouped_matmul(weight: Any, kernels: Kernels, rows: int) -> Any:
    groups = {"tiles": _ints([2]), "size": max(rows, 8), "count": 3}
    return kernels.grouped_matmul(_normal(0, ROWS, K)[: groups["size"]], weight, **groups)[0]


def _route(kernels: Kernels, rows: int) -> Any:
    return kernels.route(_floats(0, 1, ROWS, 128), rows=rows, top_k=8, renormalise=True)


def _add_norm(kernels: Kernels, rows: int) -> Any:
    residual, partials = _floats(0, MANY_ROWS, K)[:rows], _floats(1, 2, MANY_ROWS, K)[:, :rows]
    return kernels.add_norm(residual, partials, _normal(2, K), 1e-6)


def _qkv_rope(kernels: Kernels, rows: int) -> Any:
    angles = _floats(0, ROWS, 64)[:rows]
    inputs = _floats(1, 2, ROWS, 512)[:, :rows], _normal(2, 512), _normal(3, 2, 128)
    rotation = Rotation(np.cos(angles), np.sin(angles))
    queries, new_kv = kernels.qkv_rope(*inputs, rotation, kv_heads=1, eps=1e-6, dtype=jnp.bfloat16)
    return np.asarray(queries)[0, :rows], np.moveaxis(np.asarray(new_kv), 2, 0)


def _paged_cache() -> tuple[np.ndarray, dict[str, Any]]:
    """One sequence of 256 positions with four KV heads, whose pages are out of order."""
    return _normal(0, 1, 2, 5, 4, 64, 128), {"pages": _ints([[3, 1, 4, 2]]), "scale": 0.1}


def _prompt_attention(kernels: Kernels, rows: int) -> Any:
    (cache, options), last = _paged_cache(), _ints(range(184, 184 + rows))
    queries, view = _normal(1, 4, ROWS, 2, 128)[:, :rows], PromptView(_ints(0), 0 * last, last)
    return kernels.prompt_attention(queries, cache, _ints(0), view, **options)


def _tree_attention(kernels: Kernels, nodes: int) -> Any:
    (cache, options), depth = _paged_cache(), _ints([range(nodes)])
    view = TreeView(_ints([184]), 0 * depth, 184 + depth, jnp.minimum(depth, depth.T)[None])
    queries, new_kv = (
        _normal(1, 4, ROWS, 2, 128)[:, :nodes],
        _normal(2, 2, 4, ROWS, 128)[:, :, :nodes],
    )
    return kernels.tree_attention(queries, new_kv, cache, _ints(0), view, rows=nodes, **options)


def _topk(kernels: Kernels, rows: int) -> Any:
    return kernels.topk_logprobs(_floats(0, ROWS, 5000)[:rows], k=4)


def _deltanet(kernels: Kernels, batch: int) -> Any:
    """One token of each sequence through all four of a DeltaNet layer's kernels."""
    channels, zeros, rows = 4 * WIDTH, _ints([[0]] * batch), max(batch, 8)
    rates = (_floats(0, 4, K) / 32).astype(jnp.bfloat16)
    conv = ConvWeights(_normal(1, channels, 4), rates, _normal(2, 2, 2))
    partials = _floats(3, 2, ROWS, channels + 2 * WIDTH)[:, :rows]
    places = _ints([[[-3, -2, -1, row]] for row in range(batch)])
    history = _normal(4, ROWS, K)[:rows], partials, _normal(5, ROWS, 1, 3, channels)[:batch]
    _, queries, steps = kernels.delta_steps(
        conv, *history, _ints(0), places, key_heads=1, key=WIDTH
    )
    states, ones = jnp.asarray(_floats(6, ROWS, 1, 2, WIDTH, WIDTH)[:batch]), zeros[:, 0] + 1
    read = kernels.delta_verify(states, _ints(0), ones, queries, steps, zeros[..., None], zeros)
    records = DeltaSteps(*(x[:, :, None] for x in steps))
    out = kernels.gated_norm(read[:, 0], partials, _normal(7, WIDTH), eps=1e-6)
    return out[:batch], kernels.delta_commit(states, ones, records, zeros, ones)


def _delta_convolve(kernels: Kernels, rows: int) -> Any:
    inputs = _normal(0, 3 + ROWS, 4 * WIDTH)[: 3 + rows]
    return kernels.delta_convolve(
        _normal(1, 4 * WIDTH, 4), inputs, _ints(rows), key_heads=1, key=WIDTH
    )


def _delta_prompt(kernels: Kernels, rows: int) -> Any:
    """Two calls, so that the second reads the state that the first has left."""
    queries, keys, values = (_floats(seed, CHUNK, 1, WIDTH) for seed in range(3))
    beta = np.abs(_floats(3, CHUNK, 1)) / 4
    chunk = queries, DeltaSteps(keys / math.sqrt(WIDTH), values, -beta / 8, beta)
    state, _ = kernels.delta_prompt(_floats(4, 1, WIDTH, WIDTH), *chunk)
    return kernels.delta_prompt(state, *jax.tree.map(lambda x: x[:rows], chunk))[1]


def _large_batch_attention(kernels: Kernels, batch: int) -> Any:
    """Sequences that all read the same pages, and are so many that a thread block merges its splits."""
    (cache, options), rows = _paged_cache(), _ints(range(batch))
    options["pages"] = options["pages"].repeat(batch, axis=0)
    last = 250 - rows[:, None]
    view = TreeView(last[:, 0], 0 * last, last, rows[:, None, None])
    queries, new_kv = _normal(1, 4, LARGE_BATCH, 2, 128), _normal(2, 2, 4, LARGE_BATCH, 128)
    return kernels.tree_attention(queries, new_kv, cache, _ints(0), view, rows=batch, **options)


def _cases() -> Iterator[tuple[str, Run, int]]:
    """Yield each kernel's name, how to run it, and its rows. The sizes decide which kernel is chosen."""
    bind = functools.partial
    yield "matmul", bind(_matmul, _normal(1, 192, K)), ROWS
    yield "matmul for many rows", bind(_matmul, _normal(1, 4096, K)), MANY_ROWS
    yield "gated matmul", bind(_gated_matmul, 192), ROWS
    yield "gated matmul for many rows", bind(_gated_matmul, 8192), MANY_ROWS
    yield "FP8 matmul", bind(_matmul, _quantised(Fp8, 192)), ROWS
    yield "NVFP4 matmul", bind(_matmul, _quantised(Fp4, 192)), ROWS
    yield "NVFP4 matmul for many rows", bind(_matmul, _quantised(Fp4, 4096)), MANY_ROWS
    yield "lossless matmul", lambda *arguments: _matmul(_lossless(192), *arguments), ROWS
    yield "grouped matmul", bind(_grouped_matmul, _normal(1, 192, K)), ROWS
    yield "grouped MXFP4 matmul", bind(_grouped_matmul, _quantised(Mxfp4, 192)), ROWS
    yield "routing", _route, ROWS
    yield "norm", _add_norm, 40
    yield "QK norm and RoPE", _qkv_rope, ROWS
    yield "prompt attention", _prompt_attention, ROWS
    yield "tree attention", _tree_attention, ROWS
    yield "attention for a large batch", _large_batch_attention, LARGE_BATCH
    yield "top-k", _topk, ROWS
    yield "DeltaNet", _deltanet, 2
    yield "DeltaNet convolution", _delta_convolve, ROWS
    yield "DeltaNet prefill", _delta_prompt, CHUNK


def _by_row(results: Any) -> list[np.ndarray]:
    return [np.asarray(x).astype(np.float64).reshape(len(x), -1) for x in jax.tree.leaves(results)]


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def _check(kernels: Kernels, device: Any, name: str, run: Run, rows: int) -> Finding:
    try:
        with jax.default_device(device):
            many, expected, one = map(
                _by_row, (run(kernels, rows), run(XLA, rows), run(kernels, 1))
            )
    except Exception as error:  # whatever a compiler raises is a finding
        message = textwrap.shorten(str(error), 200)
        return Finding(name, math.nan, False, f"{type(error).__name__}: {message}")
    is_equal = all(np.array_equal(a[0], b[0]) for a, b in zip(many, one, strict=True))
    return Finding(name, float(np.max(list(map(_error, many, expected)))), is_equal)


def check_kernels(kernels: Kernels) -> list[Finding]:
    """Run every kernel on random inputs, and report its error and whether it is batch-invariant.

    The work is done in other threads, so it may be called while a function is being traced. The cases
    compile side by side. They are then judged one at a time, since a busy GPU can disturb XLA's references.
    """
    check, cases = functools.partial(_check, kernels, default_device()), list(_cases())
    if not on_cpu():  # the interpreter is slow, and not thread-safe
        with ThreadPoolExecutor(8) as pool:
            pool.map(check, *zip(*cases, strict=True))
    with ThreadPoolExecutor(1) as pool:
        return list(pool.map(check, *zip(*cases, strict=True)))
