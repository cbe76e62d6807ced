"""Reads JSON, CSV and Excel files, as people save them, into records that each know their place in the file."""

import csv
import datetime
import io
import itertools
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.data.annotations.schema import VIDEO_SUFFIXES
from jaxstream.errors import UserError
from jaxstream.files import parse_json, read_json, read_typed

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
"""How many rows of titles and notes may lie above the header."""

UNNAMED = ""

Records = Iterable[tuple[str, Any]]
"""Pairs of a place in a file, such as `a.csv: line 3`, and the value there."""
NumberedRow = tuple[int, list[str]]
IsKnown = Callable[[str], bool]
"""Tells whether a column name belongs to the format being read."""


def json_records(path: Path) -> list[tuple[str, Any]]:
    values = read_json(path, read_typed)
    if not isinstance(values, list):
        raise UserError(f"{path}: expected a JSON list, [...], of entries")
    return [(f"{path}: entry {number}", value) for number, value in enumerate(values, 1)]


def text_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each line that is not blank. `splitlines` would also split at characters that text may hold."""
    for number, line in enumerate(read_typed(path).split("\n"), 1):
        if line := line.strip():
            yield f"{path}: line {number}", line


def json_lines(path: Path, problems: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields the values of a JSON Lines file, or of one that holds a single list."""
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


def csv_records(
    path: Path, columns: Sequence[str], problems: list[str], hints: Mapping[str, str] | None = None
) -> Records:
    """Reads the named columns of each row. `hints` adds advice to the error for a missing column."""
    sheet = read_csv(path, set(columns).__contains__)
    if missing := ", ".join(name for name in columns if name not in sheet.header):
        raise UserError(f"{path}: the header has no column {missing}{(hints or {}).get(missing, '')}")
    return sheet.records(columns, problems)


class Sheet(NamedTuple):
    """The rows of a CSV file or a worksheet, under the header that was found among them."""

    prefix: str
    """What goes before a row's number to make its place."""
    header_number: int
    header: list[str]
    rows: Iterable[NumberedRow]
    separator: str = ","

    def records(self, columns: Sequence[str], problems: list[str]) -> Iterator[tuple[str, Any]]:
        """Yields the named cells of each row. `UNNAMED` joins those with no name, except an index at the left."""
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
                if unnamed and (rest := " ".join(cells[index] for index in unnamed if cells[index])):
                    record[UNNAMED] = rest
                yield place, record


def read_csv(path: Path, is_known: IsKnown) -> Sheet:
    """The separator is the one that gives the header with the most known columns."""
    text = read_typed(path)
    top = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    headers = {separator: _find_header(_csv_rows(path, top, separator), is_known) for separator in SEPARATORS}
    separator = max(headers, key=lambda separator: _count_known(headers[separator][1], is_known))
    return Sheet(f"{path}: line ", *headers[separator], _csv_rows(path, text, separator, strict=True), separator)


def _csv_rows(path: Path, text: str, separator: str, strict: bool = False) -> Iterator[NumberedRow]:
    """Yields each row with the line that it starts on."""
    # A cell with a score for each second of a long video is past the csv module's own limit.
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    previous, line = 0, 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            previous, line = line, reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}: a quote is out of place in the row after line {previous}: {error}") from None


def _find_header(rows: Iterable[NumberedRow], is_known: IsKnown) -> NumberedRow:
    """Returns the number and the names of the first row that names the most known columns."""
    named = ((number, [column_name(cell) for cell in cells]) for number, cells in itertools.islice(rows, HEADER_WITHIN))
    return max(named, key=lambda row: _count_known(row[1], is_known), default=(0, []))


def _count_known(header: Iterable[str], is_known: IsKnown) -> int:
    return sum(map(is_known, set(header)))


def column_name(cell: str) -> str:
    """Normalises a header cell, so that `Start time (s)` becomes `start_time`."""
    return re.sub(r"[\s-]+", "_", re.sub(r"\s*\((s|sec|seconds|mm:ss)\)$", "", visible(cell).strip().lower()))


def visible(text: str) -> str:
    """Removes zero-width spaces, soft hyphens, direction marks, variation selectors and the like."""
    if text.isascii() and text.isprintable():
        return text
    kept = (one for one in text if one.isspace() or unicodedata.category(one) not in ("Cc", "Cf"))
    return re.sub("[\ufe00-\ufe0f]", "", "".join(kept))


