"""Finds the sums in a custom model whose order XLA chooses.

Such a sum can give equal bits at the few shapes that a test tries, and other bits at the next. So it
is looked for in the model's jaxpr.
"""

import os
from typing import Any

import flax
import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxspec.errors import PlanError, listed_problems
from jaxspec.nn.arithmetic import SCOPE
from jaxspec.targets.custom import CustomTarget
from pallas_kernels import XLA

_SUMS = {
    "dot_general": "a matmul",
    "ragged_dot_general": "a matmul",
    "conv_general_dilated": "a convolution",
    "reduce_sum": "a sum",
    "reduce_window_sum": "a sum",
    "cumsum": "a running sum",
}


def _sum_in(equation: Any) -> str | None:
    """Name the first floating-point sum that an equation holds, outside `jaxspec.nn`."""
    if SCOPE in str(equation.source_info.name_stack):
        return None
    if kind := _SUMS.get(equation.primitive.name):
        return kind if jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating) else None
    inner = (x for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return next(filter(None, map(_sum_in, inner)), None)


def _source_line(equation: Any) -> str:
    """Return the innermost line that led to an equation, outside JAX and Flax."""
    lines = source_info_util.summarize(equation.source_info, num_frames=32).splitlines()
    folder = os.path.dirname(flax.__file__) + os.sep
    return next(
        (line for line in reversed(lines) if not line.startswith(folder)), "an unknown line"
    )


def check_sums(target: CustomTarget) -> None:
    """Raise `PlanError` with the source line of each sum over values that depend on the tokens."""

    def forward(tokens: jax.Array, target: CustomTarget) -> jax.Array:
        return target.logits(XLA, target.read(XLA, tokens).hidden)

    jaxpr = jax.make_jaxpr(forward)(jnp.zeros((1, 3), jnp.int32), target).jaxpr
    from_tokens, found = {id(jaxpr.invars[0])}, []
    for equation in jaxpr.eqns:
        if not from_tokens.isdisjoint(map(id, equation.invars)):
            from_tokens.update(map(id, equation.outvars))
            if kind := _sum_in(equation):
                found.append(f"{kind} at {_source_line(equation)}")
    if found:
        raise PlanError(
            "The model adds in an order that XLA chooses by the number of rows, so a draft or a batch "
            f"can change its bits. It has {listed_problems(list(dict.fromkeys(found)))}. Use Linear, "
            "LayerNorm, RMSNorm or ordered_sum from jaxspec.nn there."
        )
