"""Follows the sequences' constraints on the device.

A constraint is an automaton over classes of tokens (`jaxspec.constraints.token_automaton`). The engine
keeps several in its store, and each sequence's history says which one it follows and in which state it is.
State 0 allows everything. An unconstrained sequence stays in it, and a forbidden token leads to it, which
is harmless because the target never accepts such a node.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxspec.specs import Arrays

FIELDS = ("automaton", "automaton_width", "automaton_state")
"""What a sequence's history says of its constraint."""
_FORBIDDEN = -1e30
"""A forbidden token's logit. It is finite, since a draft's vocabulary may lack every allowed token."""


def with_tables(history: Arrays, store: Arrays) -> Arrays:
    """Add the store's automata to the sampler's arrays, so that the constraints apply."""
    classes = store["automata.classes"][history["automaton"]]
    return history | {"classes": classes, "transitions": store["automata.transitions"]}


def anchor_states(history: Arrays | None) -> Int[Array, "batch 1"] | None:
    """Return each sequence's state after its newest token, or None if no constraint applies."""
    return history["automaton_state"][:, None] if history and "transitions" in history else None


def _following(history: Arrays, states: Array, classes: Array) -> Array:
    row = (-1, *[1] * (states.ndim - 1))
    cells = states * history["automaton_width"].reshape(row) + classes
    found = history["transitions"][
        history["automaton"].reshape(row), jnp.where(states > 0, cells, 0)
    ]
    return jnp.where(states > 0, found, 0).astype(jnp.int32)


def advance(
    history: Arrays, states: Array, tokens: Int[Array, "batch rows"]
) -> Int[Array, "batch rows"]:
    """Return the state after each token. A negative token leaves its state as it is."""
    classes = jnp.take_along_axis(history["classes"], jnp.maximum(tokens, 0), axis=1)
    return jnp.where(tokens < 0, states, _following(history, states, classes))


def states_after(history: Arrays, paths: Int[Array, "batch rows steps"]) -> Array | None:
    """Follow each path of tokens, which is padded with -1, from its sequence's newest token."""
    if (states := anchor_states(history)) is not None:
        for step in range(paths.shape[-1]):
            states = advance(history, states, paths[..., step])
    return states


def masked(
    history: Arrays,
    logits: Float[Array, "batch _ columns"],
    states: Array | None,
    ids: Array | None = None,
) -> Array:
    """Forbid in each row the tokens that its state does not allow. `ids` is as in `Guide`."""
    if states is None:
        return logits
    classes = history["classes"][:, : logits.shape[-1]]
    if ids is not None:
        classes = jnp.take_along_axis(history["classes"], jnp.atleast_2d(ids), axis=1)
    allowed = _following(history, states[..., None], classes[:, None]) > 0
    return jnp.where(allowed | (states == 0)[..., None], logits, _FORBIDDEN)