class _ExcelTime(NamedTuple):
    length: datetime.timedelta
    shows_seconds: bool


_Cells = list[list[str | _ExcelTime | None]]
"""The cells of a worksheet. None is a cell that is stored without a value."""


def read_workbook(path: Path, is_known: IsKnown, skipped: Counter[str]) -> Sheet:
    """Reads the one worksheet that has a header. Several are refused, since any of them or all might be meant."""
    book = _load_workbook(path, computed=True)
    headers = {}
    for title, cells in book.items():
        words = ([cell if isinstance(cell, str) else "" for cell in row] for row in cells)
        headers[title] = _find_header(enumerate(words, 1), is_known)
    known = {title: _count_known(header, is_known) for title, (_, header) in headers.items()}
    if len(tables := [title for title in book if known[title] > 1]) > 1:
        raise UserError(f"{path}: the sheets {', '.join(tables)} each hold a table; keep one, or join them in one")
    title = max(book, key=known.__getitem__)
    skipped.update(f"sheet named {other}" for other in book if other != title and any(map(any, book[other])))
    cells = book[title]
    header_number, header = headers[title]
    prefix = f"{path}: sheet {title}, row "
    columns = [index for index, name in enumerate(header) if is_known(name)]

    # A formula that no spreadsheet has computed has no value, and a blank span would make its row a negative.
    blanks = [(row, at) for row, values in enumerate(cells) for at in columns if values[at : at + 1] == [None]]
    formulas = _load_workbook(path, computed=False)[title] if blanks else []
    for row, column in blanks:
        if formulas[row][column]:
            raise UserError(
                f"{prefix}{row + 1}: {header[column]} is a formula with no stored value; "
                "open the workbook in a spreadsheet and save it"
            )

    # A header that names hours says more than a cell's format does.
    ambiguous = {index for index in columns if not re.search(r"h:m|hms", header[index])}
    return Sheet(prefix, header_number, header, enumerate(_as_typed(cells, header_number, ambiguous), 1))


def _load_workbook(path: Path, computed: bool) -> dict[str, _Cells]:
    import openpyxl

    try:
        # The warnings are about styles and extensions, which hold no cell.
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=computed)) as book,
        ):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state too small a size, which would cut the table short.
            return {sheet.title: [[*map(_cell_value, row)] for row in sheet.iter_rows()] for sheet in book.worksheets}
    except Exception as error:  # A damaged file fails in the ZIP, XML or workbook layer, each with its own errors.
        cause = getattr(error, "strerror", None) or f"not a readable Excel workbook ({error})"
        raise UserError(f"{path}: {cause}") from None


def _cell_value(cell: Any) -> str | _ExcelTime | None:
    value = cell.value
    if value is None:
        return None if cell.data_type == "n" and hasattr(cell, "coordinate") else ""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        return _ExcelTime(value, "s" in re.sub(r'\[\$.*?\]|".*?"', "", cell.number_format).lower())
    return str(value).strip()


def _as_typed(cells: _Cells, header_number: int, columns: set[int]) -> Iterator[list[str]]:
    """Turns cells into the text that was typed. Excel takes 1:05 for hours and minutes, but its format shows that.

    From 24:00 on, Excel picks a format with seconds, so those cells go by the other times in `columns`.
    All other columns keep their times as Excel holds them.
    """
    minute = datetime.timedelta(minutes=1)
    body = (cell for row in cells[header_number:] for index, cell in enumerate(row) if index in columns)
    short = [cell for cell in body if isinstance(cell, _ExcelTime) and not cell.shows_seconds]
    two_parts = bool(short) and not any(cell.length % minute for cell in short)

    def text(index: int, cell: str | _ExcelTime | None) -> str:
        if not isinstance(cell, _ExcelTime):
            return cell or ""
        minutes, rest = divmod(cell.length, minute)
        typed = f"{minutes // 60}:{minutes % 60:02}"
        if two_parts and index in columns and not rest and (not cell.shows_seconds or cell.length.days > 0):
            return typed
        return f"{typed}:{rest.total_seconds():06.3f}".removesuffix(".000")

    return ([text(index, cell) for index, cell in enumerate(row)] for row in cells)
