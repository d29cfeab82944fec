"""`Engine`: a paged KV cache and a running batch that outlive a call."""

import contextlib
import functools
import math
import reprlib
import secrets
import threading
import weakref
from collections import abc
from typing import Any, Self

import numpy as np

from jaxspec.constraints.constraint import Constraint
from jaxspec.decoding.inputs import MAX_SEED
from jaxspec.engine.calls import by_prompt, completions_of, warn_if_malformed
from jaxspec.engine.completion import Completion
from jaxspec.engine.handle import Mailbox, RequestHandle
from jaxspec.engine.models import Models
from jaxspec.engine.plans import (
    PoolOptions,
    device_memory,
    engine_rounds,
    paged_plan,
    scoring_round,
    with_extras,
)
from jaxspec.engine.request import Request, context_limit, prompt_ids
from jaxspec.engine.runner import Runner, Variant
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.scoring import Continuation, read_scores, scoring_settings
from jaxspec.engine.sequence import Sequence, Settings, Update
from jaxspec.engine.streaming import Piece, PieceReader
from jaxspec.engine.worker import Worker
from jaxspec.errors import EngineError, PlanError, whole_number
from jaxspec.loading.updates import updated_target
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.parallel.multihost import on_leader
from jaxspec.plan import Plan, Tree, check_model_types, make_plan
from jaxspec.protocols import Draft, Target
from jaxspec.runtime import devices
from jaxspec.runtime.backends import has_equal_bits, warn_if_inexact
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.records import Prompt
from pallas_kernels import Kernels

DEFAULT_BATCH, CPU_BATCH = 32, 4
MIN_SNAPSHOTS = 8


def _check_one_prompt(prompt: object) -> None:
    is_texts = isinstance(prompt, list | tuple) and any(isinstance(x, str) for x in prompt[:1])
    if is_texts or isinstance(prompt, bytes | int | None):
        raise PlanError(
            f"prompt={reprlib.repr(prompt)} is not one prompt. Pass a string, a list of chat messages or "
            "a list of token ids. For several prompts, call engine.generate, or submit each."
        )


