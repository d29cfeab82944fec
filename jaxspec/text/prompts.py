"""Turns prompts, given as strings, chat messages or token ids, into validated token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxspec.errors import PlanError, check_prompt

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class LabelledPrompt(NamedTuple):
    """A prompt, with the label by which error messages refer to it, such as its file and line."""

    place: str
    prompt: Prompt


def labelled(prompts: Sequence[Prompt | LabelledPrompt]) -> list[LabelledPrompt]:
    """Label each prompt with its index, unless it already has a label."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise PlanError(
            f"prompts={prompts!r:.80} is not usable. Pass a string or a list of prompts."
        )
    return [
        p if isinstance(p, LabelledPrompt) else LabelledPrompt(f"Prompt {i}", p)
        for i, p in enumerate(prompts)
    ]


def encode_prompts(
    target: Any,
    prompts: Sequence[Prompt | LabelledPrompt],
    chat_template: bool = True,
    template_variables: Mapping[str, Any] | None = None,
) -> list[list[int]]:
    """Return the token ids of each prompt, or raise a `PlanError` that names the bad one.

    Only the target's `tokenizer` and `spec` are used.
    """
    encoded = []
    for place, prompt in labelled(prompts):
        try:
            ids = _encode(target, prompt, chat_template, template_variables or {})
        except ValueError as error:
            raise PlanError(f"{place}: {error}") from None
        check_prompt(place, ids, target.spec.vocab_size)
        encoded.append([int(token) for token in ids])
    return encoded


def _encode(target: Any, prompt: Any, chat_template: bool, variables: Mapping[str, Any]) -> list:
    """Tokenise a string or a conversation. A list of token ids passes through unchanged."""
    if hasattr(prompt, "__array__") and not isinstance(prompt, str):
        prompt = np.asarray(prompt).tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise ValueError(
            f"{prompt!r:.80} is not a string, a list of chat messages or a list of ids. "
            "Put a lone conversation or list of ids inside another list."
        )
    if not prompt or not isinstance(prompt[0], str | Mapping):
        return list(prompt)
    tokenizer = target.tokenizer
    if tokenizer is None:
        raise ValueError(
            "The target has no tokenizer.json, so it cannot read text. Pass token ids."
        )
    if isinstance(prompt, str):
        if not chat_template or tokenizer.template is None:
            return tokenizer.encode(prompt)
        prompt = [{"role": "user", "content": prompt}]
    for message in prompt:
        has_role = isinstance(message, Mapping) and "role" in message
        if not (has_role and ("content" in message or "tool_calls" in message)):
            raise ValueError(f"{message!r:.80} is no chat message. Give it a role and a content.")
    return tokenizer.encode_chat(prompt, **variables)
