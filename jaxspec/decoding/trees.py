"""Builds the token tree that the target verifies, and finds the accepted path through it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jaxspec.plan import Plan
from jaxspec.protocols import Proposal


class TokenTree(NamedTuple):
    """A draft's proposal, validated and rooted at the anchor, which is node 0.

    Every index is in bounds and every unused node holds token 0, so the tree is safe to run
    whatever the draft proposed.
    """

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]
    """Each node's parent. The anchor is its own parent."""
    depth: Int[Array, "batch nodes"]
    path: Int[Array, "batch nodes path"]
    """The nodes from the anchor down to each node, padded by repeating that node."""
    live: Bool[Array, "batch nodes"]
    """Whether each node can be accepted: it and all its ancestors are used and well formed."""
    malformed: Int[Array, " batch"]
    """How many proposed nodes were dropped because they broke the draft protocol."""


def pick(values: Array, index: Array) -> Array:
    """Gather `values[b, index[b, ...]]` for each sequence `b`."""
    return values[jnp.arange(len(values)).reshape(-1, *[1] * (index.ndim - 1)), index]


def _depths_and_paths(parents: Array, length: int) -> tuple[Array, Array, Array]:
    """Return each node's depth, its path from the anchor, and whether the path exceeds `length`."""
    upward = [jnp.broadcast_to(jnp.arange(parents.shape[1]), parents.shape)]
    for _ in range(length - 1):
        upward.append(pick(parents, upward[-1]))
    ancestors = jnp.stack(upward, axis=-1)
    too_deep = upward[-1] != 0
    depth = (ancestors[..., :-1] != 0).sum(-1)
    steps_up = jnp.maximum(depth[..., None] - jnp.arange(length)[None, None], 0)
    return depth, jnp.take_along_axis(ancestors, steps_up, axis=-1), too_deep


def build_tree(plan: Plan, anchors: Array, proposal: Proposal) -> TokenTree:
    """Join the anchors and a draft's proposal into a `TokenTree`.

    A node is malformed if its token is beyond the vocabulary, if its parent does not precede it, or
    if it is deeper than the plan allows. Such a node is dropped, and its descendants with it.
    """
    plan.check("round.proposals", proposal.tokens)
    tokens = jnp.concatenate([anchors[:, None], proposal.tokens], axis=1)
    length, node = plan.size("path"), np.arange(plan.nodes, dtype=np.int32)
    broken = tokens >= plan.target.vocab_size
    if proposal.parents is None:  # a chain, whose shape is known while tracing
        level = np.minimum(node, length - 1)
        shape = (np.maximum(node - 1, 0), level, np.minimum(level[:, None], node[:length]))
        parents, depth, path = (jnp.broadcast_to(x, (plan.batch, *x.shape)) for x in shape)
        broken |= (node >= length)[None]
    else:
        plan.check("round.proposals", proposal.parents)
        orphan = (proposal.parents < 0) | (proposal.parents >= node[None, 1:])
        parents = jnp.pad(jnp.where(orphan, 0, proposal.parents), ((0, 0), (1, 0)))
        depth, path, too_deep = _depths_and_paths(parents, length)
        broken |= jnp.pad(orphan, ((0, 0), (1, 0))) | too_deep
    plan.check("round.paths", path)
    usable = (tokens >= 0) & ~broken
    live = usable & pick(usable, path).all(-1)
    malformed = (broken & (tokens >= 0)).sum(-1)
    return TokenTree(jnp.where(live, tokens, 0), parents, depth, path, live, malformed)


def accepted_path(
    tree: TokenTree, choices: Int[Array, "batch nodes"]
) -> tuple[Int[Array, "batch path"], Int[Array, " batch"]]:
    """Return the longest path that the target agrees with, and its number of draft tokens.

    `choices` holds the target's next token at each node. A node is accepted if its parent is
    accepted and its token is the target's choice at that parent.
    """
    agrees = (tree.tokens == pick(choices, tree.parents)).at[:, 0].set(True)
    reached = tree.live & pick(agrees, tree.path).all(-1)
    leaf = jnp.where(reached, tree.depth, -1).argmax(-1)
    return pick(tree.path, leaf), pick(tree.depth, leaf)
