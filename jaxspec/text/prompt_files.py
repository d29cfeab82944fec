"""Reads files of prompts: plain text with one prompt on each line, JSON, JSON Lines, CSV or TSV."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxspec.errors import PlanError, is_integer
from jaxspec.text.json_text import NestingError, parse_json
from jaxspec.text.messages import checked_messages
from jaxspec.text.records import PROMPT_FIELDS, LabelledPrompt, field_name, read_item
from jaxspec.text.tables import read_table

FORMATS = ("text", "json", "jsonl", "csv", "tsv")
MAX_BYTES = 4 * 10**9

_SUFFIXES = {f".{name}": name for name in FORMATS[1:]} | {".tab": "tsv"}
_SUFFIXES |= dict.fromkeys((".ndjson", ".jsonlines", ".jsonline", ".jl", ".ldjson"), "jsonl")
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
_BINARY = {
    b"PAR1": "a Parquet file. Export it as JSON Lines or CSV",
    b"ARROW1": "an Arrow file. Export it as JSON Lines or CSV",
    b"\xff\xff\xff\xff": "an Arrow file. Export it as JSON Lines or CSV",
    b"PK\x03\x04": "an Excel workbook or another zip archive. Save it as CSV, or unzip it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or as text",
    b"\x1f\x8b": "compressed with gzip. Decompress it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it",
    b"BZh": "compressed with bzip2. Decompress it",
    b"\xfd7zXZ": "compressed with xz. Decompress it",
}
"""The first bytes of the formats that people mistake for text, for the error message."""
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*(?=[^\s\]])")
_LIKE_JSON = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*("[^\n]*"|\d+)\s*(,|\]\s*(\n|$))')

Records = list[tuple[str, Any]]
"""Each record of a file, with its place in the file."""


def read_prompts(
    path: str | os.PathLike[str], field: str | None = None, form: str | None = None
) -> list[LabelledPrompt]:
    """Read the prompts in a file, each labelled with its line for error messages.

    Args:
        field: The key or the column that holds each prompt. By default, a usual one.
        form: One of `FORMATS`. By default the file's suffix decides, and any other file is text.

    Raises:
        PlanError: The file is unreadable or ambiguous. The message names the line and the fix.
    """
    path = Path(os.path.expanduser(path))
    if form not in (None, *FORMATS):
        raise PlanError(f"prompt_format={form!r} is unknown. Pass one of {FORMATS}.")
    text = _read_text(path)
    columns = PROMPT_FIELDS if field is None else (field_name(field),)
    try:
        form = form or _format(path, text, columns)
        if form == "text" and field is not None:
            raise ValueError(
                f"read as text, has no field {field!r}. Leave out --prompt-field (prompt_field), or "
                "name its format with --prompt-format (prompt_format)."
            )
        records = _records(text, form, columns)
        prompts = [_prompt(f"{path}, {place}", record, field) for place, record in records]
    except ValueError as error:
        raise PlanError(f"{path}, {str(error).removeprefix(f'{path}, ')}") from None
    if not prompts:
        raise PlanError(f"{path} holds no prompt. Write one on each line.")
    return prompts


def _read_text(path: Path) -> str:
    """Read a file as UTF-8, or as UTF-16 if it has that byte order mark, with Unix newlines."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PlanError(f"{path} is beyond the limit of {MAX_BYTES:,} bytes. Split it.")
        raw = path.read_bytes()
    except OSError as error:
        raise PlanError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
        problem = f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8."
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        problem = f"{path}, line {line}: this is not UTF-8. Save it as UTF-8."
    binary = (f"{path} is {kind}." for start, kind in _BINARY.items() if raw.startswith(start))
    raise PlanError(next(binary, problem))


def _format(path: Path, text: str, columns: tuple[str, ...]) -> str:
    """Tell the format from the last known suffix. Refuse text that looks like another format."""
    for suffix in reversed(path.suffixes):
        if form := _SUFFIXES.get(suffix.lower()):
            return form
    cells = re.split("[,;\t]", text.lstrip().partition("\n")[0])
    names = [field_name(cell).strip('"') for cell in cells]
    if _LIKE_JSON.match(text):
        looks, flag = "JSON", "json"
    elif not set(names).isdisjoint(columns) and all(len(cell.split()) <= 2 for cell in cells):
        looks, flag = "a table's header", "csv"
    else:
        return "text"
    raise ValueError(
        f"line 1: this looks like {looks}, but the file's name does not say so. Pass --prompt-format "
        f"{flag} (prompt_format) to read its records, or text if each line is a prompt."
    )


def _records(text: str, form: str, columns: tuple[str, ...]) -> Records:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if form == "text" or not lines:
        return [(f"line {n}", line.strip()) for n, line in lines]
    if form in _DELIMITERS:
        return [(f"line {n}", row) for n, row in read_table(text, _DELIMITERS[form], columns)]
    # pandas and `datasets` write JSON Lines under any name, so a .json file may hold them too.
    if form == "jsonl" or (len(lines) > 1 and _is_json(lines[0][1])):
        return [(f"line {n}", _parse(line, n)) for n, line in lines]
    if not isinstance(parsed := _parse(text, None), list):
        return [(f"line {lines[0][0]}", parsed)]
    places = (f"line {line}, record {n}" for n, line in enumerate(_item_lines(text), 1))
    return list(zip(places, parsed, strict=False))


def _is_json(line: str) -> bool:
    try:
        parse_json(line)
    except ValueError:
        return False
    return True


def _item_lines(text: str) -> Iterator[int]:
    """Yield the number of the line on which each item of a valid JSON list begins."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while separator := _BEFORE_ITEM.match(text, end):
        line, counted = line + text.count("\n", counted, separator.end()), separator.end()
        yield line
        _, end = decoder.raw_decode(text, counted)


def _parse(text: str, line: int | None) -> Any:
    try:
        return parse_json(text)
    except NestingError as error:
        raise ValueError(f"line {line or 1}: the JSON {error}. Flatten it.") from None
    except ValueError as error:
        raise ValueError(
            f"line {line or getattr(error, 'lineno', 1)}: not valid JSON "
            f"({getattr(error, 'msg', error)}). A .json file holds one list of records, and a .jsonl "
            "file one record on each line."
        ) from None


def _prompt(place: str, record: Any, field: str | None) -> LabelledPrompt:
    """Read a record, and check that it gives a string, token ids or chat messages."""
    read = read_item(place, record, field)
    prompt = read.prompt
    if isinstance(prompt, str) and prompt.strip():
        return read
    if isinstance(prompt, list) and prompt and all(map(is_integer, prompt)):
        return read
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        raise ValueError(
            f"{place}: {json.dumps(prompt)[:60]} is not a prompt. Give a string, a list of chat "
            "messages or a list of token ids."
        )
    try:
        checked_messages(prompt)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return read
