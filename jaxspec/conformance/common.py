"""What the checks of a target and of a draft share."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxspec.errors import PlanError
from jaxspec.plan import check_model_types

CONTEXT = 128
"""The context in which the checks run. It spans two blocks of keys."""
LEAST_CONTEXT = 16


def check_models(target: Any, draft: Any) -> int:
    """Refuse models that cannot be checked, and return the context in which to check the others."""
    check_model_types(target, draft)
    if target.spec.mesh is not None:
        raise PlanError("The check does not run on a mesh. Load the target on one device.")
    for role, model in (("target", target), ("draft", draft)):
        for leaf in jax.tree.leaves(model):
            if not isinstance(leaf, jax.Array | np.ndarray):
                raise PlanError(
                    f"The {role} holds {leaf!r:.60}, which is not an array. Derive its class from "
                    "flax.nnx.Module, and give it real weights."
                )
    limit = min(target.spec.max_context, (draft and draft.spec.max_context) or CONTEXT, CONTEXT)
    if limit < LEAST_CONTEXT:
        raise PlanError(
            f"max_context={limit} is too short to check. Check a model with at least "
            f"{LEAST_CONTEXT} positions."
        )
    return limit


def check_members(role: str, model: object, names: Sequence[str]) -> None:
    if missing := [name for name in names if not hasattr(model, name)]:
        raise PlanError(
            f"The {role} lacks {', '.join(missing)}. Give it every member of "
            f"jaxspec.protocols.{role.title()}."
        )


def prompt_lengths(context: int) -> np.ndarray:
    """The lengths of three prompts. In a full context, the first ends just before a block does."""
    return np.array([context // 2 - 2, 3, context // 2 + 2], np.int32)


def described(array: Any) -> str:
    is_array = hasattr(array, "shape") and hasattr(array, "dtype")
    return f"{array.dtype}{list(array.shape)}" if is_array else f"a {type(array).__name__}"
