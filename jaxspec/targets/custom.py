"""`CustomTarget`, which makes a target of a Flax model that is built from `jaxspec.nn`."""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxspec.errors import PlanError, check_token_ids, whole_number
from jaxspec.layers.cache_groups import CacheGroup, group_caches
from jaxspec.layers.kv_cache import KVCache
from jaxspec.layers.linear import flatten_rows, linear, unflatten_rows
from jaxspec.nn import Embed, ForwardPass, Linear
from jaxspec.nn.arithmetic import invariant
from jaxspec.nn.forward_pass import Attend
from jaxspec.plan import MAX_CONTEXT
from jaxspec.protocols import Activations, Taps
from jaxspec.runtime.devices import array_bytes
from jaxspec.specs import AttentionShape, BufferSpec, TargetSpec
from jaxspec.targets.base import BaseTarget
from jaxspec.text.tokenizer import Tokenizer
from pallas_kernels import XLA, Kernels
from pallas_kernels.backend import attention_obstacle, model_obstacle
from pallas_kernels.batch_invariant import round_to
from pallas_kernels.mixed_precision import mixed_precision

_TRACED_ROWS = 7
_OTHER_CALLS = (
    "The model's calls of attention differ from those it made when the CustomTarget was created. "
    "Make the same calls in every pass, and create a new CustomTarget after changing the model."
)


