"""The compiled training programs: the target's forward pass, the update and the evaluation.

On a mesh, the target's pass is sharded as in decoding. The draft is purely data-parallel: each
device runs some of the conversations through its own replica, and the gradients are all-reduced.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxspec.display.tables import format_bytes
from jaxspec.drafts.block import BlockDraft
from jaxspec.errors import PlanError
from jaxspec.layers.params import named_tensors, with_tensors
from jaxspec.parallel.collectives import tensor_parallel, with_local_shards
from jaxspec.parallel.mesh import (
    BATCH_SHARDED,
    DATA,
    MODEL,
    REPLICATED,
    axis_size,
    replicate,
    shard_map_on,
)
from jaxspec.parallel.weights import device_bytes, partition_specs
from jaxspec.protocols import Activations, Target
from jaxspec.runtime import devices
from jaxspec.runtime.program import Layout, Program
from jaxspec.specs import Arrays
from jaxspec.training.data.corpus import Texts
from jaxspec.training.init import Trainable
from jaxspec.training.losses.block import BlockLoss
from jaxspec.training.losses.common import Batch
from jaxspec.training.losses.eagle3 import Eagle3Loss
from jaxspec.training.optimisers import TrainState, make_optimiser
from jaxspec.training.recipe import Recipe
from pallas_kernels import Kernels
from pallas_kernels.mixed_precision import mixed_precision

Objective = BlockLoss | Eagle3Loss
"""A draft's training pass and loss. An objective holds no weights, and has these members:

- `rows` is the number of rows of logits that one conversation needs.
- `draw` picks the positions to train on in one step. Their weights are normalised over the whole
  batch, so that the losses of microbatches add up.
