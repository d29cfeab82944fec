"""`generate`: prompts in, completions out."""

import functools
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxspec import devices
from jaxspec.compiled import programs
from jaxspec.completion import Completion, Timings, read_completions
from jaxspec.decoding.inputs import Rules, budgets, make_rules
from jaxspec.decoding.state import State
from jaxspec.errors import PlanError, whole_number
from jaxspec.plan import (
    MAX_CONTEXT,
    Plan,
    Tree,
    check_roles,
    context_bucket,
    context_limit,
    default_tree,
    make_plan,
)
from jaxspec.prompts import Prompt, encode_prompts
from jaxspec.protocols import Draft, Target
from jaxspec.sampling import Sampling
from jaxspec.stop_strings import STRETCH, Cut, StopStrings
from pallas_kernels import Kernels


def generate(
    target: Target,
    prompts: str | Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    sampling: Sampling | None = None,
    seed: int | Sequence[int] = 0,
    max_new_tokens: int | None = None,
    stop_ids: Iterable[int] | None = None,
    stop_strings: str | Sequence[str] = (),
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
        sampling: How tokens are drawn. Left out, greedily.
        seed: One for all prompts, or one for each. Equal prompts with equal seeds give equal text.
        max_new_tokens: Each prompt's budget. Left out, whatever the context allows.
        stop_ids: The tokens that end a sequence. None means the checkpoint's, and `()` none.
        stop_strings: Text that ends a sequence. `tokens` ends with the token that completes it, and
            `text` ends before it.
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
    ids = encode_prompts(
        target,
        [prompts] if isinstance(prompts, str) else prompts,
        chat_template,
        template_variables,
    )
    if not ids:
        return []
    plan = plan_for(
        target, draft, tree, ids, max_new_tokens, backend, sampling=sampling, trace=trace
    )
    rules = make_rules(plan, target, sampling, seed, stop_ids)
    least = 0 if sampling is None else int(sampling.min_new_tokens)
    strings = (
        StopStrings(stop_strings, target.tokenizer, least)
        if stop_strings not in ((), [], None)
        else None
    )
    if backend == "auto" and plan.backend == "xla" and not devices.on_cpu():
        warnings.warn(
            f"The Pallas kernels cannot run here: {devices.pallas_obstacle(target.spec)}. On the "
            "XLA backend a draft or a batch can change the output's rounding, and so its tokens; "
            "`jaxspec check` tests that. Pass backend='xla' to accept this.",
            stacklevel=2,
        )
    completions = run(plan, target, draft, ids, max_new_tokens, rules, strings)
    return completions[0] if isinstance(prompts, str) else completions


def plan_for(
    target: Target,
    draft: Draft | None,
    tree: Tree | None,
    prompts: list[list[int]],
    max_new_tokens: int | None,
    backend: str | Kernels,
    *,
    batch: int | None = None,
    sampling: Sampling | None = None,
    trace: bool = False,
) -> Plan:
    """The plan that holds any of these prompts with its budget: all at once, or `batch` of them."""
    if not prompts:
        raise PlanError("prompts is empty. Pass at least one prompt.")
    context = _context_for(target, draft, prompts, max_new_tokens)
    most = context - max(map(len, prompts)) if max_new_tokens is None else max_new_tokens
    if isinstance(sampling, Sampling) and sampling.min_new_tokens > most:
        raise PlanError(
            f"min_new_tokens={sampling.min_new_tokens} is above the {most} tokens that "
            f"max_new_tokens={max_new_tokens} allows. Pass min_new_tokens={most} or less."
        )
    batch = batch or len(prompts)
    if tree is None and getattr(sampling, "rule", None) == "rejection":
        tree = default_tree(None if draft is None else draft.spec, batch, chain=True)
    return make_plan(
        target, draft, tree, batch=batch, max_context=context, backend=backend, trace=trace
    )


def _context_for(
    target: Target, draft: Draft | None, prompts: list[list[int]], max_new_tokens: int | None
) -> int:
    limit, owner = context_limit(target, draft)
    budget = 1 if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, 0)
    index, length = max(enumerate(map(len, prompts)), key=lambda item: item[1])
    # With no budget, a draft's shorter context would end the output earlier than plain decoding does.
    if length + budget > limit or (
        max_new_tokens is None and limit < context_limit(target, None)[0]
    ):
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


def _decode_to_strings(
    decode: Callable[..., State], state: State, allowed: np.ndarray, strings: StopStrings
) -> tuple[State, dict[int, Cut]]:
    """Decode in stretches, and end each sequence by its budget once it shows a stop string."""
    cuts: dict[int, Cut] = {}
    while True:
        state = decode(state, allowed, np.int32(STRETCH))
        host, allowed = state.to_host(), allowed.copy()
        for row in range(len(allowed)):
            if row not in cuts and (
                cut := strings.find(host.tokens[row, host.output(row)].tolist())
            ):
                cuts[row], allowed[row] = cut, cut.tokens
        if not host.replace(budgets=allowed).remaining.any():
            return state.replace(budgets=allowed), cuts


def run(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    prompts: list[list[int]],
    max_new_tokens: int | None,
    rules: Rules,
    strings: StopStrings | None = None,
) -> list[Completion]:
    """Decode checked prompts under a plan, with one copy of the cache in memory."""
    inputs = (*pack(plan, prompts), rules)
    compiled, compile_time = programs(plan, target, draft, *inputs)
    started = time.perf_counter()
    state = jax.block_until_ready(compiled.prefill(target, draft, *inputs))
    prefilled = time.perf_counter()
    decode, allowed = (
        functools.partial(compiled.decode, target, draft),
        budgets(plan, max_new_tokens),
    )
    if strings is None:
        state, cuts = decode(state, allowed, np.int32(MAX_CONTEXT)), dict[int, Cut]()
    else:
        state, cuts = _decode_to_strings(decode, state, allowed, strings)
    jax.block_until_ready(state)
    timings = Timings(compile_time, prefilled - started, time.perf_counter() - prefilled)
    if draft is not None and (dropped := np.asarray(state.malformed).sum()):
        warnings.warn(
            f"The {draft.spec.name} draft proposed {dropped} nodes with an id outside the vocabulary, "
            "a parent that does not precede them, or a depth beyond the plan's. They were dropped: "
            "the output is right, but the draft needs mending.",
            stacklevel=3,
        )
    return read_completions(state, target.tokenizer, timings, cuts)
