"""`train_draft`, which checks its arguments, generates data, then trains and exports a draft."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxspec.decoding.inputs import MAX_SEED, make_sampling_inputs
from jaxspec.drafts.block import BlockDraft
from jaxspec.drafts.eagle3 import Eagle3Draft
from jaxspec.errors import PlanError, TrainingError, whole_number
from jaxspec.layers.params import fingerprint, is_quantised
from jaxspec.loading.draft import load_draft
from jaxspec.loading.export import export_draft
from jaxspec.parallel.mesh import DATA, axis_size, no_ambient_mesh
from jaxspec.parallel.multihost import check_writer, is_leader, leader_proxy, on_leader
from jaxspec.plan import check_model_types, check_pair, make_plan
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.devices import default_device
from jaxspec.runtime.files import folder_path, writing_to
from jaxspec.sampling.parameters import FILTERS, Sampling
from jaxspec.targets.custom import CustomTarget
from jaxspec.targets.transformer import Transformer
from jaxspec.text.prompts import template_options
from jaxspec.text.tokenizer import Tokenizer
from jaxspec.training.data.corpus import Corpus
from jaxspec.training.data.generation import plan_slots
from jaxspec.training.data.prompts import (
    AnswerSettings,
    GivenPrompts,
    InventedPrompts,
    Prompts,
    listed_prompts,
)
from jaxspec.training.init import KINDS, Trainable, complete_recipe, init_draft, unsharded
from jaxspec.training.learner import Learner, check_memory, per_device_batch
from jaxspec.training.phases import Job, generate_conversations, learn
from jaxspec.training.recipe import SHAPE_FIELDS, Recipe, positive
from jaxspec.training.run_folder import STATE, RunFolder, open_run, refusal, version_to_run
from jaxspec.training.schedule import Clock
from pallas_kernels import Kernels

DEFAULT_MINUTES = 10
DEFAULT_TEMPERATURE = 0.7
DEFAULT_EPOCHS, MAX_EPOCHS = 4, 10
_SAMPLING_FIELDS = ("temperature", *FILTERS)


@no_ambient_mesh()
def train_draft(
    target: Target,
    folder: str | os.PathLike[str],
    *,
    draft: str | Draft = "dspark",
    prompts: Prompts | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    conversations: int | None = None,
    recipe: Recipe | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    save_seconds: float = 120,
    backend: str | Kernels = "auto",
    progress: bool = True,
    prompt_field: str | None = None,
    prompt_format: str | None = None,
) -> Draft:
    """Train a draft on text that the target generates, and export it to `folder`.

    The arguments are checked before anything is written. Repeating the call resumes an interrupted
    run, or loads a finished one.

    Args:
        target: A model from `load_target` or a `CustomTarget`, which stays frozen. If it is on a
            mesh, training is data-parallel over that mesh.
        folder: A new or empty folder, or that of a run with the same settings.
        draft: `"dspark"`, `"dflash"` or `"eagle3"` to train from scratch, or a draft from
            `load_draft` to fine-tune.
        prompts: The path of a prompt file, or a list as for `generate`. By default, the target
            invents its own prompts.
        minutes: The time budget for the whole run, including compilation and earlier attempts. The
            learning-rate schedule is fitted to it. If neither this nor `steps` is given, a new run
            gets 10 minutes and a resumed run keeps its budget.
        steps: The number of optimiser steps, if the time allows. By default, at most ten epochs.
        conversations: The number of conversations to train on, if the time allows. The default is
            one for each prompt. Without prompts, it is enough for `steps` to make four epochs, and
            without `steps` either, as many as 35% of the time allows.
        recipe: The draft's architecture and the training hyperparameters.
        sampling: The temperature and filters for the target's answers. By default, temperature 0.7.
        seed: The seed for data generation, the initial weights and the order of training.
        chat_template: As for `generate`. Train in the mode that you will serve in.
        template_variables: As for `generate`.
        overwrite: Whether to discard an earlier run in the folder. Other files are always kept.
        save_seconds: The time between checkpoints.
        backend: The kernels for data generation, as for `make_plan`.
        progress: Whether to show progress on standard error.
        prompt_field: The key or the column that holds each record's prompt, if it is no usual one.
        prompt_format: The prompt file's format, if its suffix does not tell: `"text"`, `"json"`,
            `"jsonl"`, `"csv"` or `"tsv"`.

    Returns:
        The trained draft, as `load_draft(folder, target)` returns it.

    Raises:
        PlanError: A setting or a prompt is unusable.
        TrainingError: The loss turned non-finite, or the time ran out.
        CheckpointError: The folder holds other files or a run with other settings, or cannot be
            written.

    Example:
        >>> draft = train_draft(target, "my-draft", minutes=8)
    """
    minutes = None if minutes is None else positive("minutes", minutes)
    _check_target(target)
    mesh = target.spec.mesh
    check_writer(mesh)
    clock = leader_proxy(mesh, Clock, Clock)
    path, seed = folder_path(folder), whole_number("seed", seed, 0, MAX_SEED)
    steps = None if steps is None else whole_number("steps", steps, 1, 2**31 - 1)
    if conversations is not None:
        conversations = whole_number("conversations", conversations, 1)
    save_seconds = save_seconds if save_seconds == 0 else positive("save_seconds", save_seconds)
    progress = progress and is_leader(mesh)
    version = on_leader(mesh, lambda: version_to_run(path, overwrite))
    recipe, initial = _checked_recipe(
        target, draft, Recipe() if recipe is None else recipe, version
    )
    sampling = _checked_sampling(target, sampling)
    templated, variables = template_options(chat_template, template_variables)
    answering = AnswerSettings(
        recipe.length, float(sampling.temperature), seed, templated, variables
    )
    reader = target if version > 1 else _with_tokenizer_as_stored(target)
    source = (
        InventedPrompts(reader, answering, recipe.held_out)
        if prompts is None
        else GivenPrompts(
            reader, listed_prompts(prompts, prompt_field, prompt_format), answering, recipe.held_out
        )
    )
    asked = conversations or source.natural_count
    enough_for_steps = steps and -(-steps * recipe.batch // DEFAULT_EPOCHS)
    wanted = source.held_out + (asked or enough_for_steps or math.inf)
    plan = plan_slots(target, recipe.length, wanted, backend)
    settings = {
        "target": target.fingerprint() if isinstance(target, CustomTarget) else fingerprint(target),
        "dtype": target.spec.dtype,
        "draft": draft if isinstance(draft, str) else [fingerprint(draft), draft.spec.taps],
        "prompts": source.identity,
        "steps": steps,
        "conversations": conversations,
        "seed": seed,
        "chat_template": answering.chat_template,
        "template_variables": {name: _recorded(x) for name, x in variables.items()},
        **{name: np.asarray(getattr(sampling, name)).item() for name in _SAMPLING_FIELDS},
        **dataclasses.asdict(recipe),
    }
    with writing_to(path), contextlib.ExitStack() as stack:
        run = leader_proxy(
            mesh, RunFolder, lambda: stack.enter_context(open_run(path, settings, overwrite))
        )
        if minutes is None and steps is None:
            minutes = run.record.get("minutes") or DEFAULT_MINUTES
        if run.record["finished"] and run.record.get("minutes") != minutes:
            problem = f"has finished, with minutes={run.record.get('minutes')}"
            raise refusal(path, problem, "Load its draft with load_draft")
        if not run.record["finished"]:
            run.note(minutes=minutes)
            clock.allow(minutes, spent=run.record.get("seconds", 0.0))
            place = path / STATE / "conversations.bin", recipe.length, target.spec.vocab_size
            corpus = leader_proxy(mesh, Corpus, lambda: Corpus(*place))
            job = Job(
                target, source, recipe, seed, path, run, corpus, clock, save_seconds, progress
            )
            learner = functools.cache(functools.partial(Learner, target, initial, recipe))
            if "conversations" not in run.record:
                generate_conversations(job, plan, sampling, wanted, while_compiling=learner)
            start = draft if isinstance(draft, str) else initial
            _train_and_export(job, learner(), start, steps, asked)
    return load_draft(path, target, progress=False)


def _train_and_export(
    job: Job, learner: Learner, draft: Any, steps: int | None, asked: int | None
) -> None:
    """Train on the finished corpus, export the draft, and mark the run as finished.

    `draft` is a kind to initialise or a draft to fine-tune. `asked` is the number of conversations
    that the caller asked for, directly or through the prompts.
    """
    target, corpus, held = job.target, job.corpus, job.source.held_out
    if corpus.count != (generated := job.run.record["conversations"]):
        problem = f"wrote {generated} conversations, but holds {corpus.count}"
        raise refusal(job.path, problem, "Restore its state folder")
    if asked and corpus.count - held < asked:
        warnings.warn(
            f"The time allowed {corpus.count - held:,} of the {asked:,} conversations, and the draft "
            "trains on those. Pass more minutes, or only steps, to use them all.",
            stacklevel=4,
        )
    counts = corpus.answer_counts(held)
    if counts.sum() == corpus.count - held:
        raise TrainingError(
            "The target ended every answer with its first token, so there is nothing to learn. "
            "Check the prompts and chat_template."
        )
    if isinstance(draft, str):
        draft = init_draft(draft, job.recipe, target, counts, job.seed, job.run.record["version"])
    steps = steps or -(-MAX_EPOCHS * (corpus.count - held) // job.recipe.batch)
    export_draft(learn(job, learner, draft, steps), target, job.path)
    device = default_device().device_kind
    job.note(finished=True, answer_tokens=int(counts.sum()), device=device)


def _recorded(variable: Any) -> str:
    """Describe a template variable, without the address that differs in a function's `repr`."""
    return re.sub(r"(<function \S+) at 0x[0-9a-fA-F]+>", r"\1>", repr(variable))


