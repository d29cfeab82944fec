"""The rejection rule for chains (Leviathan et al., 2023; Chen et al., 2023)."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxspec.decoding.trees import TokenTree
from jaxspec.sampling.filters import likelihoods, normalised
from jaxspec.sampling.sampler import ACCEPT_STREAM, Guide, position_keys


def rejection_choices(
    guide: Guide,
    logits: Float[Array, "batch nodes vocab"],
    draft_logits: Float[Array, "batch proposals vocab"],
    tree: TokenTree,
    first: Int[Array, " batch"],
) -> Int[Array, "batch nodes"]:
    """Each node's next token: its child's with probability `p / q`, else a draw from `p - q`.

    The draft must have drawn its tokens from `draft_logits` with noise of its own.
    """
    sampling = guide.sampling
    assert sampling is not None
    proposed, live = tree.tokens[:, 1:, None], tree.live[:, 1:]
    p, q = (normalised(likelihoods(x, sampling)) for x in (logits[:, :-1], draft_logits))
    keys = position_keys(guide.history["seeds"], first, live.shape[1], ACCEPT_STREAM)
    coins = jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32)))(keys)
    p_proposed, q_proposed = (jnp.take_along_axis(x, proposed, -1)[..., 0] for x in (p, q))
    residual = jnp.maximum(p - q, 0)
    # Where the test cannot apply, an independent draw from p is compared with the child instead.
    tested = live & (sampling.temperature > 0) & (q_proposed > 0)
    redrawn = (tested & (residual.max(-1) > 0))[..., None]
    corrected = jnp.where(redrawn, sampling.temperature * jnp.log(residual), logits[:, :-1])
    choices = guide.choose(jnp.concatenate([corrected, logits[:, -1:]], axis=1), tree.depth)
    accepted = tested & (coins * q_proposed < p_proposed)
    return choices.at[:, :-1].set(jnp.where(accepted, proposed[..., 0], choices[:, :-1]))
