"""The special and added tokens of a tokenizer, gathered from its files as transformers does."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxspec.errors import is_integer
from jaxspec.loading.config import Config

Token = dict[str, Any]
"""An entry of `added_tokens` in `tokenizer.json`: its `content`, and flags for how it matches."""

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_EXTRAS = ("extra_special_tokens", "additional_special_tokens")


def token(stored: Any, special: bool) -> Token:
    """Complete a token that is stored as a string, or as an object with some of its flags."""
    given = stored if isinstance(stored, dict) else {"content": stored}
    special = bool(given.get("special", special))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {name: bool(given.get(name, default)) for name, default in flags.items()}
    return {"content": given["content"], **flags, "special": special}


def _is_token(stored: Any) -> bool:
    return isinstance(stored.get("content") if isinstance(stored, dict) else stored, str)


def special_tokens(settings: Mapping[str, Any]) -> tuple[dict[str, Token], list[Token]]:
    """Return the special tokens that have a name, such as `eos_token`, and those that have none."""
    named = {role: settings.get(role) for role in _ROLES}
    named |= {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= settings.get("model_specific_special_tokens") or {}
    extras: Any = next(filter(None, map(settings.get, _EXTRAS)), [])
    if isinstance(extras, dict):
        named, extras = named | extras, settings.get(_EXTRAS[1])
    unnamed = [token(x, True) for x in extras if _is_token(x)] if isinstance(extras, list) else []
    return {name: token(x, True) for name, x in named.items() if _is_token(x)}, unnamed


def from_config(config: Config) -> list[Token]:
    """Read `added_tokens_decoder` of `tokenizer_config.json`, in the order of the ids."""
    listed = config.section("added_tokens_decoder")
    for index, stored in listed.values.items():
        if not index.isdecimal() or not _is_token(stored):
            listed.refuse(index, 'must be an id, with an object that has a "content".')
    return [token(listed.values[index], False) for index in sorted(listed.values, key=int)]


def from_older_files(added: Config, in_definition: list[Token], special: set[str]) -> list[Token]:
    """Read the tokens of `added_tokens.json` and of `tokenizer.json`, in the order of the ids."""
    by_id = {}
    for content, index in added.values.items():
        if not is_integer(index):
            added.refuse(content, "must be an id.")
        by_id[index] = token(content, content in special)
    by_id |= {stored["id"]: token(stored, False) for stored in in_definition}
    return [by_id[index] for index in sorted(by_id)]


def with_ids(tokens: Iterable[Token], vocabulary: Mapping[str, int]) -> list[Token]:
    """Number the tokens: one that the vocabulary lacks gets the next free id."""
    numbered, next_id = [], len(vocabulary)
    for entry in tokens:
        if entry["content"]:
            numbered.append({"id": vocabulary.get(entry["content"], next_id), **entry})
            next_id = max(next_id, numbered[-1]["id"] + 1)
    return numbered
