"""JSON and CSV files as people save them, read as records that each know their place."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py

from jaxstream.errors import UserError
from jaxstream.files import parse_json, read_json, read_text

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


def text_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank. Not `splitlines`, which also splits at characters that text may hold."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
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
    text = read_text(path)
    separator, line, header = _find_header(text, lambda header: len(set(columns) & set(header)))
    if missing := [name for name in columns if name not in header]:
        raise MissingColumns(path, missing)
    return _records(path, text, separator, line, header, columns, problems)


def csv_table(path: Path, known: Collection[str], problems: list[str]) -> Iterator[tuple[str, Any]]:
    """Every named column of each row. The header is the row that names the most of `known`."""
    text = read_text(path)
    separator, line, header = _find_header(text, lambda header: len(set(known) & set(header)))
    if not {"video", "query", "messages"} & set(header):
        raise MissingColumns(path, ["video"])
    return _records(path, text, separator, line, header, [name for name in header if name], problems)


def _records(
    path: Path,
    text: str,
    separator: str,
    header_line: int,
    header: list[str],
    columns: Sequence[str],
    problems: list[str],
) -> Iterator[tuple[str, Any]]:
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
            elif any(column_name(cells[index]) != name for name, index in indices.items()):
                yield place, {name: cells[index] for name, index in indices.items()}
    except csv.Error as error:
        raise UserError(f"{path}: a quote is out of place in the row after line {line}: {error}") from None


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    # A cell with a score for each second of a long video is past the csv module's own limit.
    csv.field_size_limit(MAX_CELL)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    for cells in reader:
        yield line, [cell.strip() for cell in cells]
        line = reader.line_num + 1


def _find_header(text: str, merit: Callable[[list[str]], int]) -> tuple[str, int, list[str]]:
    """The separator, the line and the names of the first row with the most merit."""
    top = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    candidates = (
        (separator, line, [column_name(cell) for cell in cells])
        for separator in SEPARATORS
        for line, cells in _rows(top, separator)
    )
    return max(candidates, key=lambda found: merit(found[2]), default=(",", 0, []))


def column_name(cell: str) -> str:
    """`Start time (s)` is `start_time`."""
    return re.sub(r"[\s-]+", "_", re.sub(r"\s*\((s|sec|seconds|mm:ss)\)$", "", cell.strip().lower()))
