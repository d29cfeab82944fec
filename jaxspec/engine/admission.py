"""The compiled programs that allocate an engine's store, admit a prompt to it, and swap its pages."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.decoding import admission, packing
from jaxspec.decoding.messages import blank
from jaxspec.decoding.store import pools, stored_names
from jaxspec.engine.models import Flat
from jaxspec.engine.orders import blank_finish_orders
from jaxspec.engine.packing import pass_sizes
from jaxspec.engine.plans import with_extras
from jaxspec.engine.programs import StoreProgram, compile_program
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.plan import Plan
from jaxspec.specs import Arrays

_KEPT = ("slots", "snapshots", "automata", "packed")


def _shapes(plan: Plan, group: str) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        f"{group}.{name}": jax.ShapeDtypeStruct(*b[:2]) for name, b in plan.group(group).items()
    }


def _empty_store(plan: Plan, store: Arrays) -> Arrays:
    return {name: jnp.zeros(*plan.buffers[name][:2]) for name in stored_names(plan, *_KEPT)}


@functools.lru_cache(maxsize=64)  # a plan takes a millisecond to derive its buffers
def _row_plans(plan: Plan) -> tuple[Plan, Plan]:
    row = dataclasses.replace(with_extras(plan, ()), batch=axis_size(plan.mesh, DATA))
    return row, admission.first_token_plan(row)


class AdmissionPrograms:
    """Starts compiling the functions of `jaxspec.decoding.admission` for a cache.

    Their `plan` has one row for each replica, and `log_plan` is the plan of a first token's log.
    """

    def __init__(self, whole: Plan, target: Flat, draft: Flat, lengths: list[int] | None) -> None:
        self.plan, self.log_plan = plan, _ = _row_plans(whole)
        everything = stored_names(plan, *_KEPT)
        self.chunk = compile_program(
            admission.prefill_chunk,
            plan,
            (target, draft),
            stored_names(plan, "snapshots"),
            blank(plan, "chunk_order")[0],
            adds=("chunk_order.count",),
        )
        by_token = (
            np.empty((plan.batch, plan.size("vocab")), dtype) for dtype in (bool, np.float32)
        )
        start = blank(plan, "start_order")[0], *by_token
        log = tuple(f"log.{name}" for name in plan.group("log"))
        self.start = compile_program(
            admission.start_sequence, plan, (target,), everything, *start, adds=log
        )
        self.empty = compile_program(_empty_store, plan, (), [], adds=tuple(everything))
        self._all = [self.chunk, self.start, self.empty]
        assert plan.cache is not None
        self.packed: dict[int, StoreProgram] = {}
        """The packed passes, by their rows."""
        for rows in pass_sizes(plan, lengths):
            stored = stored_names(plan, "snapshots", "packed"), blank(plan, "packed_order")[0]
            self.packed[rows] = compile_program(
                packing.prefill_packed, plan, (target,), *stored, rows=rows
            )
        if self.packed:
            orders = blank_finish_orders(plan), *start[1:]
            self.finish = compile_program(
                packing.finish_chunks, plan, (target, draft), everything, *orders, adds=log
            )
            self._all += [*self.packed.values(), self.finish]
        if plan.cache.can_run_short:
            arguments = plan, (), list(pools(plan)), blank(plan, "swap_order")[0]
            pages = _shapes(plan, "swap")
            self.read_pages = compile_program(admission.read_pages, *arguments, adds=tuple(pages))
            self.write_pages = compile_program(admission.write_pages, *arguments, pages)
            self._all += [self.read_pages, self.write_pages]
        if plan.cache.automata:
            tables, one = list(_shapes(plan, "automata")), _shapes(plan, "automaton")
            self.write_automaton = compile_program(admission.write_automaton, plan, (), tables, one)
            self._all.append(self.write_automaton)

    def wait(self) -> None:
        for program in self._all:
            program.wait()
