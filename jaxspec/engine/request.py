"""From the arguments of a call to a checked request: its prompts as ids, its plan and its sampling inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.decoding.inputs import SamplingInputs, make_sampling_inputs
from jaxspec.errors import PlanError, whole_number
from jaxspec.parallel.mesh import DATA, axis_size
from jaxspec.plan import MAX_BATCH, MAX_CONTEXT, Plan, Tree, check_roles, default_tree, make_plan
from jaxspec.protocols import Draft, Target
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.prompts import Prompt, encode_prompts
from jaxspec.text.stop_strings import StopStrings
from pallas_kernels import Kernels
from pallas_kernels.batch_invariant import round_up


class Request(NamedTuple):
    """Checked prompts. `inputs` has a seed for each."""

    plan: Plan
    target: Target
    draft: Draft | None
    prompts: list[list[int]]
    max_new_tokens: int | None
    inputs: SamplingInputs
    strings: StopStrings | None = None


def prompt_ids(
    target: Target,
    draft: Draft | None,
    prompts: str | Sequence[Prompt],
    chat_template: bool = True,
    template_variables: Mapping[str, Any] | None = None,
) -> list[list[int]]:
    """Check the models, and encode the prompts. A lone string counts as a list of one."""
    check_roles(target, draft)
    listed = [prompts] if isinstance(prompts, str) else prompts
    return encode_prompts(target, listed, chat_template, template_variables)


def count_slots(target: Target, prompts: int, batch: int | None) -> int:
    """The batch size with which `generate` and `stream` run so many prompts."""
    most = MAX_BATCH if batch is None else whole_number("batch", batch, 1, MAX_BATCH)
    if batch is None and prompts > most:
        raise PlanError(
            f"{prompts:,} prompts are too many for one batch. Pass batch={most:,} or less."
        )
    return min(most, round_up(prompts, axis_size(target.spec.mesh, DATA)))


def context_limit(target: Target, draft: Draft | None) -> tuple[int, str]:
    """The largest `max_context` for these models, and whose limit it is."""
    limits = [(target.spec.max_context, "the target's"), (MAX_CONTEXT, "jaxspec's")]
    if draft is not None and draft.spec.max_context is not None:
        limits.append((draft.spec.max_context, "the draft's"))
    return min(limits, key=lambda limit: limit[0])


def context_bucket(tokens: int) -> int:
    """The `max_context` that `generate` plans, so that requests of like size share one program."""
    return max(256, 1 << (tokens - 1).bit_length()) if tokens <= 4096 else round_up(tokens, 4096)


def plan_for(
    target: Target,
    draft: Draft | None,
    tree: Tree | None,
    prompts: list[list[int]],
    max_new_tokens: int | None,
    backend: str | Kernels,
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


def make_request(
    plan: Plan,
    target: Target,
    draft: Draft | None,
    prompts: list[list[int]],
    max_new_tokens: int | None,
    sampling: Sampling | None = None,
    seed: Any = 0,
    stop_ids: Iterable[int] | None = None,
    stop_strings: str | Sequence[str] = (),
) -> Request:
    inputs = make_sampling_inputs(plan, target, sampling, seed, stop_ids, len(prompts))
    strings, least = None, 0 if sampling is None else int(sampling.min_new_tokens)
    if stop_strings not in ((), [], None):
        strings = StopStrings(stop_strings, target.tokenizer, least)
    return Request(plan, target, draft, prompts, max_new_tokens, inputs, strings)
