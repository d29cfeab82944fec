"""Splitting the tensors that hold all the experts of a layer into one tensor for each expert."""

import functools
import re
from collections.abc import Callable

import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.layers.params import Shape

View = Callable[[np.ndarray], np.ndarray]
Views = dict[str, View]
Split = Callable[[str, Shape], Views | None]
"""Takes a tensor's name and shape, and returns its parts by name, or None if it stays whole."""
MAX_EXPERTS = 4096

_STACK = re.compile(r"(.*\.experts\.)(gate_up|down)_proj(|_bias|_blocks|_scales)")
_GPT_OSS: dict[str, tuple[int, str, View]] = {
    "": (3, "weight", lambda x: x.T),
    "_bias": (2, "bias", lambda x: x),
    "_blocks": (4, "weight", lambda x: x.reshape(len(x), x.shape[1] * x.shape[2])),
    "_scales": (3, "weight_exponents", lambda x: x),
}
"""For each suffix: the stack's rank, jaxspec's suffix, and the view that puts the outputs in rows."""


def _views(
    stack: re.Match[str], shape: Shape, layout: tuple[int, str, View], gate_up: tuple[slice, slice]
) -> Views:
    rank, suffix, upright = layout
    if len(shape) != rank or not 0 < shape[0] <= MAX_EXPERTS:
        raise CheckpointError(
            f"{stack[0]} has the shape {list(shape)}, but it needs {rank} axes, of which the first counts "
            f"up to {MAX_EXPERTS:,} experts. Use the config and the weights of one checkpoint."
        )

    def view(expert: int, rows: slice, x: np.ndarray) -> np.ndarray:
        return upright(x[expert])[rows]

    parts = {"down": slice(None)} if stack[2] == "down" else {"gate": gate_up[0], "up": gate_up[1]}
    return {
        f"{stack[1]}{expert}.{part}_proj.{suffix}": functools.partial(view, expert, rows)
        for expert in range(shape[0])
        for part, rows in parts.items()
    }


def split_halves(name: str, shape: Shape) -> Views | None:
    """Read Qwen's and Gemma's stacks: `[experts, out, in]`, with the gate's rows before the others."""
    if not (stack := _STACK.fullmatch(name)) or stack[3]:
        return None
    half = shape[1] // 2 if len(shape) > 1 else 0
    return _views(stack, shape, (3, "weight", lambda x: x), (slice(half), slice(half, None)))


def split_interleaved(name: str, shape: Shape) -> Views | None:
    """Read gpt-oss's stacks, in which the gate's outputs alternate with those of the up projection."""
    if not (stack := _STACK.fullmatch(name)):
        return None
    return _views(stack, shape, _GPT_OSS[stack[3]], (slice(0, None, 2), slice(1, None, 2)))