class CustomTarget(BaseTarget):
    """A target made of your own Flax model, for use wherever `load_target`'s result is.

    The constructor traces the model once, to find its layers and the shape of its KV cache. Run
    `check_target` on the result, to test that the model keeps the promise of equal bits.

    Args:
        model: An `nnx.Module` on one device, with these three members.

            - `embed` is the `nn.Embed` of the tokens. Its dtype becomes that of the KV cache.
            - `head` is the LM head, an `nn.Linear`. It is None if the head is tied to `embed`.
            - `__call__(tokens, run)` takes `int32[rows]` and an `nn.ForwardPass`. It returns the LM
              head's input, and a list of the hidden states before the first layer and after each
              layer. All of these have the shape `[rows, hidden]`.
        max_context: The most positions that the model supports.
        tokenizer: A tokenizer from transformers, with its chat template, or a
            `tokenizers.Tokenizer`. Without one, prompts must be token ids.
        stop_ids: The tokens that end a sequence. The default is the tokenizer's `eos_token`, if any.

    Raises:
        PlanError: The model or an argument is not of this form.

    Example:
        >>> target = CustomTarget(Gpt2(weights), max_context=1024, tokenizer=tokenizer)
    """

    def __init__(
        self,
        model: Any,
        *,
        max_context: int,
        tokenizer: Any = None,
        stop_ids: Iterable[int] | None = None,
    ) -> None:
        _check_model(model)
        self.model: Any = model
        self.tokenizer = tokenizer
        max_context = whole_number("max_context", max_context, 1, MAX_CONTEXT)
        (vocab, hidden), dtype = self.embedding.shape, self.embedding.dtype.name
        self.stop_ids = _checked_stop_ids(stop_ids, self.tokenizer, vocab)
        layers, caches, shapes = _trace(model, max_context, dtype)
        self._caches = tuple(caches)

        def arrays(kind: str) -> tuple[BufferSpec, ...]:
            return tuple(
                spec._replace(name=prefix + spec.name)
                for cache, members, prefix in self._groups
                for spec in getattr(cache, kind)(len(members), dtype)
            )

        unread = 0 if self.model.head is None else array_bytes(self.embedding)
        self.spec = TargetSpec(
            vocab_size=vocab,
            hidden_size=hidden,
            layers=layers,
            max_context=max_context,
            dtype=dtype,
            cache=arrays("buffers"),
            records=arrays("records"),
            attention=max(shapes, key=math.prod),
            pass_bytes=array_bytes(model) - unread,
            kernel_obstacle=_kernel_obstacle(model, shapes),
        )

    @property
    def embedding(self) -> Array:
        return self.model.embed.weight.get_value()

    @property
    def head(self) -> Array:
        return self.embedding if self.model.head is None else self.model.head.weight.get_value()

    @property
    def _groups(self) -> tuple[CacheGroup, ...]:
        return group_caches(self._caches)

    def __call__(self, tokens: ArrayLike) -> Array:
        """Return the float32 logits `[batch, time, vocab]` of token ids `[batch, time]`.

        This uses no KV cache and is differentiable, so it serves to train the model or to compare
        it with a reference. It is not batch-invariant.
        """
        ids, limit = jnp.asarray(tokens), self.spec.max_context
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer) or ids.shape[1] > limit:
            raise PlanError(
                f"tokens is {ids.dtype}{list(ids.shape)}. Pass whole numbers of shape [batch, time], "
                f"with a time of at most {limit}."
            )
        kernels = mixed_precision(self.spec.dtype)
        return self.logits(kernels, self.read(kernels, ids).hidden)

    def logits(self, kernels: Kernels, hidden: Array) -> Array:
        if self.model.head is None:
            return invariant(linear)(kernels, hidden, self.embedding)
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(jnp.float32)
        run = self._pass(kernels, jnp.zeros(len(rows), jnp.int32), _refuse_attention)
        return self.model.head(rows, run).reshape(*hidden.shape[:-1], -1)

    def _pass(self, kernels: Kernels, positions: Array, attend: Attend) -> ForwardPass:
        return ForwardPass(kernels, positions, self.spec.max_context, self.spec.dtype, attend)

    def _forward(
        self, kernels: Kernels, tokens: Array, positions: Array, passes: Sequence[Any], taps: Taps
    ) -> Activations:
        pending = {
            index: functools.partial(cache_pass, rank)
            for group, cache_pass in zip(self._groups, passes, strict=True)
            for rank, index in enumerate(group.layers)
        }

        def attend(cache: KVCache, queries: Array, new_kv: Array, scale: float) -> Array:
            if not pending or cache != self._caches[index := min(pending)]:
                raise PlanError(_OTHER_CALLS)
            return pending.pop(index)(queries, new_kv, cache.window, scale)

        run = self._pass(kernels, flatten_rows(kernels, positions, positions.ndim), attend)
        hidden, states = self.model(flatten_rows(kernels, tokens, tokens.ndim), run)
        if pending:
            raise PlanError(_OTHER_CALLS)
        hidden, *tapped = (
            round_to(x, self.spec.dtype) for x in (hidden, *(states[t] for t in taps))
        )
        features = jnp.concatenate(tapped, axis=-1) if taps else hidden[:, :0]
        return Activations(*(unflatten_rows(x, tokens.shape) for x in (hidden, features)))

    def fingerprint(self) -> str:
        """Hash each array's place, shape and last row, which is enough to tell fine-tunes apart."""
        digest = hashlib.sha256()
        for path, x in jax.tree.leaves_with_path(self.model):
            row = np.asarray(x[-1:] if x.ndim else x).astype("<f4")
            digest.update(f"{jax.tree_util.keystr(path)}{x.shape}".encode() + row.tobytes())
        return digest.hexdigest()


def _refuse_attention(*_: object) -> Array:
    raise PlanError("The LM head called attention. Move that call into the model's __call__.")


