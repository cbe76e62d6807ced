"""JSON and CSV files as people save them, read as records that each know their place."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxstream.errors import UserError
from jaxstream.files import read_json, read_text

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
"""How many rows of titles and notes may lie above the header."""

MAX_CELL = 2**31 - 1


class MissingColumns(UserError):
    def __init__(self, path: Path, missing: Sequence[str]) -> None:
        super().__init__(f"{path}: the header has no column {', '.join(missing)}")
        self.missing = list(missing)


def json_records(path: Path) -> list[tuple[str, Any]]:
    values = read_json(path)
    if not isinstance(values, list):
        raise UserError(f"{path}: expected a JSON list, [...], of entries")
    return [(f"{path}: entry {number}", value) for number, value in enumerate(values, 1)]


def json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object, {{...}}")
    return value


def csv_records(path: Path, columns: Sequence[str], problems: list[str]) -> Iterator[tuple[str, Any]]:
    """The named columns of each row. The separator is the one that makes a header with all of them."""
    # A cell with a score for each second of a long video is past the csv module's own limit.
    csv.field_size_limit(MAX_CELL)
    text = read_text(path)
    separator, header_line, header = _find_header(path, text, columns)
    for name in columns:
        if header.count(name) > 1:
            raise UserError(f"{path}: line {header_line}: the column {name} comes twice")
    indices = {name: header.index(name) for name in columns}
    rows = _rows(text, separator, strict=True)
    line = 0
    try:
        for line, cells in rows:
            if line <= header_line or not any(cells):
                continue
            place = f"{path}: line {line}"
            cells += [""] * (len(header) - len(cells))
            if any(cells[len(header) :]):
                problems.append(f"{place}: more cells than the header; quote those that hold {separator!r}")
            elif any(_column(cells[index]) != name for name, index in indices.items()):
                yield place, {name: cells[index] for name, index in indices.items()}
    except csv.Error as error:
        raise UserError(f"{path}: a quote is out of place in the row after line {line}: {error}") from None


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    for cells in reader:
        yield line, [cell.strip() for cell in cells]
        line = reader.line_num + 1


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    top = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    missing = list(columns)
    for separator in SEPARATORS:
        for line, cells in _rows(top, separator):
            header = [_column(cell) for cell in cells]
            absent = [name for name in columns if name not in header]
            if not absent:
                return separator, line, header
            missing = min(missing, absent, key=len)
    raise MissingColumns(path, missing)


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())
