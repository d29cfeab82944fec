"""Explains a failed trace whose cause is a weight that was cast to another dtype after loading."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxspec.errors import PlanError
from jaxspec.parallel.weights import is_variable
from jaxspec.plan import Plan

Function = TypeVar("Function", bound=Callable[..., Any])


def _cast_weight(model: Any, dtype: str) -> str | None:
    """Describe the first weight that is not in `dtype`. A quantised one has several arrays."""
    for node in jax.tree.leaves(model, is_leaf=is_variable):
        arrays = jax.tree.leaves(node)
        if hasattr(node, "sources") and len(arrays) == 1 and arrays[0].dtype != dtype:
            return f"{node.sources[0][0]} is {arrays[0].dtype}"
    return None


def explains_cast_weights(function: Function) -> Function:
    """Decorate `function(plan, target, draft, ...)`, so that its error names such a weight."""

    @functools.wraps(function)
    def call(plan: Plan, target: Any, draft: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return function(plan, target, draft, *arguments, **options)
        except (TypeError, ValueError, NotImplementedError) as error:
            dtype = plan.target.dtype
            for role, model in (("target", target), ("draft", draft)):
                if weight := _cast_weight(model, dtype):
                    raise PlanError(
                        f"The {role}'s weight {weight}, but the target was loaded in {dtype}. Cast "
                        f"the weights to {dtype}, or pass the other dtype to load_target."
                    ) from error
            raise

    return call  # type: ignore[return-value]
