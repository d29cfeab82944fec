"""`generate`: prompts in, completions out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from jaxspec.display.progress import progress_bar
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request, prompt_ids
from jaxspec.engine.scheduler import Scheduler
from jaxspec.plan import Tree
from jaxspec.protocols import Draft, Target
from jaxspec.runtime.backends import warn_if_inexact
from jaxspec.sampling.parameters import Sampling
from jaxspec.text.prompts import Prompt
from pallas_kernels import Kernels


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
    sampling: Sampling | None = None,
    seed: int | Sequence[int] = 0,
    max_new_tokens: int | None = None,
    stop_ids: Iterable[int] | None = None,
    stop_strings: str | Sequence[str] = (),
    trace: bool = False,
    chat_template: bool = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    batch: int | None = None,
    progress: bool = True,
) -> Completion | list[Completion]:
    """Continue the prompts. The draft changes the speed, never the output.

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
        batch: The most prompts that run at once. When one ends, the next takes its slot. Left out, all.
            On a mesh, a multiple of its `"data"` axis.
        progress: Whether standard error shows the progress, when prompts wait for slots.

    Returns:
        A `Completion` for each prompt, in order; for a lone string, a lone `Completion`.

    Raises:
        PlanError: A prompt is unusable, or the request is unsafe or too large. Nothing has run.

    Example:
        >>> generate(target, "Why is the sky blue?", draft=draft, max_new_tokens=64).text
    """
    if not (ids := prompt_ids(target, draft, prompts, chat_template, template_variables)):
        return []
    request = Request(
        target, draft, ids, max_new_tokens, sampling, backend, seed, stop_ids, stop_strings
    )
    scheduler = Scheduler(request, plan := request.plan(request.slots(batch), tree, trace))
    warn_if_inexact(backend, target.spec)
    count, finished, tokens = len(ids), 0, 0
    with progress_bar("Generating", progress and count > plan.batch) as show:

        def on_finish(completion: Completion) -> None:
            nonlocal finished, tokens
            finished, tokens = finished + 1, tokens + len(completion.tokens)
            show(finished / count, f"{finished:,} of {count:,} prompts, {tokens:,} tokens")

        completions = scheduler.run(on_finish)
    return completions[0] if isinstance(prompts, str) else completions
