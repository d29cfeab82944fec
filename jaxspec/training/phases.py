"""The two phases of a run: the target writes conversations, and the draft learns from them."""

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
from jaxspec.sampling.parameters import Sampling
from jaxspec.targets.transformer import Transformer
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
"""Of a time budget."""
CLEAN_END = 0.75
"""The clock may end a schedule that has come this far. Before that, the run stays unfinished."""
MEASURES, MIN_STEPS_BETWEEN = 20, 20
"""How often the accepted length is measured."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What both phases work with. On several hosts, the folder, the corpus and the clock are the leader's."""

    target: Transformer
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
        self.run.note(seconds=self.clock.seconds, **changes)

    def out_of_time(self, before: str) -> TrainingError:
        self.note()
        return TrainingError(
            f"minutes={self.clock.budget / 60:g} ran out before {before}. Repeat the call with more "
            "minutes and without overwrite: it resumes, and the time spent so far counts."
        )


def generate_conversations(
    job: Job, plan: Plan, sampling: Sampling, wanted: float, meanwhile: Callable[[], object]
) -> None:
    """Fill the corpus up to `wanted` conversations, or for a share of the time.

    `meanwhile` is called while the writer compiles, to start more work in the background.
    """
    corpus, clock = job.corpus, job.clock
    least = min(wanted, job.source.held_out + job.recipe.batch)
    indices = itertools.takewhile(lambda index: index < wanted, itertools.count(corpus.count))
    stretches = run_scripts(plan, job.target, sampling, map(job.source.script, indices))
    started = saved = clock.seconds
    with progress_bar("Writing ", job.progress) as show, contextlib.closing(stretches):
        first = next(stretches)
        meanwhile()
        for conversations, tokens in itertools.chain([first], stretches):
            corpus.append(conversations)
            done = max(corpus.count / wanted, clock.seconds / (GENERATION_SHARE * clock.budget))
            done = min(done, 1, corpus.count / least)
            speed = tokens / (clock.seconds - started)
            show(done, f"{corpus.count:,} conversations, {speed:,.0f} tokens/s")
            if done >= 1:
                break
            if clock.left <= 0:
                raise job.out_of_time(f"the target had written {least} conversations")
            if clock.seconds - saved >= job.save_seconds:
                job.note()
                saved = clock.seconds
    corpus.sync()
    job.note(conversations=corpus.count, writing_seconds=clock.seconds)


class _Meter:
    """The mean of each loss term, and the speed, since the last entry of the history."""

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
    """Train from the newest checkpoint to the end of the schedule."""
    recipe, clock, held = job.recipe, job.clock, job.source.held_out
    held_out = read_texts(job.corpus, range(held))
    state, step, done = initial_state(recipe.optimiser, draft), 0, 0.0
    if stored := job.run.restore(to_checkpoint(state)):
        step, done = stored["step"], stored["done"]
        state = from_checkpoint(state, stored["arrays"], step)
    draft, state = learner.to_device((draft, state))
    history = [entry for entry in job.run.record["history"] if entry["step"] <= step]
    # The last measure, checkpoint and export must fit into the budget too.
    meter, costs = _Meter(), {"measure": 0.0, "save": 1.0, "step": 0.0}

    def texts_of(step: int) -> Texts:
        order = shuffled(job.seed, job.corpus.count - held, step * recipe.batch, recipe.batch)
        return read_texts(job.corpus, [held + index for index in order])

    def measure() -> None:
        entry = {"step": step, "done": done, **meter.figures()}
        accepted = learner.accepted_length(draft, state.weights, held_out)
        history.append(entry | {"accepted_length": accepted, "seconds": clock.seconds})
        job.note(history=history)

    def clock_time(function: Any, *arguments: Any) -> float:
        started = clock.seconds
        function(*arguments)
        return clock.seconds - started

    with progress_bar("Training", job.progress) as show:
        if not history:
            measure()
        texts, first, saved = texts_of(step), step, clock.seconds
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
            if done < 1:  # queued before the wait, so that the device is never idle
                texts = texts_of(step)
                batch = learner.read(texts)
            terms = {name: float(x) for name, x in jax.device_get(pending).items()}
            if not all(map(math.isfinite, terms.values())):
                raise TrainingError(
                    f"The loss turned non-finite at step {step}. Start a new run with a learning_rate "
                    f"below {recipe.learning_rate:g}, or check the weights."
                )
            seconds = clock.seconds - started
            meter.add(terms, tokens, seconds)
            costs["step"] = seconds if step > first + 1 else 0  # the first may wait to compile
            figures = meter.figures()
            due = meter.steps >= MIN_STEPS_BETWEEN and done >= history[-1]["done"] + 1 / MEASURES
            if due or done == 1:
                costs["measure"], meter = clock_time(measure), _Meter()
            if done == 1 or clock.seconds - saved >= job.save_seconds:
                costs["save"] = clock_time(job.run.save, to_checkpoint(state), step, done)
                job.note()
                saved = clock.seconds
            show(
                done,
                f"loss {figures['loss']:.3f}, {figures['tokens_per_second']:,.0f} tokens/s, "
                f"accepted length {history[-1]['accepted_length']:.2f}",
            )
    return with_weights(draft, state.weights)