def _check_model(model: Any) -> None:
    if not issubclass(type(model), nnx.Module) or not callable(model):
        raise PlanError(
            f"model={model!r:.60} is not usable. Pass an instance of a flax.nnx.Module with a method "
            "__call__(tokens, run). Flax Linen is not supported."
        )
    name = type(model).__name__
    if not isinstance(getattr(model, "embed", None), Embed):
        raise PlanError(f"{name}.embed is no jaxspec.nn.Embed. Store the tokens' Embed there.")
    if not isinstance(getattr(model, "head", ...), Linear | None):
        raise PlanError(
            f"{name}.head is no jaxspec.nn.Linear. Store the LM head there, or None if it is tied to "
            "the embedding."
        )
    tables = [f"{x.weight.dtype}{list(x.weight.shape)}" for x in (model.embed, model.head) if x]
    if tables[0] != tables[-1]:
        raise PlanError(
            f"{name}.embed is {tables[0]}, and {name}.head is {tables[1]}. Give both the same dtype "
            "and the shape [vocab, hidden]."
        )
    for path, x in jax.tree.leaves_with_path(model):
        place = name + jax.tree_util.keystr(path).removesuffix(".value")
        if not hasattr(x, "shape"):
            raise PlanError(
                f"{place} holds {x!r:.60} as data. Store an array, or a plain attribute."
            )
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise PlanError(
                f"{place} is a random key, and a target's forward pass must be deterministic. Remove "
                "the model's nnx.Rngs, and create any nnx.Dropout without one."
            )
        is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        if is_concrete and len(x.devices()) > 1:
            raise PlanError(
                f"{place} is on {len(x.devices())} devices, and a CustomTarget does not run on a "
                "mesh. Move the model to one device with jax.device_put."
            )


def _checked_stop_ids(given: Any, tokenizer: Tokenizer | None, vocab: int) -> tuple[int, ...]:
    if given is None:
        given = () if tokenizer is None or tokenizer.end_id is None else (tokenizer.end_id,)
    if not isinstance(given, Iterable):
        raise PlanError(f"stop_ids={given!r} is not a list. Pass a list of token ids.")
    ids = given.tolist() if hasattr(given, "tolist") else list(given)
    check_token_ids("stop_ids", ids, vocab)
    return tuple(map(int, ids))


def _trace(
    model: Any, max_context: int, dtype: str
) -> tuple[int, list[KVCache], list[AttentionShape]]:
    """Find the model's number of layers, and the cache and the heads of each call of attention."""
    caches, shapes, name = list[KVCache](), list[AttentionShape](), type(model).__name__

    def attend(cache: KVCache, queries: Array, new_kv: Array, scale: float) -> Array:
        caches.append(cache)
        shapes.append(AttentionShape(cache.kv_heads, queries.shape[2], cache.head_dim))
        return jnp.zeros((_TRACED_ROWS, math.prod(shapes[-1])), dtype)

    def forward(model: Any, rows: Array) -> Any:
        return model(rows, ForwardPass(XLA, rows, max_context, dtype, attend))

    out = jax.eval_shape(forward, model, jax.ShapeDtypeStruct((_TRACED_ROWS,), jnp.int32))
    hidden, states = out if isinstance(out, tuple | list) and len(out) == 2 else (None, None)
    if not isinstance(states, tuple | list) or len(states) < 2:
        raise PlanError(
            f"{name}.__call__ must return a pair: the LM head's input, and a list of the hidden "
            "states before the first layer and after each layer."
        )
    wanted = (_TRACED_ROWS, model.embed.weight.shape[1])
    results = {"the LM head's input": hidden} | {
        f"hidden state {i}": x for i, x in enumerate(states)
    }
    for what, x in results.items():
        if (shape := getattr(x, "shape", ())) != wanted:
            raise PlanError(
                f"For {_TRACED_ROWS} tokens, {name}.__call__ returned {what} with the shape "
                f"{list(shape)}. Return {list(wanted)}, which is [rows, hidden]."
            )
    if not caches:
        raise PlanError(
            f"{name} never calls run.attention, so no token sees those before it. Call it in each "
            "layer. Recurrent and convolutional layers are not supported."
        )
    return len(states) - 1, caches, shapes


def _kernel_obstacle(model: Any, shapes: Sequence[AttentionShape]) -> str | None:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Linear))
    matrices = [model.embed, *(node for node in nodes if isinstance(node, Linear))]
    obstacles = [model_obstacle(x.weight.dtype, model.embed.weight.shape[1]) for x in matrices]
    obstacles += [attention_obstacle(x.head_dim, x.group) for x in shapes]
    return next(filter(None, obstacles), None)
