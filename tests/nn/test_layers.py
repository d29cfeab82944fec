import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import PlanError, nn
from pallas_kernels import XLA

RANDOM = np.random.default_rng(0)
X, W, B = (RANDOM.normal(size=shape).astype("f") for shape in ((5, 22), (9, 22), (22,)))
HEADS = X.reshape(5, 1, 22)


def forward_pass(rows=5):
    return nn.ForwardPass(XLA, jnp.arange(rows), 64, "float32", None)


def test_the_layers_compute_their_formulas():
    @jax.jit
    def run(x):
        layers = nn.Linear(W, B[:9]), nn.LayerNorm(W[0], B, eps=0.5), nn.RMSNorm(B, eps=0.5)
        run, ids = forward_pass(), jnp.array([8, 0, 9, -1])
        rotated = run.rope(x[:, None], [0.5, 2.0])[:, 0]
        gated = nn.elementwise(lambda a, b: jnp.tanh(a) * b, x, B[None])
        return *(layer(x, run) for layer in layers), nn.Embed(W)(ids, run), rotated, gated

    turned = (X[:, :2] + 1j * X[:, 2:4]) * np.exp(1j * np.outer(range(5), [0.5, 2.0]))
    wanted = (
        X @ W.T + B[:9],
        (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 0.5) * W[0] + B,
        X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.5) * B,
        np.concatenate([W[[8, 0]], np.full((2, 22), np.nan)]),
        np.concatenate([turned.real, turned.imag, X[:, 4:]], axis=1),
        np.tanh(X) * B,
    )
    for found, formula in zip(run(X), wanted, strict=True):
        np.testing.assert_allclose(found, formula, atol=1e-5)


@pytest.mark.parametrize("width", [6, 50])
def test_a_row_has_the_same_bits_alone(width):
    """Without `elementwise`, XLA fuses another product into this sum if there is only one row."""

    @jax.jit
    def run(x):
        out = x + nn.elementwise(lambda y: y * y + jnp.sin(y) * y, x * 1.3)
        return out, nn.LayerNorm(np.ones(width, "f"))(out, forward_pass()), nn.ordered_sum(x * x)

    rows = np.random.default_rng(1).normal(size=(70, width)).astype("f") * 3
    alone = [run(row[None]) for row in rows]
    for together, *parts in zip(run(rows), *alone, strict=True):
        np.testing.assert_array_equal(together, np.concatenate(parts))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: nn.Linear(W.astype("e")), "is float16. Cast it to float32 or bfloat16"),
        (lambda _: nn.Linear(W, B), r"bias .* has the shape \[22\]. Pass one of \[9\]"),
        (lambda _: nn.Embed(B), r"Pass one of \[entries, width\]"),
        (lambda run: nn.Linear(W.T)(X, run), "transpose a Flax kernel"),
        (lambda run: nn.RMSNorm(B[:1])(X, run), "the size of the input's last axis"),
        (lambda run: nn.Linear(W)(run, X), "Pass the ForwardPass"),
        (lambda run: nn.Embed(W)(run.positions, run), "Pass max_context=9 or less"),
        (lambda _: nn.elementwise(jnp.sum, X), "changed the shape"),
        (lambda _: nn.elementwise(X, jnp.tanh), "a function and then its arrays"),
        (lambda run: run.rope(HEADS, B), "a list of 1 to 11"),
        (lambda run: run.rope(X, B[:2]), r"Reshape it to \[rows, heads, head_dim\]"),
        (lambda run: run.attention(HEADS, HEADS, HEADS[..., :2]), "the same even head_dim"),
        (lambda run: run.attention(HEADS, HEADS, HEADS, window=0), "window=0"),
        (lambda run: run.attention(HEADS, HEADS, HEADS, scale=jnp.ones(()) * 2), "Python number"),
        (lambda run: jax.checkpoint(run.attention)(HEADS, HEADS, HEADS), "in a Python loop"),
    ],
)
def test_a_misuse_is_refused(call, message):
    with pytest.raises(PlanError, match=message):
        jax.eval_shape(lambda: call(forward_pass()))
