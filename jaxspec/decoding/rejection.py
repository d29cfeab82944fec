"""Rejection sampling for a chain of draft tokens (Leviathan et al., 2023; Chen et al., 2023)."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxspec.decoding.trees import TokenTree
from jaxspec.sampling.filters import normalised, relative_probabilities
from jaxspec.sampling.parameters import per_row
from jaxspec.sampling.sampler import ACCEPT_STREAM, Guide, position_keys


def rejection_choices(
    guide: Guide,
    logits: Float[Array, "batch nodes vocab"],
    draft_logits: Float[Array, "batch proposals vocab"],
    tree: TokenTree,
    first: Int[Array, " batch"],
) -> Int[Array, "batch nodes"]:
    """Choose the next token at each node of a chain by rejection sampling.

    With `p` the target's distribution and `q` the draft's, a node's child is accepted with
    probability `min(1, p / q)`. Otherwise the token is drawn from the residual `max(p - q, 0)`. The
    draft must have sampled from `draft_logits` with noise that is independent of the target's.
    `first` is the position of the first draft token.

    The test does not apply at temperature 0, to an unused child, or to a child whose `q` is 0.
    There the choice is an independent draw from `p`, and the child is accepted only if it matches.
    """
    sampling = guide.sampling
    assert sampling is not None
    proposed, live = tree.tokens[:, 1:, None], tree.live[:, 1:]
    p, q = (normalised(relative_probabilities(x, sampling)) for x in (logits[:, :-1], draft_logits))
    keys = position_keys(guide.history["seeds"], first, live.shape[1], ACCEPT_STREAM)
    uniforms = jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32)))(keys)
    p_proposed, q_proposed = (jnp.take_along_axis(x, proposed, -1)[..., 0] for x in (p, q))
    residual = jnp.maximum(p - q, 0)
    tested = live & (per_row(sampling.temperature, live) > 0) & (q_proposed > 0)
    redrawn = (tested & (residual.max(-1) > 0))[..., None]
    corrected = jnp.where(redrawn, sampling.temperature * jnp.log(residual), logits[:, :-1])
    choices = guide.choose(jnp.concatenate([corrected, logits[:, -1:]], axis=1), tree.depth)
    accepted = tested & (uniforms * q_proposed < p_proposed)
    return choices.at[:, :-1].set(jnp.where(accepted, proposed[..., 0], choices[:, :-1]))
