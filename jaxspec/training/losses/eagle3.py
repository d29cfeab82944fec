"""The loss of EAGLE-3, which unrolls a chain from every position of a conversation at once."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxspec.drafts.eagle3 import Eagle3Draft
from jaxspec.layers.linear import unflatten_rows
from jaxspec.layers.params import value
from jaxspec.layers.training_attention import Keys, masked_attention, within
from jaxspec.layers.tree_attention import first_visible
from jaxspec.plan import MAX_DEPTH
from jaxspec.protocols import Target
from jaxspec.training.losses.common import Batch, best_tokens, columns
from pallas_kernels import Kernels

STEP_DECAY = 0.8
"""Step `s` of the chain, from 0, has the weight `STEP_DECAY ** s` in the loss."""


def _shift_left(x: Array, steps: int) -> Array:
    """Shift `x` left by `steps` along the time axis, and fill the end with zeros."""
    widths = [(0, 0), (0, steps)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, widths)[:, steps:]


class Eagle3Loss:
    """The `Objective` of EAGLE-3, which unrolls the draft for `steps` steps.

    Every position is an anchor. At step `s`, index `p` of the time axis belongs to the chain from
    anchor `p`, and stands for position `p + s` of the conversation.
    """

    def __init__(self, kernels: Kernels, steps: int, length: int) -> None:
        self._kernels, self._steps = kernels, steps
        self.rows = steps * length

    def draw(self, key: Array, answer: Array) -> Float[Array, "batch time steps"]:
        """The loss weight of each anchor and step. Nothing is sampled, so `key` is unused."""
        counted = jnp.stack([_shift_left(answer, step + 1) for step in range(self._steps)], axis=-1)
        counted = counted.at[:, 0].set(False)  # no hidden state precedes position 0
        return counted * (STEP_DECAY ** np.arange(self._steps) / answer.size)[None, None]

    def logits(
        self, draft: Eagle3Draft, target: Target, batch: Batch, steps: int | None = None
    ) -> Iterator[Float[Array, "batch time draft_vocab"]]:
        """Yield each step's logits, with teacher forcing.

        A step attends to the keys of step 0 before its anchor, and to those of its own chain.
        """
        kernels, shape = self._kernels, batch.tokens.shape
        anchors = jnp.broadcast_to(jnp.arange(shape[1]), shape)
        fused = draft.fuse(kernels, target, batch.features)
        states = jnp.pad(fused, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        spec, entries = draft.layer.spec.attention, []
        for step in range(steps or self._steps):
            tokens, positions = _shift_left(batch.tokens, step), anchors + step
            rows = draft.project(kernels, target, tokens, states, positions)
            entries.append(unflatten_rows(rows.qkv.new_kv, shape))
            first = first_visible(positions, spec.window, oldest=1)[..., None]
            context = Keys(entries[0], within(first, anchors[..., None] - 1, anchors[0]))
            chain = anchors[..., None, None] + jnp.arange(step + 1)
            own = Keys(jnp.stack(entries, axis=-2), within(first, positions[..., None], chain))
            attended = masked_attention(rows.qkv.queries, spec.scale, context, own)
            logits, _, states, _ = draft.finish(kernels, target, rows, attended)
            states = unflatten_rows(states, shape)
            yield unflatten_rows(logits, shape)

    def losses(
        self, draft: Eagle3Draft, target: Target, batch: Batch, drawn: Array
    ) -> dict[str, Array]:
        """Compute the cross-entropy with the target's distribution, summed over the steps.

        A position is left out if the target's top token is outside the draft's vocabulary.
        """
        teacher = target.logits(self._kernels, batch.hidden)
        ids = value(draft.vocabulary.token_map)
        known = columns(target, draft.vocabulary, teacher.argmax(-1)) >= 0
        p = jax.nn.softmax(teacher if ids is None else teacher[..., ids]) * known[..., None]
        terms = [
            -((_shift_left(p, step) * jax.nn.log_softmax(logits)).sum(-1) * drawn[..., step]).sum()
            for step, logits in enumerate(self.logits(draft, target, batch))
        ]
        return {"loss": jnp.stack(terms).sum()}

    def guesses(self, draft: Eagle3Draft, target: Target, batch: Batch) -> Array:
        steps = self.logits(draft, target, batch, min(draft.spec.default_depth, MAX_DEPTH))
        return jnp.stack([best_tokens(draft.vocabulary, logits) for logits in steps], axis=-1)
