"""The table in an Excel workbook, with each cell as the text that was typed into it."""

import datetime
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.data.annotations.tables import Table, find_header
from jaxstream.errors import UserError

_DAY = datetime.timedelta(days=1)
_MINUTE = datetime.timedelta(minutes=1)
_NAMES_HOURS = re.compile(r"h:m|hms")


class _Clock(NamedTuple):
    """A cell that Excel holds as a time."""

    length: datetime.timedelta
    shows_seconds: bool


_Sheet = list[list[str | _Clock | None]]
"""None is a cell that is stored without a value."""


def workbook_table(path: Path, is_known: Callable[[str], bool], skipped: Counter[str]) -> Table:
    """The one worksheet that has a header. Of several, any might be meant, or all, so they are refused."""
    sheets, tables = _sheets(path, computed=True), {}
    for title, sheet in sheets.items():
        words = ([cell if isinstance(cell, str) else "" for cell in row] for row in sheet)
        number, header = find_header(enumerate(words, 1), is_known)
        # A header that speaks of hours says more than a cell's format does.
        unsure = {index for index, name in enumerate(header) if is_known(name) and not _NAMES_HOURS.search(name)}
        rows = list(enumerate(_as_typed(sheet, number, unsure), 1))
        tables[title] = Table(f"{path}: sheet {title}, row ", number, header, rows)
    merit = {title: sum(map(is_known, set(table.header))) for title, table in tables.items()}
    if len(headed := [title for title in tables if merit[title] > 1]) > 1:
        raise UserError(f"{path}: the sheets {', '.join(headed)} each hold a table; keep one, or join them in one")
    chosen = max(tables, key=merit.__getitem__)
    for title in tables:
        if title != chosen and any(map(any, sheets[title])):
            skipped[f"sheet named {title}"] = 1
    _check_formulas(path, chosen, sheets[chosen], tables[chosen], is_known)
    return tables[chosen]


def _sheets(path: Path, computed: bool) -> dict[str, _Sheet]:
    import openpyxl

    try:
        # The warnings are about styles and extensions, which hold no cell.
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=computed)) as book,
        ):
            return {sheet.title: list(_cells(sheet)) for sheet in book.worksheets}
    except Exception as error:  # A damaged file fails in the ZIP, XML or workbook layer, each with its own errors.
        cause = getattr(error, "strerror", None) or f"not a readable Excel workbook ({error})"
        raise UserError(f"{path}: {cause}") from None


def _cells(sheet: Any) -> Iterator[list[str | _Clock | None]]:
    sheet.reset_dimensions()  # Some programs state too small a size, which would cut the table short.
    for row in sheet.iter_rows():
        yield [_content(cell) for cell in row]


def _content(cell: Any) -> str | _Clock | None:
    value = cell.value
    if value is None:
        return None if cell.data_type == "n" and hasattr(cell, "coordinate") else ""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        return _Clock(value, "s" in re.sub(r'\[\$.*?\]|".*?"', "", cell.number_format).lower())
    return str(value).strip()


def _as_typed(sheet: _Sheet, header_number: int, columns: set[int]) -> Iterator[list[str]]:
    """Excel takes a typed 1:05 for hours and minutes. Its format, h:mm, shows that no seconds were typed.

    From 24:00 on it picks a format with seconds, so those cells go by the other times in `columns`.
    All other columns keep their times as Excel holds them.
    """
    cells = (cell for row in sheet[header_number:] for index, cell in enumerate(row) if index in columns)
    short = [cell for cell in cells if isinstance(cell, _Clock) and not cell.shows_seconds]
    two_parts = bool(short) and not any(cell.length % _MINUTE for cell in short)

    def text(index: int, cell: str | _Clock | None) -> str:
        if not isinstance(cell, _Clock):
            return cell or ""
        minutes, rest = divmod(cell.length, _MINUTE)
        typed = f"{minutes // 60}:{minutes % 60:02}"
        if two_parts and index in columns and not rest and (not cell.shows_seconds or cell.length >= _DAY):
            return typed
        return f"{typed}:{rest.total_seconds():06.3f}".removesuffix(".000")

    return ([text(index, cell) for index, cell in enumerate(row)] for row in sheet)


def _check_formulas(path: Path, title: str, sheet: _Sheet, table: Table, is_known: Callable[[str], bool]) -> None:
    """A formula that no spreadsheet has computed has no value, and a blank span would make its row a negative."""
    known = [column for column, name in enumerate(table.header) if is_known(name)]
    blanks = [
        (row, column) for row, cells in enumerate(sheet) for column in known if cells[column : column + 1] == [None]
    ]
    formulas = _sheets(path, computed=False)[title] if blanks else []
    for row, column in blanks:
        if formulas[row][column]:
            raise UserError(
                f"{table.prefix}{row + 1}: {table.header[column]} is a formula with no stored value; "
                "open the workbook in a spreadsheet and save it"
            )
