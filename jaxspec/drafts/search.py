"""The tree search that turns a draft's logits into a chain or a tree of proposed tokens.

The search is a beam search that remembers every candidate it has seen. A draft supplies one
function, `expand`, which returns the next-token logits of some nodes. `grow` does the rest:

1. The *frontier* (the beam) starts as the anchor alone, which is the root of the tree.
2. `expand` gives logits for the frontier, and each node's top-k tokens become *candidates*. A
   candidate's *score* is the log-probability of its whole path: its parent's score plus its own
   log-probability.
3. The highest-scoring candidates of this level form the next frontier. Steps 2 and 3 run
   `plan.depth` times, once for each level.
4. The `plan.proposals` highest-scoring candidates of all levels together form the tree.

Step 4 always gives a connected tree. A child never scores above its parent and ties go to the
earlier candidate, so a child is only selected if its parent is.

Here is an example with `depth=2`, `topk=2` and 4 proposals. It shows probabilities, not their logs:

    anchor -+- A 0.6 -+- C 0.6 * 0.7 = 0.42
            |         +- D 0.6 * 0.2 = 0.12
            +- B 0.3 -+- E 0.3 * 0.5 = 0.15
                      +- F 0.3 * 0.3 = 0.09

The top four are A, C, B and E. They keep the order in which they were created, so the proposal has
the tokens `[A, B, C, E]` and the parents `[0, 0, 1, 2]`, where node 0 is the anchor.

The plan sets the frontier's width. A stepwise draft runs its model on every frontier node, and has
a width of `topk`. That gives EAGLE-2's dynamic tree (Li et al., 2024). A block draft expands nodes
cheaply, and its frontier is wide enough never to drop a path that could enter the tree. That gives
DDTree's best-first tree. With `topk=1` the result is a chain: each level takes the argmax, and
nothing is scored or selected.

Every shape is static, so the frontier always has its full width. A row that holds no real node has
the score `-inf`, which its children inherit. A node can be referred to in three ways:

- Its *candidate id* is 0 for the anchor, and otherwise 1 plus its index in the flattened
  `[depth, frontier, topk]` array of all candidates. The search uses ids to find parents.
- Its *scratch slot* is `level * draft_rows + row`, where `row` is its index in the frontier. A
  stepwise draft stores the node's keys and values there, for its descendants to attend to.
- Its *node index* is its place in the final tree. Only this one appears in the `Proposal`.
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
from jaxspec.protocols import Context, Proposal, TracedProposal
from jaxspec.runtime import devices
from jaxspec.sampling import automata
from jaxspec.sampling.sampler import log_probabilities
from pallas_kernels.batch_invariant import pad_axis

_MAX_PAIRS = 2**22
"""Up to this many pairs, a GPU ranks candidates faster by comparing all pairs than by sorting."""


class Frontier(NamedTuple):
    """The input of `expand`: the nodes at depth `level` whose children are wanted, highest first.

    At level 0, every row is a copy of the anchor.
    """

    level: Int[Array, ""]
    tokens: Int[Array, "batch frontier"]
    ancestor_slots: Int[Array, "batch frontier depth"]
    """The scratch slot of each ancestor, root first, then the node's own, repeated to the end."""
    memory: Any
    """The `Children.memory` of each node's parent: a pytree of `[batch, frontier, ...]` arrays."""


class Children(NamedTuple):
    """The output of `expand`: the next-token logits of the frontier's nodes."""

    logits: Float[Array, "... columns"]
    """`[batch, rows, columns]`: a row for each node of the frontier, or one for all of them."""
    ids: Int[Array, "*batch columns"] | None = None
    """The target's token id for each column, or None if a column's index is its token id."""
    memory: Any = None
    """The state that each node passes to its children, such as EAGLE-3's hidden state."""
    shared: Float[Array, "batch columns"] | None = None
    """A term to add to every row of `logits`, kept apart so the top-k kernel can fuse the add."""

    def summed(self) -> "Children":
        """Return the same children, with `shared` added into `logits`."""
        if self.shared is None:
            return self
        return self._replace(logits=self.shared[:, None] + self.logits, shared=None)


