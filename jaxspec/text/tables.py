"""Reads the records of a CSV or TSV file, as spreadsheets and data frames write them."""

import csv
import io
from collections.abc import Collection

from jaxspec.text.records import field_name

Rows = list[tuple[int, list[str]]]
"""Each row that is not blank, with the number of the line on which it begins."""

_HEADER_WITHIN = 20
"""How many rows may stand above the header, such as a title or Excel's `sep=;`."""


def read_table(
    text: str, delimiters: str, columns: Collection[str]
) -> list[tuple[int, dict[str, str]]]:
    """Return each record with its line, or raise a `ValueError` that begins with a line.

    The header is the row that names one of `columns`. The delimiter is the first of `delimiters`
    under which there is such a row, and every later row fits it.
    """
    problems = []
    for delimiter in delimiters:
        try:
            if rows := _from_header(text, delimiter, columns):
                # A space before a cell is part of it, unless the header shows that it is padding.
                padded = any(name.startswith(" ") for name in rows[0][1][1:])
                return _records(_from_header(text, delimiter, columns, True) if padded else rows)
        except ValueError as error:
            problems.append(error)
    if problems:
        raise problems[0]
    first = text.lstrip().partition("\n")[0]
    raise ValueError(
        f"line 1: {first!r:.80} is no header with a usual column for prompts, such as 'prompt'. "
        "Name the column with --prompt-field (prompt_field), or pass --prompt-format text "
        "(prompt_format) if each line is a prompt."
    )


def _from_header(text: str, delimiter: str, columns: Collection[str], padded: bool = False) -> Rows:
    """Parse the header and the rows below it. The result is empty if there is no header."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    rows, line, above = Rows(), 1, []
    usual_limit = csv.field_size_limit(2**31 - 1)  # the default is below a long prompt's size
    try:
        for cells in reader:
            width = max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
            if width and (rows or any(field_name(cell) in columns for cell in cells)):
                rows.append((line, cells))
            elif width:
                above.append(width)
            if len(above) > _HEADER_WITHIN:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        if rows:
            raise ValueError(
                f"line {line}: a quoted cell is not closed properly ({error}). Double each quote "
                "inside it, as a spreadsheet does."
            ) from None
    finally:
        csv.field_size_limit(usual_limit)
    # A row above the header is a title only if it is narrower. Otherwise it may be a prompt.
    is_title = text.startswith("sep=") and len(above) == 1
    return rows if rows and (is_title or max(above, default=0) < len(rows[0][1])) else []


def _records(rows: Rows) -> list[tuple[int, dict[str, str]]]:
    (first, header), *body = rows
    names, records = [cell.strip() for cell in header], []
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise ValueError(f"line {first}: two columns are named {repeated!r}. Rename one.")
    named = max(index for index, name in enumerate(names) if name) + 1
    for line, cells in body:
        if any(cell.strip() for cell in cells[named:]):
            raise ValueError(
                f"line {line}: the row has more cells than the header's {named}. Put quotes around "
                "a cell that holds the delimiter, or name every column."
            )
        if cells == header:
            raise ValueError(f"line {line}: the header appears again. Remove that line.")
        records.append((line, {n: cell for n, cell in zip(names, cells, strict=False) if n}))
    return records
