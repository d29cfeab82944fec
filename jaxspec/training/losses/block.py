"""The loss of DFlash and DSpark, which trains many blocks of a conversation in one pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.drafts.block import BlockDraft
from jaxspec.layers.linear import unflatten_rows
from jaxspec.layers.params import value
from jaxspec.layers.training_attention import Keys, masked_attention, within
from jaxspec.protocols import Target
from jaxspec.training.losses.common import Batch, at, best_tokens, columns
from jaxspec.training.losses.distillation import Factors, Truth, divergences
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import pad_axis
from pallas_kernels.quantised import take_rows

DSPARK_TERMS = {"cross_entropy": 0.1, "distance": 0.9, "confidence": 1.0}
"""The coefficient of each term in the loss."""
DFLASH_TERMS = {"cross_entropy": 1.0, "confidence": 1.0}
_DECAY = {8: 4, 10: 5, 16: 7}
"""The published decay constant by block size. Proposal `k`, from 0, weighs `exp(-k / decay)`."""


class Blocks(NamedTuple):
    """The blocks of one step: each anchor's position, and each proposal's weight in the loss."""

    anchors: Int[Array, "batch blocks"]
    weights: Float[Array, "batch blocks depth"]


class BlockLoss:
    """The `Objective` of a block draft, which runs `blocks` blocks in each conversation.

    As in decoding, a block attends to the context before its anchor and to itself.
    """

    def __init__(self, kernels: Kernels, draft: BlockDraft, blocks: int) -> None:
        self._kernels, self._blocks, self._depth = kernels, blocks, draft.spec.default_depth
        self._decay = np.interp(draft.config.block_size, list(_DECAY), list(_DECAY.values()))
        self.rows = blocks * self._depth

    def _previous_positions(self, anchors: Array) -> Int[Array, "batch blocks depth"]:
        """The position of the token before each proposal."""
        return anchors[..., None] + jnp.arange(self._depth)[None, None]

    def weigh(self, answer: Array, anchors: Array) -> Blocks:
        """Compute the loss weights of the proposals that follow these anchors.

        The weights decay with depth, are zero outside the answer, and sum to 1 over the batch.
        """
        previous = self._previous_positions(anchors)
        counted = jnp.cumprod(at(answer, previous) & at(answer, previous + 1), axis=-1)
        weights = counted * np.exp(-np.arange(self._depth) / self._decay)[None, None]
        return Blocks(anchors, weights / (weights.sum() + 1e-6))

    def draw(self, key: Array, answer: Array) -> Blocks:
        """Sample anchors from each answer without replacement, and compute their weights.

        An answer with too few positions is padded with anchors of zero weight. The anchors are
        sorted, so that neighbouring blocks read the same memory.
        """
        usable = answer & jnp.pad(answer[:, 1:], ((0, 0), (0, 1)))
        order = jnp.argsort(jax.random.uniform(key, answer.shape) + 2 * ~usable, axis=-1)
        return self.weigh(answer, jnp.sort(order[:, : self._blocks]))

    def _factors(
        self, draft: BlockDraft, target: Target, batch: Batch, anchors: Array
    ) -> tuple[Factors, Float[Array, "batch proposals"] | None]:
        """Run the draft on the blocks at `anchors`, with teacher forcing.

        Returns the factors of each proposal's logits, and its confidence logit if the draft has a
        confidence head.
        """
        kernels, size = self._kernels, draft.config.block_size
        time = jnp.arange(batch.tokens.shape[1])
        context_positions = jnp.broadcast_to(time, batch.tokens.shape)
        context = draft.context_kv(kernels, batch.features, context_positions)
        positions = anchors.reshape(-1, 1) + jnp.arange(size)[None]
        shape = (*anchors.shape, size)

        def attend(
            layer: int, queries: Array, new_kv: Array, window: int | None, scale: float
        ) -> Array:
            first, last = (x.reshape(shape) for x in draft.visible(layer, window, positions))
            before = Keys(context[layer], within(first, anchors[..., None] - 1, time))
            block_mask = within(first, last, positions.reshape(*anchors.shape, 1, size))
            block = Keys(unflatten_rows(new_kv, shape), block_mask)
            return masked_attention(queries, scale, before, block)

        truth = at(batch.tokens, self._previous_positions(anchors)).reshape(-1, self._depth)
        hidden = draft.run_blocks(kernels, target, truth[:, 0], positions, attend)
        rows = draft.proposing_rows(self._depth, hidden)
        head = draft.vocabulary.head(target)
        if not isinstance(head, Array):
            head = take_rows(head, jnp.arange(draft.vocabulary.size), rows.dtype)
        codes, table = rows[..., :0], head[:, :0]
        if draft.markov is not None:
            codes = draft.markov.codes_along(kernels, rows, truth)
            table = draft.markov.out[...].astype(rows.dtype)
        flat = (len(anchors), anchors.shape[1] * self._depth)
        rank = table.shape[1]
        factors = Factors(rows.reshape(*flat, -1), head, codes.reshape(*flat, rank), table)
        if draft.confidence is None:
            return factors, None
        return factors, draft.confidence_logits(rows, truth).reshape(flat)

    def logits(
        self, draft: BlockDraft, target: Target, batch: Batch, anchors: Array
    ) -> Float[Array, "batch blocks depth draft_vocab"]:
        logits = self._factors(draft, target, batch, anchors)[0].logits()
        return logits.reshape(*anchors.shape, self._depth, -1)

    def losses(
        self, draft: BlockDraft, target: Target, batch: Batch, drawn: Blocks
    ) -> dict[str, Array]:
        """Compute the weighted sum of each loss term, and their combination under `"loss"`.

        The terms are the cross-entropy with the true token, the L1 distance to the target's
        distribution, and the confidence head's binary cross-entropy. The label of the last is the
        overlap of the two distributions, which is the probability of acceptance.
        """
        factors, confidence = self._factors(draft, target, batch, drawn.anchors)
        previous = self._previous_positions(drawn.anchors).reshape(len(drawn.anchors), -1)
        weights = drawn.weights.reshape(len(drawn.weights), -1)
        labels = columns(target, draft.vocabulary, at(batch.tokens, previous + 1))
        teacher, outside = None, jnp.zeros(previous.shape)
        if draft.markov is not None or confidence is not None:
            teacher = jax.nn.softmax(target.logits(self._kernels, batch.hidden))
            if (ids := value(draft.vocabulary.token_map)) is not None:
                # The target's probability outside the draft's vocabulary adds to the distance.
                teacher = teacher[..., ids]
                outside = at(1 - teacher.sum(-1), previous)
            teacher = teacher.astype(factors.rows.dtype)
        cross_entropy, distance = divergences(factors, Truth(labels, teacher, previous))
        distance += outside
        values = {"cross_entropy": cross_entropy, "distance": distance}
        if confidence is not None:
            overlap = lax.stop_gradient(1 - distance / 2)
            values["confidence"] = jax.nn.softplus(confidence) - overlap * confidence
        coefficients = DFLASH_TERMS if draft.markov is None else DSPARK_TERMS
        terms = {name: (x * weights).sum() for name, x in values.items() if name in coefficients}
        loss = jnp.stack([coefficients[name] * x for name, x in terms.items()]).sum()
        return terms | {"loss": loss}

    def guesses(self, draft: BlockDraft, target: Target, batch: Batch) -> Array:
        """The draft's greedy chain from every position, computed `blocks` anchors at a time."""
        count, time = batch.tokens.shape

        def guess(anchors: Array) -> Array:
            anchors = jnp.broadcast_to(anchors, (count, self._blocks))
            return best_tokens(draft.vocabulary, self.logits(draft, target, batch, anchors))

        anchor_groups = pad_axis(jnp.arange(time), 0, self._blocks).reshape(-1, self._blocks)
        chains = lax.map(guess, anchor_groups)
        return chains.swapaxes(0, 1).reshape(count, -1, self._depth)[:, :time]
