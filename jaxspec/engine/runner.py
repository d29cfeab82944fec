"""The model runner: it owns the weights and the store, and sends the scheduler's work to the device.

No method waits for the device, except to swap pages out. Results come back as arrays to read later.
"""

import dataclasses
import functools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxspec.constraints.token_automaton import TokenAutomaton
from jaxspec.decoding import messages
from jaxspec.decoding.loop import FORCED
from jaxspec.decoding.store import IDLE, named, stored_names
from jaxspec.decoding.stretch import run_stretch
from jaxspec.drafts.forced import ForcedDraft
from jaxspec.engine import orders
from jaxspec.engine.admission import AdmissionPrograms
from jaxspec.engine.automaton_pool import AutomatonPool
from jaxspec.engine.cache_manager import ChunkJob
from jaxspec.engine.models import Flat, Models, ready_to_run
from jaxspec.engine.orders import StartJob
from jaxspec.engine.packing import finishing_calls
from jaxspec.engine.plans import EXTRAS
from jaxspec.engine.programs import StoreProgram, compile_program, copier
from jaxspec.engine.sequence import Sequence
from jaxspec.parallel.mesh import DATA, axis_size, replicate, to_host
from jaxspec.plan import Plan
from jaxspec.runtime import xla_options
from jaxspec.runtime.devices import default_device
from jaxspec.runtime.program import Program
from jaxspec.sampling.logit_bias import bias_table
from jaxspec.specs import Arrays


class Log(NamedTuple):
    """A call's records on the device, with the sequence in each of their rows."""

    plan: Plan
    rows: dict[int, Sequence]
    records: Array
    top: Array | None


@dataclasses.dataclass(eq=False)
class Variant:
    """A `RoundShape` with its programs. It is `ready` once it has been compiled."""

    plan: Plan
    rule: str
    greedy: bool = False
    ready: bool = False
    program: StoreProgram = dataclasses.field(init=False)
    copiers: dict[str, Program] = dataclasses.field(default_factory=dict)
    log: Arrays = dataclasses.field(default_factory=dict)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @functools.cached_property
    def extras(self) -> frozenset[str]:
        return frozenset(name for name in EXTRAS if getattr(self.plan, name))


def _place(plan: Plan, array: np.ndarray) -> Array:
    return jax.device_put(array) if plan.mesh is None else replicate(plan.mesh, array)


