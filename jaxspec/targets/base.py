"""The part of a target that does not depend on its architecture."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxspec.layers.cache_groups import CacheGroup
from jaxspec.protocols import Activations, Chunk, Earlier, Nodes, Taps
from jaxspec.specs import Arrays
from jaxspec.text.hugging_face import as_tokenizer
from jaxspec.text.tokenizer import Tokenizer
from pallas_kernels import Kernels


class BaseTarget(nnx.Module):
    """Derives `read`, `prefill`, `verify` and `commit` of a `Target` from one forward pass.

    `tokenizer` can be set to a Hugging Face tokenizer.
    """

    stop_ids: tuple[int, ...]

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = None if tokenizer is None else as_tokenizer(tokenizer)

    @property
    def _groups(self) -> tuple[CacheGroup, ...]:
        raise NotImplementedError

    def _forward(
        self, kernels: Kernels, tokens: Array, positions: Array, passes: Sequence[Any], taps: Taps
    ) -> Activations:
        """Run the model. `passes` has one callable for each of `_groups` (see `LayerCache`)."""
        raise NotImplementedError

    def read(self, kernels: Kernels, tokens: Array, taps: Taps = (), start: int = 0) -> Activations:
        """As in `Target`. The sequences begin at position `start`, with nothing before them."""
        positions = jnp.broadcast_to(jnp.arange(start, start + tokens.shape[1]), tokens.shape)
        passes = [group.cache.training_pass(kernels, tokens.shape) for group in self._groups]
        return self._forward(kernels, tokens, positions, passes, taps)

    def prefill(
        self, kernels: Kernels, cache: Arrays, chunk: Chunk, taps: Taps = ()
    ) -> tuple[Activations, Arrays]:
        passes = [g.cache.prefill_pass(kernels, g.own(cache), chunk) for g in self._groups]
        out, written = self._run(kernels, chunk, passes, taps)
        return out, cache | written

    def verify(
        self,
        kernels: Kernels,
        cache: Arrays,
        nodes: Nodes,
        taps: Taps = (),
        earlier: Earlier = None,
    ) -> tuple[Activations, Arrays]:
        passes = []
        for group in self._groups:
            own_earlier = earlier and (group.own(earlier[0]), earlier[1])
            passes.append(group.cache.verify_pass(kernels, group.own(cache), nodes, own_earlier))
        return self._run(kernels, nodes, passes, taps)

    def _run(
        self, kernels: Kernels, rows: Chunk | Nodes, passes: Sequence[Any], taps: Taps
    ) -> tuple[Activations, Arrays]:
        """Run the model, and merge every group's results: the new cache, or a verify's records."""
        out = self._forward(kernels, rows.tokens, rows.positions, passes, taps)
        results: Arrays = {}
        for group, cache_pass in zip(self._groups, passes, strict=True):
            results |= group.prefixed(cache_pass.results())
        return out, results

    def commit(self, kernels: Kernels, cache: Arrays, records: Arrays, *accepted: Array) -> Arrays:
        new: Arrays = {}
        for g in self._groups:
            new |= g.prefixed(g.cache.commit(kernels, g.own(cache), g.own(records), *accepted))
        return cache | new
