"""The target model of every family: an embedding, a stack of decoder layers and an LM head."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxspec.layers.activations import soft_cap
from jaxspec.layers.cache_groups import CacheGroup
from jaxspec.layers.linear import linear, lookup
from jaxspec.layers.params import Weights, matrix, param, untied_table
from jaxspec.layers.stack import DecoderStack, StackSpec
from jaxspec.protocols import Activations, Taps
from jaxspec.runtime.devices import array_bytes
from jaxspec.specs import TargetSpec
from jaxspec.targets.base import BaseTarget
from jaxspec.targets.checkpoint_meta import CheckpointMeta
from jaxspec.text.tokenizer import Tokenizer
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma
from pallas_kernels.quantised import Matrix

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    stack: StackSpec
    vocab_size: int
    max_context: int
    tied: bool
    stop_ids: tuple[int, ...]
    meta: CheckpointMeta
    context_advice: str = ""
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    """The bound of a soft cap on the logits, which is a scaled tanh."""


class Transformer(BaseTarget):
    """The model that `load_target` returns. `jaxspec.protocols.Target` documents its methods.

    The module holds only weights, and the caller passes in the cache. A tied LM head is stored
    once.
    """

    def __init__(
        self, config: TransformerConfig, weights: Weights, tokenizer: Tokenizer | None = None
    ) -> None:
        stack, dtype = config.stack, weights.dtype
        stack.check_mesh(weights.mesh)  # first, because the embedding's error is less helpful
        table = (config.vocab_size, stack.hidden)
        self.tokenizer, self.meta, self.stop_ids = tokenizer, config.meta, config.stop_ids
        self.logit_cap = config.logit_cap
        self.embed_tokens = param(weights, EMBEDDING, *table, parallel="vocab")
        self.stack = DecoderStack(stack, weights, "model.")
        self.lm_head = (
            untied_table(weights, HEAD, self.embedding)
            if config.tied and not weights.has("lm_head.weight_scale", default=False)
            else matrix(weights, (HEAD, table), parallel="vocab")
        )
        self.spec = TargetSpec(
            vocab_size=config.vocab_size,
            hidden_size=stack.hidden,
            layers=len(stack.layers),
            max_context=config.max_context,
            dtype=dtype,
            cache=stack.arrays("buffers", dtype),
            records=stack.arrays("records", dtype),
            scratch=stack.arrays("scratch", dtype) + stack.experts_scratch,
            attention=stack.widest_attention.attention.shape,
            mesh=weights.mesh,
            pass_bytes=self.stack.pass_bytes + array_bytes(self.head),
            kernel_obstacle=stack.kernel_obstacle(dtype),
            without_kernel=stack.without_kernel,
            packs_chunks=all(spec.paged for spec in stack.arrays("buffers", dtype)),
            context_advice=config.context_advice,
            # The scale is rounded to the model's dtype, as it was when the model was trained.
            embedding_scale=float(jnp.dtype(dtype).type(config.embedding_scale)),
        )

    @property
    def embedding(self) -> Array:
        return self.embed_tokens.get_value()

    @property
    def head(self) -> Matrix:
        return self.embedding if self.lm_head is None else self.lm_head.get_value()

    @property
    def _groups(self) -> tuple[CacheGroup, ...]:
        return self.stack.spec.cache_groups

    def logits(self, kernels: Kernels, hidden: Array) -> Array:
        logits = linear(kernels, hidden, self.head)
        return soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def embed(self, tokens: Array) -> Array:
        """Look up the tokens' embeddings, and apply the model's scale to them."""
        rows, scale = lookup(self.embedding, tokens), self.spec.embedding_scale
        return rows if scale == 1 else no_fma(rows.astype(jnp.float32) * scale)

    def _forward(
        self, kernels: Kernels, tokens: Array, positions: Array, passes: Sequence[Any], taps: Taps
    ) -> Activations:
        return self.stack(kernels, self.embed(tokens), positions, passes, taps)