class Engine:
    """Serves requests that come and go, from one paged KV cache that reuses their prefixes.

    A request's tokens and log-probabilities are those of plain decoding alone, whatever else the engine
    does. Every method may be called from any thread. The constructor compiles what can serve any load,
    and faster programs for lighter loads follow in the background.

    Args:
        target: The model from `load_target`.
        draft: The draft from `load_draft`, or None for plain decoding.
        tree: The shape of each round's proposal. By default, the engine chooses it for the present load.
        batch: The most sequences that run at once. The default is 32 for each data-parallel replica, or
            4 on a CPU.
        max_context: The most tokens in a prompt and its output together. The default is the models' limit.
        cache_tokens: The tokens that the KV cache holds, over all sequences. The default is what the
            device has room for, up to `batch * max_context`.
        backend: The kernels to use, as in `make_plan`.
        max_queue: How many unfinished sequences `submit` accepts beyond `batch`. For more, it raises
            `EngineError`.

    Example:
        >>> with Engine(target, draft=draft, max_context=4096) as engine:
        ...     print(engine.submit("Why is the sky blue?", max_new_tokens=64).result().text)
    """

    def __init__(
        self,
        target: Target,
        *,
        draft: Draft | None = None,
        tree: Tree | None = None,
        batch: int | None = None,
        max_context: int | None = None,
        cache_tokens: int | None = None,
        backend: str | Kernels = "auto",
        max_queue: int = 16384,
    ) -> None:
        check_model_types(target, draft)
        self._target, self._draft, mesh = target, draft, target.spec.mesh
        self._max_queue: int | None = whole_number("max_queue", max_queue, 0)
        self._on_several_hosts = mesh is not None and mesh.is_multi_process
        if self._on_several_hosts:  # the processes would not agree on a refusal
            self._max_queue = None
        if batch is None:
            batch = axis_size(mesh, DATA) * (CPU_BATCH if devices.on_cpu() else DEFAULT_BATCH)
        context = context_limit(target, draft)[0] if max_context is None else max_context
        sizes: dict[str, Any] = {"batch": batch, "max_context": context, "memory_limit": math.inf}
        dense = make_plan(target, draft, tree, backend=backend, **sizes)
        tokens = (
            None if cache_tokens is None else whole_number("cache_tokens", cache_tokens, 1, 2**31)
        )
        snapshots = max(dense.local.batch, MIN_SNAPSHOTS)
        options = PoolOptions(
            sampled=True,
            any_tree=True,
            large_snapshots=snapshots,
            cache_tokens=tokens,
            constraints=dense.batch,
        )
        self._plan = paged_plan(dense, options, *device_memory(dense))
        warn_if_inexact(backend, target.spec)
        self._lock, self._update_lock = threading.Lock(), threading.Lock()
        self._random = np.random.default_rng(on_leader(mesh, lambda: secrets.randbits(63)))

        rounds = engine_rounds(self._plan, tree is None and has_equal_bits(dense.kernels), "shared")
        self._rounds = {
            "shared": rounds,
            "rejection": engine_rounds(self._plan, tree is None, "rejection"),
        }
        variants = [Variant(*shape) for shape in (*rounds, scoring_round(self._plan))]
        runner = Runner(self._plan, Models(target, draft))
        runner.compile(variants[0])
        runner.allocate()
        self._worker = Worker(Scheduler(runner, variants, interactive=True))
        weakref.finalize(self, self._worker.stop)
        self._worker.compiler.add(variants[1:])

    @property
    def plan(self) -> Plan:
        """The plan of a round with every slot busy. Printing it shows the pool and every other buffer."""
        return self._plan

    def __repr__(self) -> str:
        plan, draft = self._plan, None if self._draft is None else self._draft.spec.name
        return f"<Engine with draft={draft!r}, batch={plan.batch}, max_context={plan.max_context}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the requests that have not ended, and free the device's memory."""
        self._worker.close()

    def wait_until_compiled(self) -> None:
        """Wait for the programs that compile in the background, as a benchmark should."""
        self._worker.compiler.wait()

    def submit(
        self,
        prompt: Prompt,
        *,
        sampling: Sampling | None = None,
        seed: int | None = None,
        max_new_tokens: int | None = None,
        stop_ids: abc.Iterable[int] | None = None,
        stop_strings: str | abc.Sequence[str] = (),
        constraint: Constraint | None = None,
        n: int | None = None,
        top_logprobs: int | None = None,
        trace: bool = False,
        chat_template: bool | str = True,
        template_variables: abc.Mapping[str, Any] | None = None,
    ) -> RequestHandle:
        """Queue one prompt, and return at once. The arguments are those of `generate`, for one prompt.

        Without a `seed`, the request gets a random one, which its completion reports. The first request
        with a `constraint`, with `trace` or with the rejection rule waits here for a compilation.

        Raises:
            PlanError: The request is unusable. No other request is affected.
            EngineError: The queue is full, or the engine is closed or has failed.
        """
        _check_one_prompt(prompt)
        ids = prompt_ids(self._target, self._draft, [prompt], chat_template, template_variables)
        if seed is None:
            with self._lock:
                seed = int(self._random.integers(MAX_SEED + 1))
        options = max_new_tokens, sampling, "auto", seed, stop_ids, stop_strings, n, top_logprobs
        settings = self._settings(
            Request(self._target, self._draft, ids, *options, constraint), trace
        )
        sequences, mailbox = self._submit(settings, self._max_queue, is_watched=True)

        def result() -> Any:  # through `self`, the handle keeps the engine alive
            warn_if_malformed(self._draft, sequences)
            return by_prompt([x.completion for x in sequences if x.completion], n, is_single=True)

        return RequestHandle(mailbox, functools.partial(self._worker.cancel, sequences), result)

    def generate(
        self,
        prompts: str | abc.Sequence[Prompt],
        *,
        sampling: Sampling | abc.Sequence[Sampling | None] | None = None,
        seed: int | abc.Sequence[int] | None = None,
        max_new_tokens: int | abc.Sequence[int | None] | None = None,
        stop_ids: abc.Iterable[Any] | None = None,
        stop_strings: str | abc.Sequence[Any] = (),
        constraint: Constraint | abc.Sequence[Constraint | None] | None = None,
        n: int | None = None,
        top_logprobs: int | None = None,
        trace: bool = False,
        chat_template: bool | str = True,
        template_variables: abc.Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Any:
        """Do what `jaxspec.generate` does, on this engine. `max_queue` does not limit the prompts."""
        ids = prompt_ids(self._target, self._draft, prompts, chat_template, template_variables)
        options = max_new_tokens, sampling, "auto", seed, stop_ids, stop_strings, n, top_logprobs
        settings = self._settings(
            Request(self._target, self._draft, ids, *options, constraint), trace
        )
        completions = self._run(settings, progress and len(settings) > self._plan.batch)
        return by_prompt(completions, n, isinstance(prompts, str))

    def stream(
        self,
        prompts: str | abc.Sequence[Prompt],
        *,
        sampling: Sampling | abc.Sequence[Sampling | None] | None = None,
        seed: int | abc.Sequence[int] | None = None,
        max_new_tokens: int | abc.Sequence[int | None] | None = None,
        stop_ids: abc.Iterable[Any] | None = None,
        stop_strings: str | abc.Sequence[Any] = (),
        constraint: Constraint | abc.Sequence[Constraint | None] | None = None,
        n: int | None = None,
        top_logprobs: int | None = None,
        trace: bool = False,
        chat_template: bool | str = True,
        template_variables: abc.Mapping[str, Any] | None = None,
    ) -> abc.Iterator[Piece]:
        """Do what `jaxspec.stream` does, on this engine.

        The prompts are queued when you ask for the first piece. Dropping the iterator cancels them.
        """
        ids = prompt_ids(self._target, self._draft, prompts, chat_template, template_variables)
        options = max_new_tokens, sampling, "auto", seed, stop_ids, stop_strings, n, top_logprobs
        settings = self._settings(
            Request(self._target, self._draft, ids, *options, constraint), trace
        )
        reader, updates = PieceReader(), self._updates(settings, is_watched=True)
        return (piece for update in updates for piece in reader.pieces(update))

    def score(
        self,
        prompts: str | abc.Sequence[Prompt],
        continuations: Continuation | abc.Sequence[Continuation],
        *,
        top_logprobs: int | None = None,
        chat_template: bool | str = True,
        template_variables: abc.Mapping[str, Any] | None = None,
    ) -> Any:
        """Do what `jaxspec.score` does, on this engine, beside its other requests."""
        options = top_logprobs, self._plan.max_context, chat_template, template_variables
        settings = scoring_settings(self._target, prompts, continuations, *options)
        completions = self._run(settings)
        if any(completion.finish_reason == "cancelled" for completion in completions):
            raise EngineError("The engine was closed before it had scored every pair.")
        scores = read_scores(settings, completions, top_logprobs)
        return scores[0] if isinstance(prompts, str) else scores

    def update_weights(self, source: Any) -> None:
        """Replace the target's weights, and empty the prefix cache. Nothing is compiled.

        Everything is checked first, and an error changes nothing. The call then waits for the requests
        that were submitted before it, which end on the old weights. Later ones get the new weights.
        Ctrl-C during that wait withdraws the update, except on several hosts.

        Args:
            source: A target of the same architecture, a checkpoint's folder or hub id, or a mapping from
                some or all of the checkpoint's tensor names to arrays.

        Raises:
            CheckpointError: The weights do not fit the engine's target.
        """
        worker = self._worker
        with self._update_lock, worker.threads.settings():
            worker.check_open()
            if self._on_several_hosts:  # gathering a sharded array must not race with the engine
                worker.when_idle(lambda: None)
            target = updated_target(self._target, source)
            flat, _ = Models(target, None).flat()

            def replace() -> None:
                worker.scheduler.set_weights(flat.leaves)
                self._target = target

            worker.when_idle(replace)

    def _settings(self, request: Request, trace: bool) -> list[Settings]:
        self._worker.check_open()  # a stream would otherwise say so only at its first piece
        request.check_context(self._plan.max_context, "the engine's", 1)
        # Only the rejection rule puts a limit on the tree, so the tree to check is the one that it gets.
        return request.settings(self._rounds["rejection"][0].plan, trace) if request.prompts else []

    def _compile_for(self, rule: str, extras: frozenset[str]) -> None:
        """Wait for a program that has this rule and these extras, so that the scheduler never has to.

        A new program also gets the extras of the earlier ones, so that one can serve any mix of requests.
        """
        speculation, added = self._worker.scheduler.speculation, []
        with self._lock:
            known = [variant for variant in speculation.variants if variant.rule == rule]
            if not any(variant.extras >= extras for variant in known):
                every = extras.union(*(variant.extras for variant in known))
                shapes = [
                    x for x in self._rounds[rule] if not (x.greedy and "constrained" in every)
                ]
                added = [Variant(with_extras(x.plan, every), rule, x.greedy) for x in shapes]
                speculation.variants = speculation.variants + added
        self._worker.compiler.compile_now(next(v for v in known + added if v.extras >= extras))
        self._worker.compiler.add(added[1:])

    def _submit(
        self, settings: list[Settings], limit: int | None, is_watched: bool
    ) -> tuple[list[Sequence], Mailbox]:
        self._worker.check_open()
        for rule, extras in dict.fromkeys((x.rule, x.extras) for x in settings):
            self._compile_for(rule, extras)
        sequences = [
            Sequence(x, self._target.tokenizer, self._plan.depth, is_watched) for x in settings
        ]
        return sequences, self._worker.submit(sequences, limit)

    def _updates(
        self, settings: list[Settings], is_watched: bool
    ) -> abc.Generator[Update, None, None]:
        """Decode sequences to their ends. Closing the generator, or Ctrl-C, cancels them."""
        sequences, mailbox = self._submit(settings, None, is_watched)
        try:
            yield from mailbox
        except BaseException:
            self._worker.cancel(sequences)
            raise
        warn_if_malformed(self._draft, sequences)

    def _run(self, settings: list[Settings], progress: bool = False) -> list[Completion]:
        with contextlib.closing(self._updates(settings, is_watched=False)) as updates:
            return completions_of(len(settings), updates, progress)
