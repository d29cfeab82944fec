"""A trained draft's embedding and LM head, and DSpark's Markov head and confidence head."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxspec.layers.linear import linear, lookup
from jaxspec.layers.params import Weights, matrix, own_head, param, untied_table, value
from jaxspec.protocols import Target
from jaxspec.targets.transformer import HEAD
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import no_fma, ordered_sum, round_to
from pallas_kernels.quantised import Matrix, dequantised

MarkovKind = Literal["vanilla", "gated", "rnn"]


class Vocabulary(nnx.Module):
    """A draft's embedding and LM head. Each is shared with the target unless the draft's differs.

    The LM head may cover a reduced vocabulary of `size` tokens. `token_map` then gives the target's
    token id for each of its rows.
    """

    def __init__(self, weights: Weights, target: Target, size: int) -> None:
        full, hidden = target.spec.vocab_size, target.spec.hidden_size
        self.size = size
        self.own_embedding = untied_table(weights, "embed_tokens.weight", target.embedding)
        reduced = size < full
        self.own_head = (
            matrix(weights, (HEAD, (size, hidden)), parallel="vocab")
            if reduced
            else own_head(weights, HEAD, target.head)
        )
        self.token_map = nnx.Variable(weights.take_token_map(size, full)) if reduced else None

    def embed(self, target: Target, tokens: Array) -> Array:
        table = target.embedding if self.own_embedding is None else self.own_embedding.get_value()
        return lookup(table, tokens)

    def head(self, target: Target) -> Matrix:
        return target.head if self.own_head is None else self.own_head.get_value()


class MarkovHead(nnx.Module):
    """DSpark's low-rank bias on a position's logits, which depends on the token before it.

    The previous token is embedded as a vector of width `rank`, called its code, and `bias` projects
    the code to the vocabulary. The "vanilla" head uses the embedding as it is. The "gated" head
    scales it by a gate that also reads the hidden state. The "rnn" head passes it through a
    recurrent cell, whose state (`memory`) carries the earlier tokens of the path.
    """

    def __init__(
        self, weights: Weights, kind: MarkovKind, rank: int, target: Target, size: int
    ) -> None:
        hidden = target.spec.hidden_size
        self.kind, self.rank = kind, rank
        self.table = param(weights, "markov_head.markov_w1.weight", target.spec.vocab_size, rank)
        self.out = matrix(weights, ("markov_head.markov_w2.weight", (size, rank)))
        name, shape = {
            "vanilla": (None, (0, 0)),
            "gated": ("markov_head.gate_proj", (rank, hidden + rank)),
            "rnn": ("markov_head.joint_proj", (3 * rank, 2 * rank + hidden)),
        }[kind]
        self.mix = matrix(weights, (f"{name}.weight", shape)) if name else None
        self.mix_bias = param(weights, f"{name}.bias", shape[0]) if name else None

    def code(
        self,
        kernels: Kernels,
        hidden: Float[Array, "*rows hidden"],
        previous: Int[Array, "*rows"],
        memory: Float[Array, "*rows rank"] | None,
    ) -> tuple[Float[Array, "*rows rank"], Float[Array, "*rows rank"] | None]:
        """Return the input of `bias` and the next memory. Only the "rnn" head has a memory."""
        code = lookup(self.table[...], previous)
        if self.mix is not None:
            inputs = [hidden, code]
            if memory is not None:
                inputs = [round_to(memory, code.dtype), code, hidden]
            x = jnp.concatenate(inputs, axis=-1)
            mixed = linear(kernels, x, self.mix.get_value(), value(self.mix_bias))
            if memory is None:
                code = jax.nn.sigmoid(mixed) * code.astype(jnp.float32)
            else:
                gate, candidate, out = jnp.split(mixed, 3, axis=-1)
                keep = jax.nn.sigmoid(gate)
                memory = no_fma(keep * memory) + no_fma((1 - keep) * jnp.tanh(candidate))
                code = jnp.tanh(out)
        return round_to(code, hidden.dtype), memory

    def bias(
        self, kernels: Kernels, code: Float[Array, "*rows rank"]
    ) -> Float[Array, "*rows size"]:
        return linear(kernels, code, self.out.get_value())

    def first_memory(self, batch: int) -> Float[Array, "batch rank"] | None:
        return jnp.zeros((batch, self.rank), jnp.float32) if self.kind == "rnn" else None

    def codes_along(
        self,
        kernels: Kernels,
        hidden: Float[Array, "batch depth hidden"],
        previous: Int[Array, "batch depth"],
    ) -> Float[Array, "batch depth rank"]:
        """Compute `code` at every position of chains whose tokens are known, as in training."""
        memory, codes = self.first_memory(len(hidden)), []
        if memory is None:
            return self.code(kernels, hidden, previous, None)[0]
        for level in range(previous.shape[1]):
            code, memory = self.code(kernels, hidden[:, level], previous[:, level], memory)
            codes.append(code)
        return jnp.stack(codes, axis=1)


class ConfidenceHead(nnx.Module):
    """Predicts, as a logit, whether a proposed token is accepted if those before it are."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.weight = matrix(weights, ("confidence_head.proj.weight", (1, width)))
        self.bias = param(weights, "confidence_head.proj.bias", 1)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows"]:
        weight = jnp.broadcast_to(dequantised(self.weight.get_value())[0], x.shape).astype(
            jnp.float32
        )
        return ordered_sum(x.astype(jnp.float32) * weight) + self.bias[...][0].astype(jnp.float32)
