"""The batch-invariant layers that hold weights: embeddings, linear layers and norms."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from jaxspec.errors import PlanError
from jaxspec.layers.linear import linear, lookup
from jaxspec.layers.params import value
from jaxspec.nn.arithmetic import invariant, ordered_sum
from jaxspec.nn.forward_pass import ForwardPass
from pallas_kernels.batch_invariant import no_fma, round_to

DTYPES = ("float32", "bfloat16")


def _param(name: str, array: ArrayLike, *axes: str | int) -> nnx.Param:
    """Make a parameter, after checking its dtype and shape. A named axis may have any size."""
    weight = jnp.asarray(array)
    if weight.dtype.name not in DTYPES:
        raise PlanError(f"{name} is {weight.dtype}. Cast it to {' or '.join(DTYPES)}.")
    sizes = zip(axes, weight.shape, strict=False)
    if weight.ndim != len(axes) or any(isinstance(x, int) and x != size for x, size in sizes):
        wanted = ", ".join(map(str, axes))
        raise PlanError(f"{name} has the shape {list(weight.shape)}. Pass one of [{wanted}].")
    return nnx.Param(weight)


def _check_call(layer: nnx.Module, run: object) -> None:
    if not isinstance(run, ForwardPass):
        raise PlanError(
            f"{type(layer).__name__} got a {type(run).__name__} as its second argument. Pass the "
            "ForwardPass that the model was called with."
        )


def _check_width(layer: nnx.Module, x: Array, weight: Array, advice: str) -> None:
    if x.shape[-1:] != weight.shape[-1:]:
        raise PlanError(
            f"{type(layer).__name__} has a weight of shape {list(weight.shape)}, and got an input "
            f"of shape {list(x.shape)}. {advice}"
        )


class Embed(nnx.Module):
    """A lookup in a table of shape `[entries, width]`, for tokens or for learned positions.

    An id outside the table gives NaN, and so ends its sequence with `"error"`.
    """

    def __init__(self, weight: ArrayLike) -> None:
        self.weight = _param("Embed's weight", weight, "entries", "width")

    def __call__(self, ids: Array, run: ForwardPass) -> Array:
        _check_call(self, run)
        table = self.weight.get_value()
        if ids is run.positions and len(table) < run._max_context:
            raise PlanError(
                f"max_context={run._max_context} is beyond the {len(table)} positions of an Embed. "
                f"Pass max_context={len(table)} or less."
            )
        inside = (ids >= 0) & (ids < len(table))
        rows = lookup(table, jnp.where(inside, ids, 0)).astype(jnp.float32)
        return jnp.where(inside[..., None], rows, jnp.nan)


class Linear(nnx.Module):
    """`x @ weight.T + bias`, with a weight of shape `[outputs, inputs]`.

    That is PyTorch's layout, and the transpose of Flax's kernel. The input is rounded to the
    weight's dtype, and the products are summed in float32.
    """

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        self.weight = _param("Linear's weight", weight, "outputs", "inputs")
        name = f"The bias of a Linear whose [outputs, inputs] are {list(self.weight.shape)}"
        self.bias = None if bias is None else _param(name, bias, self.weight.shape[0])

    @invariant
    def __call__(self, x: Array, run: ForwardPass) -> Array:
        _check_call(self, run)
        weight = self.weight.get_value()
        _check_width(self, x, weight, "Store it as [outputs, inputs]: transpose a Flax kernel.")
        return linear(run._kernels, round_to(x, weight.dtype), weight, value(self.bias))


def _mean(x: Array) -> Array:
    return no_fma(ordered_sum(x) / x.shape[-1])[..., None]


def _normalised(layer: "RMSNorm | LayerNorm", x: Array, run: ForwardPass, centre: bool) -> Array:
    _check_call(layer, run)
    weight, x = layer.weight.get_value(), no_fma(x.astype(jnp.float32))
    _check_width(layer, x, weight, "Give the weight the size of the input's last axis.")
    x = x - _mean(x) if centre else x
    return no_fma(x * lax.rsqrt(_mean(x * x) + layer.eps) * jnp.broadcast_to(weight, x.shape))


class RMSNorm(nnx.Module):
    """Divides the last axis by its root mean square, and multiplies it by `weight`."""

    def __init__(self, weight: ArrayLike, *, eps: float = 1e-6) -> None:
        self.weight, self.eps = _param("RMSNorm's weight", weight, "width"), float(eps)

    def __call__(self, x: Array, run: ForwardPass) -> Array:
        return _normalised(self, x, run, centre=False)


class LayerNorm(nnx.Module):
    """Gives the last axis mean 0 and variance 1, multiplies it by `weight`, and adds `bias`."""

    def __init__(
        self, weight: ArrayLike, bias: ArrayLike | None = None, *, eps: float = 1e-5
    ) -> None:
        self.weight, self.eps = _param("LayerNorm's weight", weight, "width"), float(eps)
        self.bias = None if bias is None else _param("LayerNorm's bias", bias, *self.weight.shape)

    def __call__(self, x: Array, run: ForwardPass) -> Array:
        out = _normalised(self, x, run, centre=True)
        return out if self.bias is None else out + jnp.broadcast_to(self.bias[...], out.shape)
