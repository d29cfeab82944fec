"""The tags around a reasoning model's thoughts."""

from collections.abc import Sequence

from jaxspec.text.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"


def final_tag(tokenizer: Tokenizer, prompt: Sequence[int]) -> str | None:
    """Return the tag that ends a prompt, if its chat template has opened or closed the reasoning."""
    end = tokenizer.decode(prompt[-16:], False).rstrip()
    return next((tag for tag in (THINK, END_THINK) if end.endswith(tag)), None)
