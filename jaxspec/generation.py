"""`generate`: prompts in, completions out."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxspec import devices
from jaxspec.compiled import programs
from jaxspec.completion import Completion, Timings, read_completions
from jaxspec.decoding.loop import budgets
from jaxspec.decoding.prefill import stop_mask
from jaxspec.errors import PlanError, whole_number
from jaxspec.plan import Plan, Tree, check_roles, context_bucket, context_limit, make_plan
from jaxspec.prompts import Prompt, encode_prompts
from jaxspec.protocols import Draft, Target
from pallas_kernels import Kernels


def generate(
    target: Target,
    prompts: str | Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    max_new_tokens: int | None = None,
    stop_ids: Iterable[int] | None = None,
    trace: bool = False,
    chat_template: bool = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
) -> Any:
    """Continue the prompts as one batch. The draft changes the speed, never the output.

    Args:
        target: From `load_target`.
        prompts: A list whose entries are strings, lists of chat messages or lists of ids; or one
            string.
        draft: From `load_draft`. None is plain decoding, through the same loop.
        tree: What a round proposes. Left out, a setting that suits the device.
        max_new_tokens: Each prompt's budget. Left out, whatever the context allows.
        stop_ids: The tokens that end a sequence. None means the checkpoint's, and `()` none.
        trace: Whether each completion records its `rounds`.
        chat_template: Whether a string is sent as a user turn, where the model has a template.
        template_variables: Extra values for the template, such as `{"enable_thinking": False}`.
        backend: As for `make_plan`.

    Returns:
        A `Completion` for each prompt, in order; for a lone string, a lone `Completion`.

    Raises:
        PlanError: A prompt is unusable, or the request is unsafe or too large. Nothing has run.

    Example:
        >>> generate(target, "Why is the sky blue?", draft=draft, max_new_tokens=64).text
    """
    check_roles(target, draft)
    lone = isinstance(prompts, str)
    ids = encode_prompts(target, [prompts] if lone else prompts, chat_template, template_variables)
    if not ids:
        return []
    plan = plan_for(target, draft, tree, ids, max_new_tokens, backend, trace=trace)
    if backend == "auto" and plan.backend == "xla" and not devices.on_cpu():
        warnings.warn(
            f"The Pallas kernels cannot run here: {devices.pallas_obstacle(target.spec)}. On the "
            "XLA backend a draft or a batch can change the output's rounding, and so its tokens; "
            "`jaxspec check` tests that. Pass backend='xla' to accept this.",
            stacklevel=2,
        )
    completions = run(plan, target, draft, ids, max_new_tokens, stop_ids)
    return completions[0] if lone else completions


def plan_for(
    target: Target,
    draft: Draft | None,
    tree: Tree | None,
    prompts: list[list[int]],
    max_new_tokens: int | None,
    backend: str | Kernels,
    *,
    batch: int | None = None,
    trace: bool = False,
) -> Plan:
    """The plan that holds any of these prompts with its budget: all at once, or `batch` of them."""
    if not prompts:
        raise PlanError("prompts is empty. Pass at least one prompt.")
    context = _context_for(target, draft, prompts, max_new_tokens)
    batch = batch or len(prompts)
    return make_plan(
        target, draft, tree, batch=batch, max_context=context, backend=backend, trace=trace
    )


def _context_for(
    target: Target, draft: Draft | None, prompts: list[list[int]], max_new_tokens: int | None
) -> int:
    limit, owner = context_limit(target, draft)
    budget = 1 if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, 0)
    index, length = max(enumerate(map(len, prompts)), key=lambda item: item[1])
    if length + budget > limit:
        fix = f", or pass max_new_tokens={limit - length} or less" if length < limit else ""
        raise PlanError(
            f"Prompt {index} has {length} tokens, which with max_new_tokens={max_new_tokens} is "
            f"beyond {owner} context of {limit}. Shorten the prompt{fix}."
        )
    return limit if max_new_tokens is None else min(context_bucket(length + budget), limit)


def pack(plan: Plan, prompts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Checked prompts as the plan's token buffer, and their lengths."""
    tokens = np.zeros(plan.buffers["loop.tokens"].shape, np.int32)
    for row, ids in zip(tokens, prompts, strict=True):
        row[: len(ids)] = ids
    return tokens, np.array([len(ids) for ids in prompts], np.int32)


def prefill_inputs(
    plan: Plan, target: Target, prompts: list[list[int]], stop_ids: Iterable[int] | None = None
) -> tuple[Any, ...]:
    """What the compiled prefill takes after the models."""
    return (*pack(plan, prompts), stop_mask(target, stop_ids))


def run(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    prompts: list[list[int]],
    max_new_tokens: int | None,
    stop_ids: Iterable[int] | None,
) -> list[Completion]:
    """Decode checked prompts under a plan, with one copy of the cache in memory."""
    inputs = prefill_inputs(plan, target, prompts, stop_ids)
    compiled, compile_time = programs(plan, target, draft, *inputs)
    started = time.perf_counter()
    state = jax.block_until_ready(compiled.prefill(target, draft, *inputs))
    prefilled = time.perf_counter()
    state = compiled.decode(target, draft, state, budgets(plan, max_new_tokens))
    jax.block_until_ready(state)
    timings = Timings(compile_time, prefilled - started, time.perf_counter() - prefilled)
    if draft is not None and (dropped := np.asarray(state.malformed).sum()):
        warnings.warn(
            f"The {draft.spec.name} draft proposed {dropped} nodes with an id outside the vocabulary, "
            "a parent that does not precede them, or a depth beyond the plan's. They were dropped: "
            "the output is right, but the draft needs mending.",
            stacklevel=3,
        )
    return read_completions(state, target.tokenizer, timings)
