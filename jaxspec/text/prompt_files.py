"""Reads files of prompts: plain text with one prompt on each line, JSON, or JSON Lines."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxspec.errors import is_integer
from jaxspec.text.prompts import LabelledPrompt, Prompt

_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*(?=[^\s\]])")
_FORMS = 'Give a string, or an object with "prompt", "turns" or "messages".'


def read_prompts(path: str | os.PathLike[str]) -> list[LabelledPrompt]:
    """Read the prompts in a file, each labelled with its line for error messages.

    The suffix gives the format: `.json`, `.jsonl` or `.ndjson`, and plain text for any other. A
    record with `turns` contributes only its first turn. A bad record raises a `ValueError` that
    names its line.
    """
    path = Path(path).expanduser()
    text = _read_text(path)
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        records = []
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        records = [(f"line {n}", _parse(path, line, n)) for n, line in lines]
    elif path.suffix.lower() == ".json":
        parsed = _parse(path, text, None)
        if isinstance(parsed, list):
            places = (f"line {line}, record {n}" for n, line in enumerate(_item_lines(text), 1))
            records = list(zip(places, parsed, strict=False))
        else:
            records = [(f"line {lines[0][0]}", parsed)]
    else:
        records = [(f"line {n}", line.strip()) for n, line in lines]
    if not records:
        raise ValueError(f"{path} holds no prompt. Write one on each line.")
    records = [(f"{path}, {place}", record) for place, record in records]
    return [LabelledPrompt(place, _prompt(place, record)) for place, record in records]


def _item_lines(text: str) -> Iterator[int]:
    """Yield the number of the line on which each item of a valid JSON list begins."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while separator := _BEFORE_ITEM.match(text, end):
        line, counted = line + text.count("\n", counted, separator.end()), separator.end()
        yield line
        _, end = decoder.raw_decode(text, counted)


def _read_text(path: Path) -> str:
    """Read a file as UTF-8, or as UTF-16 if it has that byte order mark, with Unix newlines."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(path: Path, text: str, line: int | None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {line or error.lineno}: not valid JSON ({error.msg}). A .json file "
            "holds one list of records, and a .jsonl file one record on each line."
        ) from None


def _prompt(place: str, record: Any) -> Prompt:
    """Extract a record's prompt: a string, a list of token ids or a list of chat messages."""
    if isinstance(record, dict):
        keys = [key for key in ("prompt", "turns", "messages") if key in record]
        keys = [key for key in keys if record[key] is not None] or keys[:1]
        if len(keys) != 1:
            raise ValueError(f"{place}: the record has the keys {list(record)}. {_FORMS} Just one.")
        record = record[keys[0]]
        if keys == ["turns"] and isinstance(record, list) and record:
            record = record[0]
    if isinstance(record, str) and record.strip():
        return record
    if isinstance(record, list) and record:
        if all(map(is_integer, record)):
            return record
        if all(isinstance(m, dict) and "role" in m for m in record):
            if all(isinstance(m.get("content"), str) or m.get("tool_calls") for m in record):
                return record
            raise ValueError(
                f'{place}: a message has no text. Give each a string as its "content".'
            )
    raise ValueError(f"{place}: {json.dumps(record)[:60]} is not a prompt. {_FORMS}")
