"""The two phases of a run: the target generates conversations, then the draft trains on them."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxspec.display.progress import progress_bar
from jaxspec.errors import TrainingError
from jaxspec.plan import Plan
from jaxspec.protocols import Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.training.data.corpus import Corpus, Texts, read_texts, shuffled
from jaxspec.training.data.generation import run_scripts
from jaxspec.training.data.prompts import GivenPrompts, InventedPrompts
from jaxspec.training.init import Trainable
from jaxspec.training.learner import Learner, initial_state, with_weights
from jaxspec.training.optimisers import from_checkpoint, to_checkpoint
from jaxspec.training.recipe import Recipe
from jaxspec.training.run_folder import RunFolder
from jaxspec.training.schedule import Clock, advance, rate_factor

GENERATION_SHARE = 0.35
"""The fraction of a time budget that data generation gets."""
CLEAN_END = 0.75
"""The fraction of the schedule after which running out of time still counts as finishing.

Before that point, the run saves a checkpoint and raises an error, so that it can be resumed.
"""
MEASURES, MIN_STEPS_BETWEEN = 20, 20
"""How many times a run measures the accepted length, and the fewest steps in between."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The settings and resources that both phases use.

    On several hosts, `run`, `corpus` and `clock` are proxies for objects in the leader process.
    """

    target: Target
    source: GivenPrompts | InventedPrompts
    recipe: Recipe
    seed: int
    path: Path
    run: RunFolder
    corpus: Corpus
    clock: Clock
    save_seconds: float
    progress: bool

    def note(self, **changes: Any) -> None:
        """Record these changes and the elapsed time in `training.json`."""
        self.run.note(seconds=self.clock.seconds, **changes)

    def out_of_time(self, before: str) -> TrainingError:
        """Record the elapsed time, and return the error for an exhausted time budget."""
        self.note()
        return TrainingError(
            f"minutes={self.clock.budget / 60:g} ran out before {before}. Repeat the call with more "
            "minutes and without overwrite: it resumes, and the time spent so far counts."
        )


def generate_conversations(
    job: Job, plan: Plan, sampling: Sampling, wanted: float, while_compiling: Callable[[], object]
) -> None:
    """Generate data until the corpus has `wanted` conversations or the phase's time is used up.

    The phase may exceed its share of the time to produce the held-out conversations and one batch.
    `while_compiling` is called once while the generation program compiles, so the caller can start
    compiling other programs in the background.
    """
    corpus, clock = job.corpus, job.clock
    least = min(wanted, job.source.held_out + job.recipe.batch)
    indices = itertools.takewhile(lambda index: index < wanted, itertools.count(corpus.count))
    polls = run_scripts(plan, job.target, sampling, map(job.source.script, indices))
    started = saved = clock.seconds
    with progress_bar("Generating", job.progress) as show, contextlib.closing(polls):
        first = next(polls)
        while_compiling()
        for conversations, tokens in itertools.chain([first], polls):
            corpus.append(conversations)
            done = max(corpus.count / wanted, clock.seconds / (GENERATION_SHARE * clock.budget))
            done = min(done, 1, corpus.count / least)
            speed = tokens / (clock.seconds - started)
            show(done, f"{corpus.count:,} conversations, {speed:,.0f} tokens/s")
            if done >= 1:
                break
            if clock.left <= 0:
                raise job.out_of_time(f"the target had generated {least} conversations")
            if clock.seconds - saved >= job.save_seconds:
                job.note()
                saved = clock.seconds
    corpus.sync()
    job.note(conversations=corpus.count, writing_seconds=clock.seconds)


class _Meter:
    """Accumulates the loss terms and the throughput since the last entry of the history."""

    def __init__(self) -> None:
        self.steps, self._tokens, self._seconds, self._sums = 0, 0, 0.0, dict[str, float]()

    def add(self, terms: dict[str, float], tokens: int, seconds: float) -> None:
        self._sums = {name: self._sums.get(name, 0) + x for name, x in terms.items()}
        self.steps += 1
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds

    def figures(self) -> dict[str, float]:
        means = {name: total / self.steps for name, total in self._sums.items()}
        return means | ({"tokens_per_second": self._tokens / self._seconds} if self.steps else {})


def learn(job: Job, learner: Learner, draft: Trainable, steps: int) -> Trainable:
    """Train from the latest checkpoint, if any, to the end of the schedule, and return the draft.

    The schedule takes `steps` steps, or fewer if the time budget is short. Along the way, the loop
    measures the accepted length on the held-out conversations and saves checkpoints.
    """
    recipe, clock, held = job.recipe, job.clock, job.source.held_out
    held_out = read_texts(job.corpus, range(held))
    state, step, done = initial_state(recipe.optimiser, draft), 0, 0.0
    if stored := job.run.restore(to_checkpoint(state)):
        step, done = stored["step"], stored["done"]
        state = from_checkpoint(state, stored["arrays"], step)
    draft, state = learner.to_device((draft, state))
    history = [entry for entry in job.run.record["history"] if entry["step"] <= step]
    # `costs` holds seconds, to reserve time for the final measurement, checkpoint and export.
    meter, costs = _Meter(), {"measure": 0.0, "save": 1.0, "step": 0.0}

    def texts_for_step(step: int) -> Texts:
        order = shuffled(job.seed, job.corpus.count - held, step * recipe.batch, recipe.batch)
        return read_texts(job.corpus, [held + index for index in order])

    def measure() -> None:
        entry = {"step": step, "done": done, **meter.figures()}
        accepted = learner.accepted_length(draft, state.weights, held_out)
        history.append(entry | {"accepted_length": accepted, "seconds": clock.seconds})
        job.note(history=history)

    def seconds_taken(function: Any, *arguments: Any) -> float:
        started = clock.seconds
        function(*arguments)
        return clock.seconds - started

    with progress_bar("Training", job.progress) as show:
        if not history:
            measure()
        texts, first, saved = texts_for_step(step), step, clock.seconds
        batch = learner.read(texts)
        while done < 1:
            started, tokens = clock.seconds, int(texts.answer.sum())
            left = clock.left - costs["measure"] - 2 * costs["save"]
            before, done = done, advance(done, step + 1, steps, costs["step"], left)
            if done == 1 and step + 1 < steps and before < CLEAN_END:
                job.run.save(to_checkpoint(state), step, before)
                raise job.out_of_time(f"the schedule could end, at step {step}")
            rate = recipe.learning_rate * rate_factor((before + done) / 2)
            state, pending = learner.update(draft, state, batch, job.seed, step, rate)
            step += 1
            if done < 1:  # dispatch the next batch before blocking, so that the device stays busy
                texts = texts_for_step(step)
                batch = learner.read(texts)
            terms = {name: float(x) for name, x in jax.device_get(pending).items()}
            if not all(map(math.isfinite, terms.values())):
                raise TrainingError(
                    f"The loss turned non-finite at step {step}. Start a new run with a learning_rate "
                    f"below {recipe.learning_rate:g}, or check the weights."
                )
            seconds = clock.seconds - started
            meter.add(terms, tokens, seconds)
            costs["step"] = seconds if step > first + 1 else 0  # the first may include compiling
            figures = meter.figures()
            due = meter.steps >= MIN_STEPS_BETWEEN and done >= history[-1]["done"] + 1 / MEASURES
            if due or done == 1:
                costs["measure"], meter = seconds_taken(measure), _Meter()
            if done == 1 or clock.seconds - saved >= job.save_seconds:
                costs["save"] = seconds_taken(job.run.save, to_checkpoint(state), step, done)
                job.note()
                saved = clock.seconds
            status = f"loss {figures['loss']:.3f}, {figures['tokens_per_second']:,.0f} tokens/s"
            show(done, f"{status}, accepted length {history[-1]['accepted_length']:.2f}")
    return with_weights(draft, state.weights)
