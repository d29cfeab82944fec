"""The optimisers, Adam and Muon, and the conversion of their state to and from a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.specs import Arrays

CLIP = 1.0
"""The global norm to which gradients are clipped."""
MUON_SIZE = 0.2
"""The RMS of a Muon update before the learning rate is applied. It is close to Adam's."""
MUON_DECAY = 0.1
"""The weight decay of the matrices that Muon updates."""
MUON_TABLE_RATE = 4.0
"""The learning-rate multiplier for DSpark's Markov tables, which stay with Adam in a Muon run.

A table's row is updated only when its token occurs, so it would otherwise lag behind the matrices.
"""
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
    """Build the Optax transformation from gradients to updates, without the learning rate.

    With `"muon"`, Muon updates the matrices, and Adam updates the vectors and the Markov tables.
    """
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
        faster_adam = optax.chain(adam, optax.scale(MUON_TABLE_RATE))
        rules = {"matrix": muon, "table": faster_adam, "vector": adam}
        rule = optax.multi_transform(
            rules, lambda tree: {n: _muon_group(n, x) for n, x in tree.items()}
        )
    return optax.chain(optax.clip_by_global_norm(CLIP), rule)


def _stored_name(path: Any) -> str | None:
    """The checkpoint name of a leaf of the optimiser's state, or None if it is not a moment."""
    moment = _STORED_MOMENTS.get(getattr(path[-2], "name", ""))
    return moment and f"{moment}.{path[-1].key}"


def to_checkpoint(state: TrainState) -> dict[str, Any]:
    """Flatten the training state into named arrays.

    The format holds both moments of every weight. Muon has no second moment, so it stores zeros.
    """
    arrays: dict[str, Any] = {f"weights.{n}": x for n, x in state.weights.items()}
    arrays |= {f"variance.{n}": np.zeros(x.shape, x.dtype) for n, x in state.weights.items()}
    leaves = jax.tree.leaves_with_path(state.optimiser)
    return arrays | {name: x for path, x in leaves if (name := _stored_name(path))}


def from_checkpoint(initial: TrainState, arrays: Mapping[str, Any], step: int) -> TrainState:
    """Rebuild the training state at `step` from `arrays`, with the structure of `initial`."""

    def restored(path: Any, x: Any) -> Any:
        is_count = getattr(path[-1], "name", "") == "count"
        return np.int32(step) if is_count else arrays.get(_stored_name(path) or "", x)

    weights = {name: arrays[f"weights.{name}"] for name in initial.weights}
    return TrainState(weights, jax.tree.map_with_path(restored, initial.optimiser))
