"""`score`: the log-probabilities of given continuations, with the very bits of generation."""

import collections
import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.engine.calls import Call
from jaxspec.engine.completion import Completion
from jaxspec.engine.request import Request, checked_top, prompt_ids
from jaxspec.engine.sequence import Settings
from jaxspec.errors import PlanError, check_token_ids
from jaxspec.protocols import Target
from jaxspec.runtime.backends import warn_if_inexact
from jaxspec.text.detokenizer import OutputDecoder
from jaxspec.text.messages import plain
from jaxspec.text.records import Prompt
from pallas_kernels import Kernels

Continuation = str | Sequence[int]
DEFAULT_BATCH = 8


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely the target finds one continuation of one prompt."""

    tokens: list[int]
    logprobs: list[float]
    """Each token's log-probability. From a token at which the logits are not finite, they are NaN."""
    top_logprobs: list[dict[int, float]] | None
    """For each token, the likeliest tokens in its place, likeliest first. None unless they were asked for."""
    greedy: bool
    """Whether greedy decoding would write these tokens."""


def _encode(target: Target, prompt: list[int], text: str) -> list[int]:
    """Tokenise text that continues a prompt. A tokenizer may add a space before a text's first word."""
    if (tokenizer := target.tokenizer) is None:
        raise ValueError(
            "The target has no tokenizer.json, so it cannot read text. Pass token ids."
        )
    alone, line, after_line = (
        tokenizer.encode(x, add_special_tokens=False) for x in (text, "\n", f"\n{text}")
    )
    decoder, options = OutputDecoder(tokenizer, prompt), (alone, after_line[len(line) :])
    return next(
        (ids for ids in options if decoder.decode(ids, skip_special_tokens=False) == text), alone
    )


def _continuation_ids(target: Target, prompts: list[list[int]], given: Any) -> list[list[int]]:
    is_list = hasattr(given, "__iter__") and not isinstance(given, str | bytes | Mapping)
    if not is_list or len(given := list(given)) != len(prompts):
        raise PlanError(
            f"continuations={reprlib.repr(given)} does not fit the prompts. Pass a list with a text, or "
            f"a list of token ids, for each of the {len(prompts)} prompts."
        )
    encoded = []
    for index, (prompt, continuation) in enumerate(zip(prompts, map(plain, given), strict=True)):
        try:
            ids = (
                _encode(target, prompt, continuation)
                if isinstance(continuation, str)
                else continuation
            )
        except ValueError as error:
            raise PlanError(f"Continuation {index}: {error}") from None
        if not isinstance(ids, list | tuple | range):
            raise PlanError(
                f"Continuation {index} is {reprlib.repr(ids)}. Pass a text or a list of token ids, and put "
                "a lone list of ids inside another list."
            )
        if any(isinstance(token, str) for token in ids):
            raise PlanError(
                f"Continuation {index} is a list of texts, {reprlib.repr(ids)}. Pass a list of prompts "
                "that repeats the prompt for each of them."
            )
        check_token_ids(
            f"Continuation {index}", ids := list(map(plain, ids)), target.spec.vocab_size
        )
        encoded.append([int(token) for token in ids])
    return encoded


def scoring_settings(
    target: Target, prompts: Any, continuations: Any, top_logprobs: Any, limit: int, *template: Any
) -> list[Settings]:
    """Check the arguments of `score`, for a context of `limit` tokens."""
    ids = prompt_ids(target, None, prompts, *template)
    forced = _continuation_ids(
        target, ids, [continuations] if isinstance(prompts, str) else continuations
    )
    top = checked_top(target, top_logprobs) or 1  # the likeliest token tells what is greedy
    copies, settings = collections.Counter(map(tuple, ids)), []
    for index, (prompt, tokens) in enumerate(zip(ids, forced, strict=True)):
        if len(prompt) + len(tokens) > limit:
            raise PlanError(
                f"Prompt {index} has {len(prompt)} tokens and its continuation {len(tokens)}, which is "
                f"beyond the context of {limit}. Shorten them.{target.spec.advice_beyond(limit)}"
            )
        options: dict[str, Any] = {
            "forced": tokens,
            "has_siblings": copies[tuple(prompt)] > 1,
            "index": index,
        }
        settings.append(Settings(prompt, len(tokens), top_logprobs=top, **options))
    return settings


def read_scores(
    settings: list[Settings], completions: list[Completion], top_logprobs: int | None
) -> list[Score]:
    scores = []
    for wanted, completion in zip(settings, completions, strict=True):
        tokens, top = wanted.forced or [], completion.top_logprobs or []
        missing = len(tokens) - len(completion.tokens)
        greedy = [next(iter(likeliest)) for likeliest in top] == tokens
        top = [likeliest if top_logprobs else {} for likeliest in top] + [
            {} for _ in range(missing)
        ]
        logprobs = completion.logprobs + [math.nan] * missing
        scores.append(Score(tokens, logprobs, None if top_logprobs is None else top, greedy))
    return scores


def score(
    target: Target,
    prompts: str | Sequence[Prompt],
    continuations: Continuation | Sequence[Continuation],
    *,
    top_logprobs: int | None = None,
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
    backend: str | Kernels = "auto",
    batch: int | None = None,
) -> Any:
    """Score each continuation after its prompt. Generated tokens get exactly their `logprobs` again.

    The continuation runs through the pass that verifies a draft, 32 tokens at a time.

    Args:
        target: The model from `load_target`.
        prompts: As for `generate`.
        continuations: For each prompt, a text or a list of token ids. Text is tokenised on its own, so
            pass a completion's `tokens`, and not its `text`, to get the same log-probabilities.
        top_logprobs: How many of the likeliest tokens to report at each position, up to 20.
        chat_template: As for `generate`.
        template_variables: As for `generate`.
        backend: As for `make_plan`.
        batch: The most pairs that run at once. The default is 8.

    Returns:
        A `Score` for each pair, in order. A single string as the prompt gives a single `Score`.

    Example:
        >>> sum(score(target, "Is the sky blue?", "Yes").logprobs)
    """
    limit = getattr(getattr(target, "spec", None), "max_context", 0)
    template = chat_template, template_variables
    if not (
        settings := scoring_settings(target, prompts, continuations, top_logprobs, limit, *template)
    ):
        return []
    request = Request(
        target, None, [x.prompt for x in settings], [x.budget for x in settings], backend=backend
    )
    plan = request.plan(request.slots(batch, DEFAULT_BATCH))
    warn_if_inexact(backend, target.spec)
    scores = read_scores(settings, Call(plan, request.models, settings).run(), top_logprobs)
    return scores[0] if isinstance(prompts, str) else scores
