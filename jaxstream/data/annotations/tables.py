"""JSON and CSV files as people save them, read as records that each know their place."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from jaxstream.data.annotations.source import VIDEO_SUFFIXES
from jaxstream.data.annotations.spelling import visible
from jaxstream.errors import UserError
from jaxstream.files import parse_json, read_json, read_typed

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
"""How many rows of titles and notes may lie above the header."""

MAX_CELL = 2**31 - 1
UNNAMED = ""

NumberedRow = tuple[int, list[str]]


class MissingColumns(UserError):
    def __init__(self, path: Path, missing: Sequence[str]) -> None:
        super().__init__(f"{path}: the header has no column {', '.join(missing)}")
        self.missing = list(missing)


def json_records(path: Path) -> list[tuple[str, Any]]:
    values = read_json(path, read_typed)
    if not isinstance(values, list):
        raise UserError(f"{path}: expected a JSON list, [...], of entries")
    return [(f"{path}: entry {number}", value) for number, value in enumerate(values, 1)]


def text_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank. Not `splitlines`, which also splits at characters that text may hold."""
    for number, line in enumerate(read_typed(path).split("\n"), 1):
        if line := line.strip():
            yield f"{path}: line {number}", line


def json_lines(path: Path, problems: list[str]) -> Iterator[tuple[str, Any]]:
    """The values of a JSON Lines file, or of one that holds a single list."""
    lines = list(text_lines(path))
    if lines and lines[0][1].startswith("["):
        yield from json_records(path)
        return
    for place, line in lines:
        try:
            yield place, parse_json(line)
        except json.JSONDecodeError as error:
            problems.append(f"{place}, column {error.colno}: {error.msg}; each line should be one JSON object")
        except ValueError as error:
            problems.append(f"{place}: {error}")


def open_hdf5(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        cause = f"not a readable HDF5 file ({error})" if path.exists() else "No such file or directory"
        raise UserError(f"{path}: {cause}") from error


def csv_records(path: Path, columns: Sequence[str], problems: list[str]) -> Iterator[tuple[str, Any]]:
    """The named columns of each row."""
    table = csv_table(path, set(columns).__contains__)
    if missing := [name for name in columns if name not in table.header]:
        raise MissingColumns(path, missing)
    return table.records(columns, problems)


@dataclass(frozen=True)
class Table:
    """The rows of a CSV file or a worksheet, under the header that was found among them."""

    prefix: str
    """What goes before a row's number to make its place."""
    header_number: int
    header: list[str]
    rows: Iterable[NumberedRow]
    separator: str = ","

    def records(self, columns: Sequence[str], problems: list[str]) -> Iterator[tuple[str, Any]]:
        """The named cells of each row. `UNNAMED` joins those with no name, but for an index at the left."""
        header, width = self.header, len(self.header)
        indices = {name: header.index(name) for name in columns if name != UNNAMED}
        for name in indices:
            if header.count(name) > 1:
                raise UserError(f"{self.prefix}{self.header_number}: the column {name} comes twice")
        unnamed = [index for index in range(min(indices.values()), width) if UNNAMED in columns and not header[index]]
        for number, cells in self.rows:
            if number == self.header_number or not any(cells):
                continue
            place = f"{self.prefix}{number}"
            cells += [""] * (width - len(cells))
            if number < self.header_number:
                if "video" in indices and cells[indices["video"]].lower().endswith(VIDEO_SUFFIXES) and any(cells[1:]):
                    problems.append(f"{place}: this row lies above the header; move the header to the top")
            elif any(cells[width:]):
                problems.append(f"{place}: more cells than the header; quote those that hold {self.separator!r}")
            elif any(column_name(cells[index]) != name for name, index in indices.items()):
                record = {name: cells[index] for name, index in indices.items()}
                if rest := " ".join(filter(None, (cells[index] for index in unnamed))) if unnamed else "":
                    record[UNNAMED] = rest
                yield place, record


def csv_table(path: Path, is_known: Callable[[str], bool]) -> Table:
    text = read_typed(path)
    top = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    headers = {separator: find_header(_rows(top, separator), is_known) for separator in SEPARATORS}
    separator = max(headers, key=lambda separator: sum(map(is_known, set(headers[separator][1]))))
    return Table(f"{path}: line ", *headers[separator], _checked_rows(path, text, separator), separator)


def find_header(rows: Iterable[NumberedRow], is_known: Callable[[str], bool]) -> NumberedRow:
    """The number and the names of the first row that names the most known columns."""
    named = ((number, [column_name(cell) for cell in cells]) for number, cells in itertools.islice(rows, HEADER_WITHIN))
    return max(named, key=lambda row: sum(map(is_known, set(row[1]))), default=(0, []))


def _checked_rows(path: Path, text: str, separator: str) -> Iterator[NumberedRow]:
    line = 0
    try:
        for line, cells in _rows(text, separator, strict=True):
            yield line, cells
    except csv.Error as error:
        raise UserError(f"{path}: a quote is out of place in the row after line {line}: {error}") from None


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[NumberedRow]:
    """Each row with the line that it starts on."""
    # A cell with a score for each second of a long video is past the csv module's own limit.
    csv.field_size_limit(MAX_CELL)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    for cells in reader:
        yield line, [cell.strip() for cell in cells]
        line = reader.line_num + 1


def column_name(cell: str) -> str:
    """`Start time (s)` is `start_time`."""
    return re.sub(r"[\s-]+", "_", re.sub(r"\s*\((s|sec|seconds|mm:ss)\)$", "", visible(cell).strip().lower()))
