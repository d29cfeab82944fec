"""The functional core under `jax.jit`, timed on random prompts, for `benchmark.py`."""

import dataclasses
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec
from jaxspec.bench.benchmark import copy_bandwidth, round_bytes
from jaxspec.runtime.program import Program

TOKENS = 128


def random_prompts(target, batch, length):
    shape = (batch, length)
    return np.random.default_rng(0).integers(target.spec.vocab_size, size=shape, dtype=np.int32)


def _prefill(plan, models, tokens, sampling):
    lengths = np.full(plan.batch, tokens.shape[1])
    return jaxspec.prefill(plan, *models, tokens, lengths, sampling=sampling, stop_ids=())


def _decode(plan, models, state, budget):
    return jaxspec.decode(plan, *models, state, budget)


@functools.partial(jax.jit, donate_argnums=(1, 2), keep_unused=True)
def _rewound(start, lengths, rounds):
    """In place, since XLA records the loop's CUDA graph again if a buffer moves."""
    return {"lengths": jnp.copy(start), "rounds": jnp.zeros_like(rounds)}


def _timed(program, *arguments):
    started = time.perf_counter()
    return jax.block_until_ready(program(*arguments)), time.perf_counter() - started


class Loops:
    """One prefill, and a decoding loop for each backend. They compile in the background."""

    def __init__(
        self, target, context, draft=None, tree=None, sampling=None, batch=1, planned=None,
        backends=("pallas",), prefill_backend="pallas",
    ):  # fmt: skip
        sizes = {"batch": batch, "max_context": (planned or context) + TOKENS}
        self._plan_on = functools.partial(jaxspec.make_plan, target, draft, tree, **sizes)
        self.plan, self._models = self._plan_on(backend=prefill_backend), (target, draft)
        self._weights, self._context = jax.tree.leaves(self._models), context
        self._inputs, self._loops = (random_prompts(target, batch, context), sampling), {}
        self._prefill = Program(functools.partial(_prefill, self.plan), self._models, *self._inputs)
        for backend in backends:
            self.compile(backend)

    def compile(self, backend):
        plan = self._plan_on(backend=backend)
        state = dataclasses.replace(self._prefill.outputs, plan=plan)
        decode = functools.partial(_decode, plan)
        self._loops[backend] = Program(
            decode, self._models, state, np.int32(0), donate=(0,), rounds=True, keep_unused=True
        )

    def wait(self):
        for program in (self._prefill, *self._loops.values()):
            program.wait()

    @property
    def limit_ms(self):
        return 1e3 * round_bytes(self.plan, self._context + TOKENS / 2) / copy_bandwidth()

    @property
    def prefill_bytes(self):
        """The state and the temporaries, as the compiler counts them."""
        memory = self._prefill.wait().memory_analysis()
        return memory.output_size_in_bytes + memory.temp_size_in_bytes

    def prefill_seconds(self):
        """The fastest of three runs."""
        return min(_timed(self._prefill, self._weights, *self._inputs)[1] for _ in range(3))

    def round_ms(self, *backends):
        """For each, the median of three loops from the end of the prompt, after two to warm up."""
        state, medians = self._prefill(self._weights, *self._inputs), []
        for backend in backends:
            loop, times = self._loops[backend], []
            # The slow loops are shorter.
            tokens = TOKENS if backend == "pallas" and self.plan.batch == 1 else TOKENS // 4
            for budget in np.int32([3, 3, tokens, tokens, tokens]):
                rewound = _rewound(state.prompt_lengths, state.lengths, state.rounds)
                state = jax.block_until_ready(state.replace(plan=loop.outputs.plan, **rewound))
                state, seconds = _timed(loop, self._weights, state, budget)
                assert set(state.finish_reasons()) == {"length"}
                times.append(1e3 * seconds / np.asarray(state.rounds).max())
            medians.append(statistics.median(times[2:]))
        return medians
