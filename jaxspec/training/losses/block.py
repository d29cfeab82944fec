"""Training DFlash and DSpark: many blocks of one conversation in a single pass."""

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
DFLASH_TERMS = {"cross_entropy": 1.0, "confidence": 1.0}
_DECAY = {8: 4, 10: 5, 16: 7}
"""The published decay of the proposals' weights, by block size."""


class Blocks(NamedTuple):
    anchors: Int[Array, "batch blocks"]
    weights: Float[Array, "batch blocks depth"]


class BlockLoss:
    """An `Objective`. Each block sees the context before its anchor and itself, as in decoding."""

    def __init__(self, kernels: Kernels, draft: BlockDraft, blocks: int) -> None:
        self._kernels, self._blocks, self._depth = kernels, blocks, draft.spec.default_depth
        self._decay = np.interp(draft.config.block_size, list(_DECAY), list(_DECAY.values()))
        self.rows = blocks * self._depth

    def _ahead(self, anchors: Array) -> Int[Array, "batch blocks depth"]:
        """The position of the token before each proposal."""
        return anchors[..., None] + jnp.arange(self._depth)[None, None]

    def weigh(self, answer: Array, anchors: Array) -> Blocks:
        """Later proposals count less, and none counts once the answer has ended."""
        ahead = self._ahead(anchors)
        counted = jnp.cumprod(at(answer, ahead) & at(answer, ahead + 1), axis=-1)
        weights = counted * np.exp(-np.arange(self._depth) / self._decay)[None, None]
        return Blocks(anchors, weights / (weights.sum() + 1e-6))

    def draw(self, key: Array, answer: Array) -> Blocks:
        """Anchors without replacement. A short answer is made up with anchors of no weight."""
        usable = answer & jnp.pad(answer[:, 1:], ((0, 0), (0, 1)))
        order = jnp.argsort(jax.random.uniform(key, answer.shape) + 2 * ~usable, axis=-1)
        return self.weigh(answer, jnp.sort(order[:, : self._blocks]))  # neighbours share reads

    def _factors(
        self, draft: BlockDraft, target: Target, batch: Batch, anchors: Array
    ) -> tuple[Factors, Float[Array, "batch proposals"] | None]:
        """What makes each proposal's logits, and its confidence logit, given the true tokens before it."""
        kernels, size = self._kernels, draft.config.block_size
        time = jnp.arange(batch.tokens.shape[1])
        everywhere = jnp.broadcast_to(time, batch.tokens.shape)
        context = draft.context_kv(kernels, batch.features, everywhere)
        positions = anchors.reshape(-1, 1) + jnp.arange(size)[None]
        shape = (*anchors.shape, size)

        def attend(
            layer: int, queries: Array, new_kv: Array, window: int | None, scale: float
        ) -> Array:
            first, last = (x.reshape(shape) for x in draft.visible(layer, window, positions))
            before = Keys(context[layer], within(first, anchors[..., None] - 1, time))
            own = within(first, last, positions.reshape(*anchors.shape, 1, size))
            return masked_attention(
                queries, scale, before, Keys(unflatten_rows(new_kv, shape), own)
            )

        truth = at(batch.tokens, self._ahead(anchors)).reshape(-1, self._depth)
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
        factors = Factors(
            rows.reshape(*flat, -1), head, codes.reshape(*flat, table.shape[1]), table
        )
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
        factors, confidence = self._factors(draft, target, batch, drawn.anchors)
        ahead, weights = (
            x.reshape(len(x), -1) for x in (self._ahead(drawn.anchors), drawn.weights)
        )
        labels = columns(target, draft.vocabulary, at(batch.tokens, ahead + 1))
        teacher, outside = None, jnp.zeros(ahead.shape)
        if draft.markov is not None or confidence is not None:
            teacher = jax.nn.softmax(target.logits(self._kernels, batch.hidden))
            if (ids := value(draft.vocabulary.token_map)) is not None:
                # The draft gives its missing tokens nothing, so their mass adds to the distance.
                teacher = teacher[..., ids]
                outside = at(1 - teacher.sum(-1), ahead)
            teacher = teacher.astype(factors.rows.dtype)
        cross_entropy, distance = divergences(factors, Truth(labels, teacher, ahead))
        distance += outside
        values = {"cross_entropy": cross_entropy, "distance": distance}
        if confidence is not None:
            overlap = lax.stop_gradient(1 - distance / 2)
            values["confidence"] = jax.nn.softplus(confidence) - overlap * confidence
        shares = DFLASH_TERMS if draft.markov is None else DSPARK_TERMS
        terms = {name: (x * weights).sum() for name, x in values.items() if name in shares}
        return terms | {"loss": jnp.stack([shares[name] * x for name, x in terms.items()]).sum()}

    def guesses(self, draft: BlockDraft, target: Target, batch: Batch) -> Array:
        count, time = batch.tokens.shape

        def guess(anchors: Array) -> Array:
            anchors = jnp.broadcast_to(anchors, (count, self._blocks))
            return best_tokens(draft.vocabulary, self.logits(draft, target, batch, anchors))

        found = lax.map(
            guess, pad_axis(jnp.arange(time), 0, self._blocks).reshape(-1, self._blocks)
        )
        return found.swapaxes(0, 1).reshape(count, -1, self._depth)[:, :time]
