"""The optimisers, Adam and Muon, and their state as the named arrays of a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.specs import Arrays

CLIP = 1.0
MUON_SIZE = 0.2
"""The root mean square of a Muon step, over the learning rate. It is about that of Adam's."""
MUON_DECAY = 0.1
MUON_TABLE_RATE = 4.0
"""A Markov table's row moves only when its token occurs, and would lag behind Muon's matrices."""
_STORED_MOMENTS = {"mu": "mean", "nu": "variance"}


class TrainState(NamedTuple):
    weights: Arrays
    """The float32 weights, under their checkpoint names."""
    optimiser: Any


def _muon_group(name: str, weight: Array) -> str:
    if name.startswith("markov_head.markov_w"):
        return "table"
    return "matrix" if weight.ndim == 2 and len(weight) > 1 else "vector"


def make_optimiser(name: str) -> Any:
    """An Optax transformation from gradients to steps. The caller applies the learning rate."""
    import optax

    rule = adam = optax.scale_by_adam()
    if name == "muon":
        axes = functools.partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers())
        muon = optax.chain(
            optax.contrib.scale_by_muon(weight_dimension_numbers=axes),
            optax.stateless_with_tree_map(
                lambda x, _: MUON_SIZE / jnp.sqrt(jnp.mean(x * x) + 1e-20) * x
            ),
            optax.add_decayed_weights(MUON_DECAY),
        )
        rules = {
            "matrix": muon,
            "table": optax.chain(adam, optax.scale(MUON_TABLE_RATE)),
            "vector": adam,
        }
        rule = optax.multi_transform(
            rules, lambda tree: {n: _muon_group(n, x) for n, x in tree.items()}
        )
    return optax.chain(optax.clip_by_global_norm(CLIP), rule)


def _stored_name(path: Any) -> str | None:
    """The checkpoint's name for a leaf of the optimiser's state, if that leaf is a moment."""
    moment = _STORED_MOMENTS.get(getattr(path[-2], "name", ""))
    return moment and f"{moment}.{path[-1].key}"


def to_checkpoint(state: TrainState) -> dict[str, Any]:
    """The format holds both moments of every weight. Muon has no variance, and stores zeros."""
    arrays: dict[str, Any] = {f"weights.{n}": x for n, x in state.weights.items()}
    arrays |= {f"variance.{n}": np.zeros(x.shape, x.dtype) for n, x in state.weights.items()}
    leaves = jax.tree.leaves_with_path(state.optimiser)
    return arrays | {name: x for path, x in leaves if (name := _stored_name(path))}


def from_checkpoint(initial: TrainState, arrays: Mapping[str, Any], step: int) -> TrainState:
    def restored(path: Any, x: Any) -> Any:
        is_count = getattr(path[-1], "name", "") == "count"
        return np.int32(step) if is_count else arrays.get(_stored_name(path) or "", x)

    weights = {name: arrays[f"weights.{name}"] for name in initial.weights}
    return TrainState(weights, jax.tree.map_with_path(restored, initial.optimiser))