class SearchResult(NamedTuple):
    """The result of the search: the proposal, and the draft's scratch after the last level."""

    proposal: Proposal
    scratch: Any
    slots: Int[Array, "batch nodes"]
    """The scratch slot of each node of the tree. It is only valid for nodes that were expanded."""


Expand = Callable[[Frontier, Any], tuple[Children, Any]]
"""A draft's step function, which maps `(frontier, scratch)` to `(children, scratch)`.

The scratch is any pytree that the draft carries from level to level, such as the keys and values of
the nodes so far. The search never looks inside it. Memory, by contrast, belongs to one node, and
the search routes it from each parent to its children.
"""


def best_first(scores: Float[Array, "batch candidates"], count: int) -> Int[Array, "batch count"]:
    """Return the indices of the `count` highest scores, in descending order of score.

    Ties go to the earlier candidate, so a parent always comes before its children. A NaN counts as
    `-inf`. For small inputs no sort runs: a candidate's rank is the number of others that beat it.
    """
    scores = jnp.where(scores > -jnp.inf, scores, -jnp.inf)  # the comparison is false for NaN
    if scores.size * scores.shape[1] > _MAX_PAIRS:
        return jnp.argsort(-scores, axis=-1, stable=True)[:, :count]
    index = jnp.arange(scores.shape[1])[None, None]
    own, other = scores[:, :, None], scores[:, None]
    rank = jnp.where(index < index.swapaxes(1, 2), other >= own, other > own).sum(-1)
    return jnp.where(rank[:, None] == jnp.arange(count)[None, :, None], index, 0).sum(-1)


def _target_ids(ids: Array | None, columns: Array) -> Array:
    """Convert column indices of the draft's logits to the target's token ids."""
    if ids is None:
        return columns
    return ids[columns] if ids.ndim == 1 else pick(ids, columns)


def _over_vocabulary(plan: Plan, logits: Array, ids: Array | None) -> Array:
    """Scatter logits into the target's vocabulary, with `-inf` for tokens that have no column."""
    if ids is None:
        return pad_axis(logits, -1, plan.target.vocab_size, -jnp.inf)
    masked = jnp.full((plan.batch, plan.target.vocab_size), -jnp.inf, jnp.float32)
    return masked.at[jnp.arange(plan.batch)[:, None], jnp.atleast_2d(ids)].set(logits)


