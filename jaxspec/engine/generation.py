"""`generate`: decodes a list of prompts, and returns their completions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from jaxspec.constraints.constraint import Constraint
from jaxspec.engine.calls import Call, by_prompt
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request, prompt_ids
from jaxspec.plan import Tree
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.backends import warn_if_inexact
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.records import Prompt
from pallas_kernels import Kernels


@overload
def generate(
    target: Target, prompts: str | Sequence[Prompt], *, n: int, **options: Any
) -> list[Any]: ...
@overload
def generate(target: Target, prompts: str, **options: Any) -> Completion: ...
@overload
def generate(target: Target, prompts: Sequence[Prompt], **options: Any) -> list[Completion]: ...
def generate(  # type: ignore[misc]  # the overloads leave the options to this signature
    target: Target,
    prompts: str | Sequence[Prompt],
    *,
    draft: Draft | None = None,
    tree: Tree | None = None,
    sampling: Sampling | Sequence[Sampling | None] | None = None,
    seed: int | Sequence[int] | None = None,
    max_new_tokens: int | Sequence[int | None] | None = None,
    stop_ids: Iterable[Any] | None = None,
    stop_strings: str | Sequence[Any] = (),
    constraint: Constraint | Sequence[Constraint | None] | None = None,
    n: int | None = None,
    top_logprobs: int | None = None,
    trace: bool = False,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    batch: int | None = None,
    progress: bool = True,
) -> Completion | list[Any]:
    """Generate a completion for each prompt. The draft changes the speed, never the output.

    Args:
        target: The model from `load_target`.
        prompts: One string, or a list or a table's column in which each prompt is a string, a list of
            chat messages, a list of token ids, or a record such as `{"system": ..., "prompt": ...}`.
            A data frame or a data set gives one record for each row.
        draft: The draft from `load_draft`. None means plain decoding, through the same loop.
        tree: The shape of each round's proposal. The default suits the device.
        sampling: The sampling settings: one for all prompts, or one for each. None means greedy.
        seed: One seed for all prompts, or one for each. Equal prompts with equal seeds give equal
            text. By default each sequence gets noise of its own, and the call still repeats.
        max_new_tokens: The most tokens to generate: one number for all prompts, or one for each.
            None means as many as the context allows.
        stop_ids: The tokens that end a sequence. None means the checkpoint's, and `()` means none.
            A list of such values gives each prompt its own, and so does one for `stop_strings`.
        stop_strings: The strings that end a sequence. The completion's `tokens` end with the token
            that completes the string, and its `text` ends before the string.
        constraint: The form that the output must have: one for all prompts, or one for each.
        n: How many samples to draw for each prompt, from one prefill. Each prompt's result is then a list.
        top_logprobs: How many of the likeliest tokens to report at each position, up to 20.
        trace: Whether each completion records its `rounds`.
        chat_template: Whether a string is wrapped as a user turn, if the model has a chat template.
            It can also be the name of one of the checkpoint's templates, or a template's text.
        template_variables: Extra values for the template, such as `{"enable_thinking": False}`,
            `tools` or `continue_final_message`.
        backend: The kernels to use, as in `make_plan`.
        batch: The most sequences that run at once, by default all of them. The rest are served by
            continuous batching. On a mesh, it must be a multiple of the `"data"` axis.
        progress: Whether to show progress on standard error, if there are more prompts than slots.

    Returns:
        A `Completion` for each prompt, in order. A single string gives a single `Completion`.

    Raises:
        PlanError: A prompt is unusable, or the request is unsafe or too large. Nothing has run.

    Example:
        >>> generate(target, "Why is the sky blue?", draft=draft, max_new_tokens=64).text
    """
    if not (ids := prompt_ids(target, draft, prompts, chat_template, template_variables)):
        return []
    options = max_new_tokens, sampling, backend, seed, stop_ids, stop_strings, n, top_logprobs
    request = Request(target, draft, ids, *options, constraint)
    call = Call.of(request, request.plan(request.slots(batch), tree, trace))
    warn_if_inexact(backend, target.spec)
    return by_prompt(call.run(progress), n, isinstance(prompts, str))