- `losses` returns the `"loss"` to minimise, and its terms.
- `guesses` returns the greedy chain from each position, for the held-out accepted length.
"""

FROZEN = ("embed_tokens.weight", "lm_head.weight")
_ALL_DEVICES = PartitionSpec((DATA, MODEL))
"""Shards the batch axis over both axes of the mesh."""


def initial_state(optimiser: str, draft: Trainable) -> TrainState:
    """Make float32 master copies of the trainable weights, and a new optimiser state."""
    tensors = {name: x for name, x in named_tensors(draft) if name not in FROZEN}
    weights = {name: jnp.array(x, jnp.float32) for name, x in tensors.items()}  # copied, to donate
    return TrainState(weights, make_optimiser(optimiser).init(weights))


def with_weights(draft: Trainable, weights: Arrays) -> Trainable:
    """Return the draft with these master weights cast to its dtype, as it would be exported."""
    return with_tensors(draft, {name: x.astype(draft.fc.dtype) for name, x in weights.items()})


def objective_for(draft: Trainable, recipe: Recipe) -> Objective:
    kernels = mixed_precision(draft.fc.dtype.name)
    if isinstance(draft, BlockDraft):
        return BlockLoss(kernels, draft, min(recipe.anchors, recipe.length))
    return Eagle3Loss(kernels, recipe.unroll, recipe.length)


def _microbatches(size: int, arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), arrays)


def _map_microbatches(size: int, function: Callable[[Any], Any], arrays: Any) -> Any:
    """Apply `function` to microbatches of `size` in turn, and concatenate the results."""
    results = lax.map(function, _microbatches(size, arrays))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def _data_parallel(target: Target, function: Callable[..., Any], outputs: PartitionSpec) -> Any:
    """Wrap `function(replicated, conversations)` to shard the conversations over all devices.

    `replicated` may include the target. Only those of its weights that the draft uses are
    all-gathered.
    """
    mesh = target.spec.mesh
    inputs = (REPLICATED, _ALL_DEVICES)
    return function if mesh is None else shard_map_on(mesh, function, inputs, outputs)


def count_rounds(texts: Texts, guesses: np.ndarray) -> tuple[int, int]:
    """Replay speculative decoding of greedy answers, given the draft's chain from each position.

    Returns the number of tokens after each answer's first, and the rounds needed to decode them.
    """
    tokens = rounds = 0
    for text, answer, chains in zip(*texts, guesses, strict=True):
        anchor, *later = np.flatnonzero(answer)
        tokens, last = tokens + len(later), anchor + len(later)
        while anchor < last:
            truth = text[anchor + 1 : last + 1][: chains.shape[-1]]
            anchor += 1 + np.cumprod(chains[anchor, : len(truth)] == truth).sum()
            rounds += 1
    return tokens, rounds


def per_device_batch(target: Target, recipe: Recipe) -> int:
    """The number of conversations in a batch that each device trains on."""
    count = 1 if target.spec.mesh is None else target.spec.mesh.size
    if recipe.batch % count:
        raise PlanError(
            f"The mesh's {count} devices do not divide the recipe's batch={recipe.batch}. Pass a "
            f"multiple of {count}."
        )
    return recipe.batch // count


def _microbatch_size(target: Target, draft: Trainable, recipe: Recipe, rows: int) -> int:
    """Choose how many conversations run at once, to bound the logits and the attention scores.

    The result divides each device's part of the batch.
    """
    heads = sum(layer.attention.heads for layer in draft.config.stack.layers)
    widest = max(target.spec.vocab_size, heads * recipe.length)
    most = (2**26 if devices.on_cpu() else 2**29) // (max(rows, recipe.length) * widest)
    per_device = per_device_batch(target, recipe)
    return max(n for n in range(1, max(most, 1) + 1)[:per_device] if per_device % n == 0)


def check_memory(target: Target, draft: Trainable, recipe: Recipe) -> None:
    """Refuse a recipe whose largest arrays do not fit in device memory.

    The estimate is a lower bound, so a recipe that passes may still run out of memory.
    """
    rows, limit = objective_for(draft, recipe).rows, devices.memory_bytes()
    width = (len(draft.spec.taps) + 1) * target.spec.hidden_size * draft.fc.dtype.itemsize
    # Each weight has a float32 copy, two moments, a gradient and its sum over the batch.
    state = 20 * sum(x.size for x in jax.tree.leaves(draft))
    read = recipe.batch // axis_size(target.spec.mesh, DATA)
    features, logits = 2 * read * recipe.length * width, 8 * rows * draft.vocabulary.size
    needs = {
        "the training state (lower layers, intermediate_size or markov_rank)": state,
        "two batches of features (lower batch or length)": features,
        "a conversation's logits (lower length, anchors, unroll or vocab_size)": logits,
    }
    if (total := device_bytes((target, draft)) + sum(needs.values())) > limit:
        name, largest = max(needs.items(), key=lambda need: need[1])
        raise PlanError(
            f"Training does not fit in {format_bytes(limit)} of device memory. It needs at least "
            f"{format_bytes(total)}, with {format_bytes(largest)} for {name}."
        )


class Learner:
    """The compiled programs that train one draft.

    Each program takes `recipe.batch` conversations, and runs them in microbatches. The constructor
    starts compiling them in the background. It needs only the draft's shapes, so `draft` may be
    abstract.
    """

    def __init__(self, target: Target, draft: Trainable, recipe: Recipe) -> None:
        self._objective: Any = objective_for(draft, recipe)
        self._size = _microbatch_size(target, draft, recipe, self._objective.rows)
        self._taps, self._optimiser = draft.spec.taps, make_optimiser(recipe.optimiser)
        self._mesh = mesh = target.spec.mesh
        self._target, self._batch = jax.tree.leaves(replicate(mesh, target)), recipe.batch

        def program(function: Any, arguments: Any, result: PartitionSpec, *donate: int) -> Program:
            specs = [BATCH_SHARDED if isinstance(x, Batch) else REPLICATED for x in arguments]
            layout = None if mesh is None else Layout(mesh, specs, result)
            return Program(function, target, *arguments, donate=donate, layout=layout)

        texts = Texts(*(np.zeros((recipe.batch, recipe.length), t) for t in (np.int32, bool)))
        self._read = program(self._run_target, [texts], BATCH_SHARDED)
        state = jax.eval_shape(functools.partial(initial_state, recipe.optimiser), draft)
        batch, scalars = self._read.outputs, (np.uint32(0), np.int32(0), np.float32(0))
        self._update = program(self._step, [draft, state, batch, scalars], REPLICATED, 1)
        self._guess = program(self._guesses, [draft, state.weights, batch], REPLICATED)

    def _run_target(self, target: Target, texts: Texts) -> Batch:
        kernels, mesh = mixed_precision(target.spec.dtype), target.spec.mesh

        def read(kernels: Kernels, target: Target, tokens: Any) -> Activations:
            def read_microbatch(microbatch: Array) -> Activations:
                return with_local_shards(target).read(kernels, microbatch, self._taps)

            return _map_microbatches(self._size, read_microbatch, tokens)

        run = functools.partial(read, kernels if mesh is None else tensor_parallel(kernels))
        if mesh is not None:
            run = shard_map_on(mesh, run, (partition_specs(target), BATCH_SHARDED), BATCH_SHARDED)
        out = run(target, texts.tokens)
        return Batch(jnp.asarray(texts.tokens), jnp.asarray(texts.answer), *out)

    def _step(
        self, target: Target, draft: Trainable, state: TrainState, batch: Batch, scalars: Any
    ) -> tuple[TrainState, Arrays]:
        """Accumulate the gradient over microbatches and devices, and apply one update."""
        (seed, step, rate), objective = scalars, self._objective
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)

        def differentiate(replicated: tuple[Target, Trainable, Arrays], conversations: Any) -> Any:
            target, draft, weights = replicated

            def loss(weights: Arrays, microbatch: Any) -> tuple[Array, Arrays]:
                terms = objective.losses(with_tensors(draft, weights), target, *microbatch)
                return terms["loss"], terms

            def accumulate(total: Arrays, microbatch: Any) -> tuple[Arrays, Arrays]:
                gradient, terms = jax.grad(loss, has_aux=True)(weights, microbatch)
                return jax.tree.map(jnp.add, total, gradient), terms

            microbatches = _microbatches(self._size, conversations)
            sums = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, weights), microbatches)
            return sums if target.spec.mesh is None else lax.psum(sums, (DATA, MODEL))

        gradient, terms = _data_parallel(target, differentiate, REPLICATED)(
            (target, draft, state.weights), (batch, objective.draw(key, batch.answer))
        )
        steps, moments = self._optimiser.update(gradient, state.optimiser, state.weights)
        weights = jax.tree.map(lambda x, change: x - rate * change, state.weights, steps)
        norm = jnp.sqrt(sum(jnp.sum(x * x) for x in gradient.values()))
        return TrainState(weights, moments), jax.tree.map(jnp.sum, terms) | {"gradient_norm": norm}

    def _guesses(self, target: Target, draft: Trainable, weights: Arrays, batch: Batch) -> Array:
        def guess(models: tuple[Trainable, Target], batch: Batch) -> Array:
            guess_microbatch = functools.partial(self._objective.guesses, *models)
            return _map_microbatches(self._size, guess_microbatch, batch)

        sharded_guess = _data_parallel(target, guess, _ALL_DEVICES)
        return sharded_guess((with_weights(draft, weights), target), batch)

    def to_device(self, arrays: Any) -> Any:
        """Put a draft and its training state on the device, or replicate them over the mesh."""
        return jax.device_put(arrays) if self._mesh is None else replicate(self._mesh, arrays)

    def read(self, texts: Texts) -> Batch:
        """Run the target over a batch of conversations, to get its hidden states."""
        return self._read(self._target, texts)

    def update(
        self, draft: Trainable, state: TrainState, batch: Batch, seed: int, step: int, rate: float
    ) -> tuple[TrainState, Arrays]:
        """Take one optimiser step. `state` is donated.

        Returns the new state, and the loss terms and the gradient norm from before the step.
        """
        scalars = np.uint32(seed), np.int32(step), np.float32(rate)
        return self._update(self._target, draft, state, batch, scalars)

    def accepted_length(self, draft: Trainable, weights: Arrays, held_out: Texts) -> float:
        """Measure the accepted length of greedy decoding with a full-depth chain.

        The result comes from the training pass over the held-out texts, so nothing is decoded.
        """
        tokens = rounds = 0
        for start in range(0, len(held_out.tokens), self._batch):
            texts = Texts(*(x[start : start + self._batch] for x in held_out))
            filled = Texts(*(np.resize(x, (self._batch, x.shape[1])) for x in texts))
            guesses = np.asarray(self._guess(self._target, draft, weights, self.read(filled)))
            counted = count_rounds(texts, guesses[: len(texts.tokens)])
            tokens, rounds = tokens + counted[0], rounds + counted[1]
        return tokens / rounds if rounds else 1.0