def _row_major(x: Array) -> Array:
    """Force a row-major layout, so that the scan's level-major one cannot spread to other arrays.

    Otherwise XLA's GPU compiler gives that layout to the target's logits, and fuses a transpose
    into their batch-invariant sum. Its autotuner then tries that sum in Triton, which takes many
    minutes to compile for a large batch.
    """
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _expandable(plan: Plan, level: int) -> int:
    """Return how many of the top frontier nodes at `level` could have a child in the final tree.

    A child of the node ranked `rank` (from 1) is only selected after that node, the nodes ranked
    above it, and all their ancestors. Those are fewest when they share as many ancestors as they
    can: `ceil(rank / topk**up)` nodes at `up` levels above. If they and the child exceed
    `plan.proposals`, expanding the node is wasted work. The result never grows with `level`.
    """

    def nodes_needed(rank: int) -> int:
        return 1 + sum(-(-rank // plan.topk**up) for up in range(level))

    ranks = range(1, plan.size("frontier") + 1)
    return max(1, bisect.bisect_right(ranks, plan.proposals, key=nodes_needed))


def grow(
    plan: Plan,
    context: Context,
    expand: Expand,
    memory: Any = None,
    scratch: Any = None,
    filtered: bool = False,
) -> SearchResult:
    """Run the search that this module's docstring describes, and return the plan's chain or tree.

    The draft's logits get the target's penalties, constraint and sampling noise from `context.guide`
    before they are ranked, so that the draft tends to pick the token that the target will pick.

    A block draft saves work by expanding only the top rows of each frontier. Level `n` has at most
    `topk**n` real nodes, so the first levels run one by one with that many rows. The remaining
    levels run in one `lax.scan`, with as many rows as `_expandable` allows. A stepwise draft runs
    every level in the scan, at the full width.

    Args:
        plan: Gives the tree's depth, `topk` and number of proposals, and the frontier's width.
        context: Gives the anchors and the guide.
        expand: The draft's step function.
        memory: The anchor's `Frontier.memory`, as a pytree of `[batch, ...]` arrays.
        scratch: The scratch for the first call of `expand`.
        filtered: Whether the sampler's top-k, top-p and min-p also apply to the draft. That pays
            off when a level costs far more than the filters do.
    """
    assert plan.draft is not None
    batch, width, topk, guide = plan.batch, plan.size("frontier"), plan.topk, context.guide
    stride, row = plan.size("draft_rows"), jnp.arange(width)[None]

    def broadcast(x: Array) -> Array:
        return jnp.broadcast_to(x[:, None], (batch, width, *x.shape[1:]))

    def widened(x: Array) -> Array:
        """Pad `x` to the frontier's width by repeating its last row.

        Either a single row applies to every node, or the missing rows belong to nodes that were
        not expanded because none of their children could enter the tree.
        """
        return jnp.concatenate([x, broadcast(x[:, -1])[:, x.shape[1] :]], axis=1)

    def follow(
        states: Array | None, tokens: Array, values: Array, forbidden: float
    ) -> tuple[Any, Array]:
        """Return the constraint's state after each candidate, and mark the forbidden ones in `values`."""
        if states is None:
            return None, values
        before = jnp.repeat(states, topk, axis=1)
        after = automata.advance(guide.history, before, tokens)
        return after, jnp.where((before > 0) & (after == 0), forbidden, values)

    def one_level(
        carry: tuple[Any, ...], level: Array, live: int
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Expand the top `live` rows of the frontier in `carry`, and return the next frontier.

        The second result is the level's output. For a tree, that is the candidates' tokens and
        scores, and the candidate ids of the frontier. For a chain, it is the chosen token and the
        logits that it was drawn from, which the rejection rule needs. Both end with the draft's own
        log-probabilities if the plan is traced.
        """
        tokens, ancestor_slots, memory, scores, node_ids, states, scratch = carry
        own_slot = jnp.broadcast_to(level * stride + row, tokens.shape)
        is_ancestor = jnp.arange(plan.depth)[None, None] < level
        ancestor_slots = jnp.where(is_ancestor, ancestor_slots, own_slot[..., None])
        nodes = jax.tree.map(lambda x: x[:, :live], (tokens, ancestor_slots, memory))
        children, scratch = expand(Frontier(level, *nodes), scratch)
        if topk == 1 or guide.sampling is not None:
            children = children.summed()
        logits = guide.adjust(children.logits, level, children.ids)
        if states is not None:
            logits = automata.masked(guide.history, logits, states[:, :live], children.ids)
        logits = guide.filter(logits) if filtered else logits
        noisy = guide.perturb(logits, level, children.ids)
        if topk == 1:
            columns = noisy.argmax(-1)
            tokens = _target_ids(children.ids, columns)
            states, proposed = follow(states, tokens, tokens, -1)
            drawn_from = _over_vocabulary(plan, logits[:, 0], children.ids)
            carry = (tokens, ancestor_slots, children.memory, scores, node_ids, states, scratch)
            own = [log_probabilities(children.logits[:, 0], columns)] if plan.trace else []
            return carry, (proposed[:, 0], drawn_from, *own)

        flat_logits = noisy.reshape(-1, noisy.shape[-1])
        top = plan.kernels.topk_logprobs(flat_logits, children.shared, k=topk)
        logprobs, columns = (x.reshape(batch, -1, topk) for x in top)
        own = [widened(log_probabilities(children.summed().logits, columns))] if plan.trace else []
        logprobs, columns = widened(logprobs), widened(columns)
        # The clamp guarantees that no child scores above its parent.
        scores = (scores[..., None] + jnp.minimum(logprobs, 0)).reshape(batch, -1)
        tokens = _target_ids(children.ids, columns).reshape(batch, -1)
        states, scores = follow(states, tokens, scores, -jnp.inf)
        memory = jax.tree.map(widened, children.memory)
        kept = best_first(scores, width)  # candidate `c` is a child of frontier row `c // topk`
        inherited = jax.tree.map(lambda x: pick(x, kept // topk), (ancestor_slots, memory))
        next_ids = 1 + level * width * topk + kept
        states = None if states is None else pick(states, kept)
        carry = (pick(tokens, kept), *inherited, pick(scores, kept), next_ids, states, scratch)
        return carry, (tokens, scores, node_ids, *own)

    # Every row of the first frontier holds the anchor, but only row 0 has a finite score.
    node_ids = jnp.zeros((batch, width), jnp.int32)
    scores = jnp.where(node_ids + row == 0, jnp.float32(0), -jnp.inf)
    ancestor_slots = jnp.zeros((batch, width, plan.depth), jnp.int32)
    anchors, memory = broadcast(context.anchors), jax.tree.map(broadcast, memory)
    states = jax.tree.map(widened, automata.anchor_states(guide.history))
    carry = (anchors, ancestor_slots, memory, scores, node_ids, states, scratch)
    stepwise = plan.draft.stepwise
    narrow: list[tuple[Any, ...]] = []  # the outputs of the first levels, which have few nodes
    while not stepwise and (live := topk ** len(narrow)) < _expandable(plan, len(narrow)):
        carry, candidates = one_level(carry, jnp.int32(len(narrow)), live)
        narrow.append(jax.tree.map(lambda x: x[None], candidates))
    # A block draft's level is only a few short kernels, which a GPU runs faster without a loop.
    unroll = not stepwise and not devices.on_cpu()
    later_levels = jnp.arange(len(narrow), plan.depth)
    live = width if stepwise else _expandable(plan, len(narrow))
    full_level = functools.partial(one_level, live=live)
    (*_, scratch), stacked = lax.scan(full_level, carry, later_levels, unroll=unroll)
    levels = [jnp.concatenate(x).swapaxes(0, 1) for x in zip(*narrow, stacked, strict=True)]
    if topk == 1:
        if stepwise and not devices.on_cpu():
            levels = [_row_major(x) for x in levels]
        slots = jnp.minimum(jnp.arange(plan.nodes), plan.depth - 1) * stride
        own = levels[2][..., 0] if plan.trace else None
        proposal = TracedProposal.of(Proposal(levels[0], logits=levels[1]), own)
        return SearchResult(proposal, scratch, jnp.broadcast_to(slots, (batch, plan.nodes)))
    proposal, slots = _select(plan, *(x.reshape(batch, -1) for x in levels))
    return SearchResult(proposal, scratch, slots)


def _select(
    plan: Plan, tokens: Array, scores: Array, expanded: Array, own: Array | None = None
) -> tuple[Proposal, Array]:
    """Build the tree from the highest-scoring candidates, and return it with its scratch slots.

    `tokens`, `scores` and `own` list all candidates as a flattened `[depth, frontier, topk]` array.
    `expanded` lists the candidate id of every frontier node as a flattened `[depth, frontier]`
    array, so the parent of candidate `c` has the id `expanded[c // topk]`.

    The selected candidates keep the order in which they were created, which puts parents before
    their children. One whose score is `-inf` gets the token -1, which marks an unused node.
    """
    plan.check("round.candidates", scores)
    selected = jnp.sort(best_first(scores, plan.proposals), axis=-1)
    node_ids = jnp.pad(selected + 1, ((0, 0), (1, 0)))  # the anchor comes first, with id 0
    parents = (pick(expanded, selected // plan.topk)[..., None] == node_ids[:, None]).argmax(-1)
    tokens = jnp.where(pick(scores, selected) > -jnp.inf, pick(tokens, selected), -1)
    frontier_index = (node_ids[..., None] == expanded[:, None]).argmax(-1)
    level, row = jnp.divmod(frontier_index, plan.size("frontier"))
    own = None if own is None else pick(own, selected)
    return TracedProposal.of(Proposal(tokens, parents), own), level * plan.size("draft_rows") + row
