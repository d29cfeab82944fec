"""DFlash2's additions to a block draft: convolutions around each sublayer, and a token selector."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxspec.layers.linear import flatten_rows, linear, lookup, unflatten_rows
from jaxspec.layers.params import Weights, matrix, param
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma, ordered_sum, round_to, sum_partials
from pallas_kernels.topk.reference import two_level_topk


@dataclasses.dataclass(frozen=True)
class DFlash2Config:
    """The settings of DFlash2's convolutions and selector."""

    lags: int
    """The convolution's kernel size."""
    group_size: int
    """The number of channels that share one input-dependent correction of the kernel."""
    rank: int
    """The width of the selector's codebooks."""
    candidates: int
    """The number of top tokens at each position among which the selector chooses."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None


class Convolution(nnx.Module):
    """Two causal depthwise convolutions along the block, one before a sublayer and one after it.

    The kernels are dynamic: each row adds a correction, projected from its own input, to learned
    base kernels.
    """

    def __init__(self, config: DFlash2Config, weights: Weights, prefix: str, hidden: int) -> None:
        self.group_size = config.group_size
        self.base = param(weights, prefix + "base_kernel", 2, config.lags, hidden)
        shape = (2 * config.lags * hidden // config.group_size, hidden)
        self.projection = matrix(weights, (prefix + "kernel_projection.weight", shape))

    def around(
        self, kernels: Kernels, sublayer: Callable[[Array], Array], x: Array, block: tuple[int, ...]
    ) -> Array:
        """Run `sublayer`, and convolve both its input and its output.

        `x` holds flattened rows, and `block` is their `(batch, block_size)` shape. The result has
        the form of split-K partial sums, with a single split.
        """
        base = self.base[...].astype(jnp.float32)
        corrections = unflatten_rows(linear(kernels, x, self.projection.get_value()), block)
        corrections = corrections.reshape(*block, *base.shape[:2], -1)
        taps = base[None, None] + jnp.repeat(corrections, self.group_size, axis=-1)

        def convolve(side: int, rows: Array) -> Array:
            rows = unflatten_rows(rows.astype(jnp.float32), block)
            total = jnp.zeros_like(rows)
            for lag in range(base.shape[1]):
                earlier = jnp.pad(rows, ((0, 0), (lag, 0), (0, 0)))[:, : block[1]]
                total += no_fma(taps[:, :, side, lag] * earlier)
            return flatten_rows(kernels, total, 2)

        return convolve(1, sum_partials(sublayer(round_to(convolve(0, x), x.dtype))))[None]


class Selector(nnx.Module):
    """A low-rank bigram model that rescores a position's top-k tokens, given the token before."""

    def __init__(
        self, config: DFlash2Config, weights: Weights, vocab_size: int, hidden: int
    ) -> None:
        self.config = config
        prefix = "candidate_selector."
        self.predecessors = param(weights, prefix + "predecessor_codebook", vocab_size, config.rank)
        self.successors = param(weights, prefix + "successor_codebook", vocab_size, config.rank)
        shape = (config.rank, hidden)
        self.projection = matrix(weights, (prefix + "hidden_projection.weight", shape))

    def shortlist(self, logits: Array) -> tuple[Array, Array]:
        """Return each row's top-k logits, sorted, scaled and soft-capped, and their columns."""
        values, columns = two_level_topk(logits, self.config.candidates)
        values = no_fma(values * self.config.logit_scale)
        cap = self.config.logit_cap
        return no_fma(cap * jnp.tanh(values / cap)) if cap else values, columns

    def __call__(
        self,
        projected: Float[Array, "batch rank"],
        previous: Int[Array, "batch frontier"],
        candidates: Int[Array, "batch candidates"],
    ) -> Float[Array, "batch frontier candidates"]:
        """Return the bias on each candidate's logit after each of the `previous` tokens.

        `projected` is the position's hidden state, multiplied by `self.projection`.
        """
        before = lookup(self.predecessors[...], previous).astype(jnp.float32) * projected[:, None]
        after = lookup(self.successors[...], candidates).astype(jnp.float32)
        return ordered_sum(no_fma(before[:, :, None] * after[:, None]))