class Runner:
    """Runs programs on one store. `plan` has a row for every slot, and fixes the store's shapes.

    The constructor starts compiling `variants`, and then the programs that admit a prompt, for which
    `allocate` waits. If the prompts' `lengths` are known, it leaves out a long packed pass that they
    could not fill.
    """

    def __init__(
        self,
        plan: Plan,
        models: Models,
        lengths: list[int] | None = None,
        variants: Iterable[Variant] = (),
    ) -> None:
        assert plan.cache is not None
        self.plan, self.replicas = plan, axis_size(plan.mesh, DATA)
        self.target, self._draft = models.flat()
        self._store = Arrays()
        self.marks_end = not models.draft_is_built_in and bool(plan.group("draft"))
        """Whether a snapshot may depend on `Committed.ends_prompt`, which no built-in draft reads."""
        on_gpu = default_device().platform == "gpu"
        self.overlaps = plan.mesh is None and (not on_gpu or bool(xla_options.loop_options()))
        """Whether the host is free while a stretch runs. A GPU loop outside a CUDA graph occupies it."""
        for variant in variants:  # these take longest to compile, so they go first
            self.begin_compiling(variant)
        self.programs = AdmissionPrograms(plan, self.target, self._draft, lengths)
        self._row = self.programs.plan
        self.automata = AutomatonPool(plan.cache.automata)
        self._tables = functools.lru_cache(maxsize=8)(
            functools.partial(_vocabulary_tables, self._row)
        )

    def _models(self, variant: Variant) -> tuple[Flat, Flat]:
        return self.target, _FORCED_DRAFT if variant.rule == FORCED else self._draft

    def begin_compiling(self, variant: Variant) -> None:
        """Trace a variant's program, which then compiles in the background."""
        plan, stored = variant.plan, self.plan.buffers
        assert plan.cache is not None
        # A draft's buffer whose shape depends on the tree may differ from the store's, and is left out.
        names = stored_names(plan, "slots", *["automata"] * plan.constrained)
        names = [name for name in names if plan.buffers[name].shape == stored[name].shape]
        log = {f"log.{name}": buffer.shape for name, buffer in plan.group("log").items()}
        order = messages.blank(plan, "stretch_order")[0]
        rule = variant.rule if plan.cache.sampled and not variant.greedy else None
        variant.program = compile_program(
            run_stretch, plan, self._models(variant), [*names, *log], order, rule=rule
        )
        variant.copiers = {
            name: copier(shape, plan.mesh, default_device()) for name, shape in log.items()
        }

    def compile(self, variant: Variant) -> None:
        """Make a variant ready. Any thread may call this."""
        with variant.lock:
            if not variant.ready:
                if not variant.copiers:
                    self.begin_compiling(variant)
                for program in (variant.program, *variant.copiers.values()):
                    program.wait()
                variant.ready = True

    def allocate(self) -> None:
        self.programs.wait()
        self._store = self.programs.empty([], {})

    def free_store(self) -> None:
        self._store = {}
        self._tables.cache_clear()

    def free(self) -> None:
        """Drop the store and the weights, whoever still refers to the runner."""
        self.free_store()
        self.target = self._draft = Flat([], ((), None))

    def _run(
        self,
        program: StoreProgram,
        models: tuple[Flat, ...],
        *arguments: Any,
        log: Arrays | None = None,
    ) -> Arrays:
        """Call a program on the store, and return those of its results that are not in the store."""
        arrays = self._store | (log or {})
        leaves = [leaf for model in models for leaf in model.leaves]
        results = program(leaves, {name: arrays[name] for name in program.names}, *arguments)
        self._store |= {name: results.pop(name) for name in program.names if name in self._store}
        return results

    def prefill(self, jobs: list[ChunkJob | None]) -> Array:
        """Prefill one chunk on each replica that has a job. The result is only for waiting on."""
        words, order = messages.blank(self._row, "chunk_order")
        orders.write_chunks(order, jobs)
        results = self._run(self.programs.chunk, (self.target, self._draft), words)
        return results["chunk_order.count"]

    def prefill_packed(
        self, rows: int, chunks: list[tuple[ChunkJob, StartJob | None]]
    ) -> tuple[list[Log], Array]:
        """Prefill some chunks in one pass of `rows` rows, and start the sequences that they complete.

        Returns those sequences' logs, and an array that is only for waiting on.
        """
        if len(chunks) == 1:
            ((job, start),) = chunks
            done = self.prefill([job])
            if start is None:
                return [], done
            log = self.start([start])
            return [log], log.records
        words, places = orders.packed_order(self._row, [job for job, _ in chunks])
        self._run(self.programs.packed[rows], (self.target,), words)
        jobs = [orders.Finish(*chunk, place) for chunk, place in zip(chunks, places, strict=True)]
        logs = []
        for rules, part in finishing_calls(self._row, [start for _, start in chunks]):
            words = orders.finish_orders(self._row, jobs[part], self.automata)
            models, tables = (self.target, self._draft), self._tables((rules,))
            results = self._run(self.programs.finish, models, words, *tables)
            logs.append(self._first_tokens([job.start for job in jobs[part]], results))
        return logs, logs[-1].records

    def start(self, jobs: list[StartJob | None]) -> Log:
        """Start one sequence on each replica that has a job. The log has their first tokens."""
        words, order = messages.blank(self._row, "start_order")
        orders.write_starts(order, jobs, self.automata)
        tables = self._tables(tuple(map(orders.token_rules, jobs)))
        return self._first_tokens(
            jobs, self._run(self.programs.start, (self.target,), words, *tables)
        )

    def _first_tokens(self, jobs: list[StartJob | None], log: Arrays) -> Log:
        rows = {row: job.sequence for row, job in enumerate(jobs) if job is not None}
        return _on_its_way(self.programs.log_plan, rows, log.__getitem__)

    def stretch(
        self, variant: Variant, rows: dict[int, tuple[Sequence, int, np.ndarray]], rounds: int
    ) -> Log:
        """Run up to `rounds` rounds. `rows` gives each busy row's sequence, slot and page tables."""
        plan = variant.plan
        words, order = messages.blank(plan, "stretch_order")
        order["slot"][:], order["rounds"][:] = IDLE, rounds
        for row, (_, slot, tables) in rows.items():
            order["slot"][row], order["tables"][row] = slot, tables
        if not variant.log:
            shapes = {name: plan.buffers[name].shape for name in variant.copiers}
            variant.log = {name: _place(plan, np.zeros(x, np.int32)) for name, x in shapes.items()}
        variant.log = log = self._run(
            variant.program, self._models(variant), words, log=variant.log
        )
        sequences = {row: sequence for row, (sequence, *_) in rows.items()}
        return _on_its_way(plan, sequences, lambda name: variant.copiers[name]([], log[name]))

    def write_automaton(self, index: int, automaton: TokenAutomaton) -> None:
        transitions = np.zeros(self.plan.size("transitions"), np.int16)
        transitions[: automaton.transitions.size] = automaton.transitions.ravel()
        contents: dict[str, Any] = {
            "index": np.int32(index),
            "classes": automaton.classes,
            "transitions": transitions,
        }
        self._run(self.programs.write_automaton, (), named(automaton=contents))

    def _swap_order(self, replica: int, pages: np.ndarray) -> np.ndarray:
        words, order = messages.blank(self._row, "swap_order")
        order["pages"][replica] = pages
        return words

    def read_pages(self, replica: int, pages: np.ndarray) -> Arrays:
        """Copy one page of each pool to the host."""
        return to_host(self._run(self.programs.read_pages, (), self._swap_order(replica, pages)))

    def write_pages(self, replica: int, pages: np.ndarray, contents: Arrays) -> None:
        self._run(self.programs.write_pages, (), self._swap_order(replica, pages), contents)


_FORCED_DRAFT = ready_to_run(*jax.tree.flatten(ForcedDraft()), None)


def _vocabulary_tables(
    plan: Plan, rows: tuple[tuple[frozenset[int], Any], ...]
) -> tuple[Array, Array]:
    """Put each row's stop tokens and bias on the device, as tables over the vocabulary."""
    stop_mask = np.zeros((len(rows), plan.size("vocab")), bool)
    for mask, (stop_ids, _) in zip(stop_mask, rows, strict=True):
        mask[list(stop_ids)] = True
    bias = np.stack([bias_table(bias, plan.size("vocab"))[0] for _, bias in rows])
    return _place(plan, stop_mask), _place(plan, bias)


def _on_its_way(plan: Plan, rows: dict[int, Sequence], fetch: Any) -> Log:
    """Begin to copy a log to the host, with its likeliest tokens only if a sequence wants them."""
    wants_top = any(sequence.settings.top_logprobs for sequence in rows.values())
    log = Log(plan, rows, fetch("log.records"), fetch("log.top") if wants_top else None)
    for array in (log.records, log.top):
        if array is not None:
            array.copy_to_host_async()
    return log
