"""A target and its draft as flat lists of arrays, which is how the compiled programs take them."""

import copy
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxspec.errors import PlanError
from jaxspec.parallel.mesh import replicate
from jaxspec.parallel.weights import device_bytes
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.devices import array_bytes
from jaxspec.targets.custom import CustomTarget
from jaxspec.targets.transformer import Transformer

Shapes = tuple[tuple[Any, ...], Any]
"""A hashable description of a pytree: its leaves' shapes and dtypes, and its structure."""


def shapes_of(leaves: list[Any], structure: Any) -> Shapes:
    return tuple((x.shape, x.dtype) for x in leaves), structure


class Flat(NamedTuple):
    """A flattened model that is ready to run."""

    leaves: list[Any]
    shapes: Shapes


def ready_to_run(leaves: list[Any], structure: Any, mesh: Mesh | None) -> Flat:
    """Check a flattened model. On a mesh, replicate weights that are not on it, as in a user's draft."""
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise PlanError(
                "Abstract weights cannot run. Load the model without weights='abstract'."
            )
        if not hasattr(leaf, "shape"):
            raise PlanError(
                f"A model holds {leaf!r:.80}, which is not an array. A draft must be a pytree of "
                "arrays: derive its class from flax.nnx.Module."
            )
    return Flat(leaves if mesh is None else replicate(mesh, leaves), shapes_of(leaves, structure))


def _without_text(target: Target) -> Target:
    """Drop a target's tokenizer and stop tokens, so that changing them compiles nothing."""
    if type(target) in (Transformer, CustomTarget):
        bare: Any = copy.copy(target)
        bare.tokenizer, bare.stop_ids = None, ()
        return bare
    return target


class Models:
    """A target and its draft, with the arrays that they held when this object was made.

    Flattening a model takes milliseconds, which the first token has to wait for. So a call does it
    once, here, for both its plan and its programs.
    """

    def __init__(self, target: Target, draft: Draft | None) -> None:
        self.target, self.draft = target, draft
        self.draft_is_built_in = draft is None or type(draft).__module__.startswith("jaxspec.")
        # None of jaxspec's models reads the tokenizer while it is traced, but a user's draft might.
        traced = _without_text(target) if self.draft_is_built_in else target
        self._flattened = jax.tree.flatten(traced), jax.tree.flatten(draft)

    def weight_bytes(self) -> int:
        """Return the bytes that the weights take on each device."""
        if self.target.spec.mesh is not None:  # only the modules know how their weights are sharded
            return device_bytes((self.target, self.draft))
        return array_bytes([leaves for leaves, _ in self._flattened])

    def flat(self) -> tuple[Flat, Flat]:
        """Return the target and the draft, or raise `PlanError` if one of them cannot run."""
        target, draft = (ready_to_run(*x, self.target.spec.mesh) for x in self._flattened)
        return target, draft
