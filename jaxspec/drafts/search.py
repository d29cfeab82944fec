"""One search, level by level and in static shapes, builds every draft's chain or tree.

A node's score is the log-probability of its path. Each level gives every node of the frontier its
`topk` best children, and the best of those form the next frontier; the tree is the best nodes of all.
With a frontier of `topk` this is EAGLE-2's dynamic tree (Li et al., 2024). With a frontier as large as
the tree, no path that could enter it is dropped, so it is the best-first tree of DDTree.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.decoding.trees import pick
from jaxspec.plan import Plan
from jaxspec.protocols import Context, Proposal
from jaxspec.runtime import devices
from pallas_kernels.batch_invariant import pad_axis

_MAX_PAIRS = 2**22
"""Up to here, a GPU compares every pair of candidates sooner than it sorts them."""


class Frontier(NamedTuple):
    """The nodes at depth `level` that are to get children. At level 0, each is the anchor."""

    level: Int[Array, ""]
    tokens: Int[Array, "batch frontier"]
    ancestor_slots: Int[Array, "batch frontier depth"]
    """The tree scratch of each ancestor, root first, then the node's own, repeated to the end."""
    memory: Any
    """What each node inherits from its parent: arrays of shape `[batch, frontier, ...]`."""


class Children(NamedTuple):
    logits: Float[Array, "batch rows columns"]
    """A row for each node of the frontier, or one that serves them all."""
    ids: Int[Array, "*batch columns"] | None = None
    """The target's id for each column, unless it is the column's index."""
    memory: Any = None
    shared: Float[Array, "batch columns"] | None = None
    """A term of every row that is not yet in `logits`, so that a kernel can add it as it reads."""

    def summed(self) -> "Children":
        if self.shared is None:
            return self
        return self._replace(logits=self.shared[:, None] + self.logits, shared=None)


class Grown(NamedTuple):
    proposal: Proposal
    scratch: Any
    slots: Int[Array, "batch nodes"]
    """The tree scratch of each node that has children."""


Expand = Callable[[Frontier, Any], tuple[Children, Any]]
"""Takes a frontier and the draft's scratch, and returns the children's logits and the scratch."""


def best_first(scores: Float[Array, "batch candidates"], count: int) -> Int[Array, "batch count"]:
    """Ties go to the earlier candidate, so a parent always comes before its children."""
    scores = jnp.where(scores > -jnp.inf, scores, -jnp.inf)  # NaN too
    if scores.size * scores.shape[1] > _MAX_PAIRS:
        return jnp.argsort(-scores, axis=-1, stable=True)[:, :count]
    place = jnp.arange(scores.shape[1])[None, None]
    own, other = scores[:, :, None], scores[:, None]
    rank = jnp.where(place < place.swapaxes(1, 2), other >= own, other > own).sum(-1)
    return jnp.where(rank[:, None] == jnp.arange(count)[None, :, None], place, 0).sum(-1)


def _target_ids(ids: Array | None, columns: Array) -> Array:
    if ids is None:
        return columns
    return ids[columns] if ids.ndim == 1 else pick(ids, columns)


def _over_vocabulary(plan: Plan, logits: Array, ids: Array | None) -> Array:
    if ids is None:
        return pad_axis(logits, -1, plan.target.vocab_size, -jnp.inf)
    nothing = jnp.full((plan.batch, plan.target.vocab_size), -jnp.inf, jnp.float32)
    return nothing.at[jnp.arange(plan.batch)[:, None], jnp.atleast_2d(ids)].set(logits)


