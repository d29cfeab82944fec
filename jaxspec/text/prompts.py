"""Turns prompts, given as strings, chat messages, records or token ids, into checked token ids."""

import os
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.errors import PlanError, check_prompt
from jaxspec.text.chat_template import MAX_CHARACTERS
from jaxspec.text.messages import plain
from jaxspec.text.records import PROMPT_FIELDS, LabelledPrompt, Prompt, read_item

CHARACTERS_PER_TOKEN = 32
"""A prompt with more characters than this for each token of the context is not even tokenised."""


def labelled(prompts: Any, field: str | None = None) -> list[LabelledPrompt]:
    """List prompts, each labelled with its index unless it already has a label.

    `prompts` is any iterable of them, or a table whose rows are records. `field` is as for
    `read_item`.
    """
    try:
        return [_labelled(f"Prompt {i}", prompt, field) for i, prompt in enumerate(_rows(prompts))]
    except ValueError as error:
        raise PlanError(str(error)) from None


def _rows(prompts: Any) -> Any:
    """Return an iterable of the prompts. Iterating over a table itself would give its columns."""
    if hasattr(prompts, "with_format"):  # `datasets`, whose other formats wrap each row
        return prompts.with_format(None)
    if hasattr(prompts, "to_pylist"):  # Arrow
        return prompts.to_pylist()
    if hasattr(prompts, "to_dicts"):  # Polars
        return prompts.to_dicts()
    if hasattr(prompts, "columns") and hasattr(prompts, "notna"):  # pandas
        if not prompts.columns.is_unique:
            raise ValueError("The table has two columns of one name. Pass a single column.")
        return prompts.to_dict("records")
    if hasattr(prompts, "notna") and any(name in prompts for name in PROMPT_FIELDS):
        raise ValueError("prompts is one row of a table. Put it in a list, or pass a column.")
    is_scalar = isinstance(prompts, str | bytes | Mapping) or getattr(prompts, "ndim", 1) == 0
    if is_scalar or hasattr(prompts, "columns") or not hasattr(prompts, "__iter__"):
        raise ValueError(
            f"prompts={reprlib.repr(prompts)} is not usable. Pass a string, a list of prompts, or a "
            "table's column."
        )
    return prompts


def _labelled(place: str, prompt: Any, field: str | None) -> LabelledPrompt:
    return prompt if isinstance(prompt, LabelledPrompt) else read_item(place, prompt, field)


def template_options(chat_template: Any, variables: Any) -> tuple[bool, dict[str, Any]]:
    """Check the two template arguments. Returns whether to use a template, and its variables.

    A template that is chosen by its name or its text becomes the variable `chat_template`.
    """
    variables = {} if variables is None else variables
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise PlanError(
            f"template_variables={reprlib.repr(variables)} is unusable. Pass a dict of values by name."
        )
    if isinstance(chat_template, os.PathLike | bytes | Mapping):
        raise PlanError(
            f"chat_template={reprlib.repr(chat_template)} is unusable. Pass True, False, the name of "
            "one of the checkpoint's templates, or a template's text."
        )
    chosen = {"chat_template": chat_template} if isinstance(chat_template, str) else {}
    return bool(chat_template), {**variables, **chosen}


def encode_prompts(
    target: Any,
    prompts: Sequence[Prompt | LabelledPrompt],
    chat_template: bool | str = True,
    template_variables: Mapping[str, Any] | None = None,
) -> list[list[int]]:
    """Return the token ids of each prompt, or raise a `PlanError` that names the bad one.

    Only the target's `tokenizer` and `spec` are used.
    """
    encoded, (templated, variables) = [], template_options(chat_template, template_variables)
    for labelled_prompt in labelled(prompts):
        try:
            ids = _encode(target, labelled_prompt, templated, variables)
        except ValueError as error:
            raise PlanError(f"{labelled_prompt.place}: {error}") from None
        check_prompt(labelled_prompt.place, ids, target.spec.vocab_size)
        encoded.append([int(token) for token in ids])
    return encoded


def _check_size(target: Any, prompt: Sequence[Any]) -> None:
    """Refuse a prompt that cannot fit, before the time and memory to tokenise it are spent."""
    limit = min(CHARACTERS_PER_TOKEN * target.spec.max_context, MAX_CHARACTERS)
    if len(prompt) > limit:
        unit = "characters" if isinstance(prompt, str) else "items"
        raise ValueError(
            f"It has {len(prompt):,} {unit}, beyond the limit of {limit:,} for the target's context "
            f"of {target.spec.max_context:,} tokens. Shorten it."
        )


def _encode(target: Any, given: LabelledPrompt, templated: bool, shared: dict[str, Any]) -> list:
    """Tokenise a string or a conversation. A list of token ids passes through unchanged."""
    prompt = given.prompt.tolist() if hasattr(given.prompt, "tolist") else given.prompt
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise ValueError(
            f"{reprlib.repr(prompt)} is not a string, a list of chat messages or a list of ids. "
            "Put a lone conversation or list of ids inside another list."
        )
    _check_size(target, prompt)
    if not isinstance(prompt, str):
        prompt = [item if type(item) is int else plain(item) for item in prompt]
    if not prompt or not isinstance(prompt[0], str | Mapping):
        _refuse_chat_fields(given, "token ids")
        return list(prompt)
    tokenizer, variables = target.tokenizer, shared | dict(given.variables)
    if tokenizer is None:
        raise ValueError(
            "The target has no tokenizer.json, so it cannot read text. Pass token ids, or write that "
            "file with transformers: AutoTokenizer.from_pretrained(model).save_pretrained(folder). A "
            "CustomTarget takes a tokenizer as an argument."
        )
    templated = templated and tokenizer.has_template(variables)
    if not templated and (isinstance(prompt, str) or given.needs_template):
        _refuse_chat_fields(given, "text without a chat template")
        for name in filter(shared.get, ("tools", "documents")):
            warnings.warn(f"Without a chat template, the model does not see {name}.", stacklevel=2)
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if variables.get("continue_final_message"):
        messages = [*messages, *given.answer]
    _check_size(target, text := tokenizer.render_chat(messages, **variables))
    return tokenizer.encode(text, add_special_tokens=False)


def _refuse_chat_fields(given: LabelledPrompt, kind: str) -> None:
    if name := given.needs_template or next(iter(given.variables), None):
        raise ValueError(f"Its {name} cannot apply to {kind}. Remove that field.")
