"""What the host and the device send each other, packed into one array of 32-bit words.

Each transfer costs the host tens of microseconds, so a message's fields travel together. A message
is one of the plan's groups of buffers, and each of its fields has a row for each sequence:

- `chunk_order` asks for one chunk of a prefill, `packed_order` for several chunks in one pass,
  `start_order` for a sequence's first token, `stretch_order` for some rounds, and `swap_order` for a
  copy of one page of each pool.
- `record` is what one round produced. A stretch's records come back together, as its log.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.errors import PlanError
from jaxspec.plan import Plan
from jaxspec.specs import Arrays


def width(plan: Plan, message: str) -> int:
    """Return the number of words in one row of a message."""
    return sum(math.prod(buffer.shape[1:]) for buffer in plan.group(message).values())


def unpack(plan: Plan, message: str, words: Any) -> dict[str, Any]:
    """Split the last axis of `words` into the message's fields. NumPy's words give writable views."""
    if words.shape[-1] != (wanted := width(plan, message)):
        fields = ", ".join(f"{name} ({b.formula})" for name, b in plan.group(message).items())
        raise PlanError(
            f"The {message} has {words.shape[-1]} words in a row, but the plan for {plan.tree} needs "
            f"{wanted}, for {fields}. Size it from this plan."
        )
    fields_, start = {}, 0
    for name, buffer in plan.group(message).items():
        stop = start + math.prod(buffer.shape[1:])
        field = words[..., start:stop].view(buffer.dtype)
        fields_[name], start = field.reshape((*words.shape[:-1], *buffer.shape[1:])), stop
    return fields_


def blank(plan: Plan, message: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return a message of zeros on the host, and the views through which to fill in its fields."""
    words = np.zeros((plan.batch, width(plan, message)), np.int32)
    return words, unpack(plan, message, words)


def pack(plan: Plan, message: str, fields: Arrays) -> Array:
    """Check a message's fields against the plan, and join them on the device. A flag becomes 0 or 1."""
    fields = {name: x.astype(jnp.int32) if x.dtype == bool else x for name, x in fields.items()}
    plan.check_group(message, fields)
    rows = [fields[name].reshape(plan.batch, -1) for name in plan.group(message)]
    return jnp.concatenate([x.view(jnp.int32) for x in rows], axis=1)