def _with_tokenizer_as_stored(target: Target) -> Target:
    """Return the target with its `tokenizer.json` used as it stands, as in a run of version 1."""
    if not isinstance(target, Transformer):
        return target
    definition, tokenizer = dict(target.meta.companions).get("tokenizer.json"), target.tokenizer
    if definition and tokenizer:
        target = copy.copy(target)
        target.tokenizer = Tokenizer(definition, tokenizer.templates, tokenizer.special)
    return target


def _check_target(target: Target) -> None:
    check_model_types(target, None)
    if not isinstance(target, Transformer | CustomTarget):
        raise PlanError(
            f"The target is a {type(target).__name__}, and a draft can be trained only for a model "
            "from load_target or a CustomTarget. Pass such a model."
        )
    if isinstance(target.embedding, jax.ShapeDtypeStruct):
        raise PlanError("The target has no weights. Use load_target, without weights='abstract'.")
    if not isinstance(target.embedding, jax.Array):
        raise PlanError("The target's weights are not on a device. Pass jax.device_put(target).")


def _checked_recipe(
    target: Target, draft: Any, recipe: Recipe, version: int
) -> tuple[Recipe, Trainable]:
    """Check the recipe against the target, the draft and the device's memory.

    Returns the recipe with its defaults filled in, and the initial draft. A new draft is abstract
    at this point, because its vocabulary depends on the generated data.
    """
    if not isinstance(recipe, Recipe):
        raise PlanError(f"recipe={recipe!r:.80} is not a Recipe. Pass one like Recipe(layers=2).")
    if isinstance(draft, str) and draft in KINDS:
        recipe = complete_recipe(recipe, draft, target)
        draft = init_draft(draft, recipe, target, None, version=version)
    elif isinstance(draft, Eagle3Draft) or (isinstance(draft, BlockDraft) and not draft.selector):
        recipe.refuse(SHAPE_FIELDS, "a loaded draft keeps its shape")
        if is_quantised(draft):
            raise PlanError(
                "A quantised draft cannot be trained. Load an unquantised one, without storage='fp8'."
            )
        if isinstance(draft, BlockDraft) and draft.config.logit_cap:
            raise PlanError(
                "A draft with final_logit_softcapping cannot be trained. Remove that field from its "
                "config, or train a new draft."
            )
        if not isinstance(draft.fc.get_value(), jax.Array):
            raise PlanError("The draft has no weights. Load it without weights='abstract'.")
        check_pair(target.spec, draft.spec)
        draft = unsharded(draft, target)
    else:
        shown = f"The {draft.spec.name} draft" if hasattr(draft, "spec") else f"draft={draft!r:.80}"
        raise PlanError(
            f"{shown} cannot be trained. Pass one of {KINDS}, or a draft of those kinds from "
            "load_draft."
        )
    if isinstance(draft, Eagle3Draft):
        recipe.refuse(("anchors",), "EAGLE-3 trains at every position")
    else:
        recipe.refuse(("unroll",), "a block draft runs once")
    whole_number("length", recipe.length, 4, target.spec.max_context)
    per_device_batch(target, recipe)
    least = axis_size(target.spec.mesh, DATA)
    make_plan(target, draft, batch=least, max_context=recipe.length, backend="xla")
    check_memory(target, draft, recipe)
    return recipe, draft


def _checked_sampling(target: Target, sampling: Sampling | None) -> Sampling:
    """Check the sampling settings for data generation, which has only a temperature and filters."""
    sampling = Sampling(temperature=DEFAULT_TEMPERATURE) if sampling is None else sampling
    plan = make_plan(target, batch=axis_size(target.spec.mesh, DATA), max_context=1)
    make_sampling_inputs(plan, target, sampling)
    if sampling != Sampling(**{name: getattr(sampling, name) for name in _SAMPLING_FIELDS}):
        raise PlanError(
            f"The answers for training take only {', '.join(_SAMPLING_FIELDS)}. Leave out "
            "the other settings of Sampling."
        )
    return sampling