def _row_major(x: Array) -> Array:
    """Keep a loop's order, levels first, from spreading to the target's logits.

    XLA's GPU compiler would put a transpose into their ordered sum. Its autotuner then tries that
    sum in Triton, which for a large batch compiles for many minutes.
    """
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _expandable(plan: Plan, level: int) -> int:
    """How many of a level's best nodes can have a child in the tree.

    A child enters only after its parent, the better nodes of that level, and all their ancestors.
    """

    def needed(rank: int) -> int:
        return 1 + sum(-(-rank // plan.topk**up) for up in range(level))

    ranks = range(1, plan.size("frontier") + 1)
    return max(1, bisect.bisect_right(ranks, plan.proposals, key=needed))


def grow(
    plan: Plan,
    context: Context,
    expand: Expand,
    memory: Any = None,
    scratch: Any = None,
    filtered: bool = False,
) -> Grown:
    """Build the plan's tree under the target's noise.

    `memory` is the anchor's, as arrays of shape `[batch, ...]`. With `filtered`, top-k and the like
    apply to the draft too, which pays where a level costs far more than the filters.
    """
    assert plan.draft is not None
    batch, width, topk, guide = plan.batch, plan.size("frontier"), plan.topk, context.guide
    stride, place = plan.size("draft_rows"), jnp.arange(width)[None]

    def broadcast(x: Array) -> Array:
        return jnp.broadcast_to(x[:, None], (batch, width, *x.shape[1:]))

    def widened(x: Array) -> Array:
        """The last row stands in for the nodes that were not expanded."""
        return jnp.concatenate([x, broadcast(x[:, -1])[:, x.shape[1] :]], axis=1)

    def one_level(
        carry: tuple[Any, ...], level: Array, live: int
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        tokens, ancestor_slots, memory, scores, names, scratch = carry
        own = jnp.broadcast_to(level * stride + place, tokens.shape)
        ancestor_slots = jnp.where(
            jnp.arange(plan.depth)[None, None] < level, ancestor_slots, own[..., None]
        )
        nodes = jax.tree.map(lambda x: x[:, :live], (tokens, ancestor_slots, memory))
        children, scratch = expand(Frontier(level, *nodes), scratch)
        if topk == 1 or guide.sampling is not None:
            children = children.summed()
        logits = guide.adjust(children.logits, level, children.ids)
        logits = guide.filter(logits) if filtered else logits
        noisy = guide.perturb(logits, level, children.ids)
        if topk == 1:
            tokens = _target_ids(children.ids, noisy.argmax(-1))
            drawn_from = _over_vocabulary(plan, logits[:, 0], children.ids)
            carry = (tokens, ancestor_slots, children.memory, scores, names, scratch)
            return carry, (tokens[:, 0], drawn_from)

        found = plan.kernels.topk_logprobs(
            noisy.reshape(-1, noisy.shape[-1]), children.shared, k=topk
        )
        logprobs, columns = (widened(x.reshape(batch, -1, topk)) for x in found)
        scores = (scores[..., None] + jnp.minimum(logprobs, 0)).reshape(batch, -1)
        tokens = _target_ids(children.ids, columns).reshape(batch, -1)
        memory = jax.tree.map(widened, children.memory)
        best = best_first(scores, width)
        inherited = jax.tree.map(lambda x: pick(x, best // topk), (ancestor_slots, memory))
        named = 1 + level * width * topk + best
        carry = (pick(tokens, best), *inherited, pick(scores, best), named, scratch)
        return carry, (tokens, scores, names)

    # A node's name is 0 for the anchor, and else its place among all candidates plus one.
    zeros = jnp.zeros((batch, width), jnp.int32)
    scores = jnp.where(zeros + place == 0, jnp.float32(0), -jnp.inf)
    ancestor_slots = jnp.zeros((batch, width, plan.depth), jnp.int32)
    carry = (
        broadcast(context.anchors),
        ancestor_slots,
        jax.tree.map(broadcast, memory),
        scores,
        zeros,
        scratch,
    )
    # The first levels of a wide tree have few nodes, and the best come first.
    narrow: list[tuple[Any, ...]] = []
    while not plan.draft.stepwise and (live := topk ** len(narrow)) < _expandable(
        plan, len(narrow)
    ):
        carry, candidates = one_level(carry, jnp.int32(len(narrow)), live)
        narrow.append(jax.tree.map(lambda x: x[None], candidates))
    # A block draft's levels are a few short kernels each, which a GPU runs best without a loop.
    unroll = not plan.draft.stepwise and not devices.on_cpu()
    others = jnp.arange(len(narrow), plan.depth)
    live = width if plan.draft.stepwise else _expandable(plan, len(narrow))
    full_level = functools.partial(one_level, live=live)
    (*_, scratch), stacked = lax.scan(full_level, carry, others, unroll=unroll)
    levels = [jnp.concatenate(x).swapaxes(0, 1) for x in zip(*narrow, stacked, strict=True)]
    if topk == 1:
        if plan.draft.stepwise and not devices.on_cpu():
            levels = [_row_major(x) for x in levels]
        slots = jnp.minimum(jnp.arange(plan.nodes), plan.depth - 1) * stride
        proposal = Proposal(levels[0], logits=levels[1])
        return Grown(proposal, scratch, jnp.broadcast_to(slots, (batch, plan.nodes)))
    proposal, slots = _select(plan, *(x.reshape(batch, -1) for x in levels))
    return Grown(proposal, scratch, slots)


def _select(plan: Plan, tokens: Array, scores: Array, expanded: Array) -> tuple[Proposal, Array]:
    """Keep the best candidates, in the order of their making. `expanded` names each frontier."""
    plan.check("round.candidates", scores)
    selected = jnp.sort(best_first(scores, plan.proposals), axis=-1)
    names = jnp.pad(selected + 1, ((0, 0), (1, 0)))
    parents = (pick(expanded, selected // plan.topk)[..., None] == names[:, None]).argmax(-1)
    tokens = jnp.where(pick(scores, selected) > -jnp.inf, pick(tokens, selected), -1)
    place = (names[..., None] == expanded[:, None]).argmax(-1)
    level, row = jnp.divmod(place, plan.size("frontier"))
    return Proposal(tokens, parents), level * plan.size("draft_rows") + row
