"""The plain format: rows of a sheet or a JSON Lines file, or from a user's function, checked one by one."""

import inspect
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxstream.data.annotations.columns import Columns, is_known
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.merging import Placed, merged_items
from jaxstream.data.annotations.row import Row
from jaxstream.data.annotations.source import Source, checked
from jaxstream.data.annotations.tables import MissingColumns, Table, csv_table, json_lines, json_records
from jaxstream.data.annotations.timecodes import Timecodes
from jaxstream.data.annotations.workbook import workbook_table
from jaxstream.errors import UserError
from jaxstream.plugins import load_function

Records = Iterable[tuple[str, Any]]


def read_plain(source: Source) -> Iterator[Item]:
    path = source.entry.anno_file
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _items(json_lines(path, source.problems), source)
        case ".json":
            return _items(json_records(path), source)
        case ".xlsx" | ".xlsm":
            return _items(_records(workbook_table(path, is_known, source.skipped), path, source), source)
        case ".xls" | ".ods" | ".numbers":
            raise UserError(f"{path}: save the sheet as .xlsx or CSV, and name that file")
    return _items(_records(csv_table(path, is_known), path, source), source)


def _records(table: Table, path: Path, source: Source) -> Records:
    if not {"video", "query", "messages"} & set(table.header):
        raise MissingColumns(path, ["video"])
    return table.records(table.header, source.problems)


def read_with_function(source: Source) -> Iterator[Item]:
    """`function(anno_file, **options)` yields rows of the plain format, as dictionaries."""
    name = source.entry.dataset_cls
    function = load_function(name, f"{source.place}: dataset_cls")
    try:
        call = inspect.signature(function).bind(source.entry.anno_file, **source.entry.options)
    except TypeError as error:
        raise UserError(f"{source.place}: the options do not fit {name}: {error}") from None
    rows = function(*call.args, **call.kwargs)
    if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
        raise UserError(f"{source.place}: {name} should yield a dictionary for each row")
    return _items(((f"{name}: row {number}", row) for number, row in enumerate(rows, 1)), source)


def _items(records: Records, source: Source) -> Iterator[Item]:
    columns, timecodes = Columns(source), Timecodes(source.entry.video_root, source.entry.source_fps)
    rows = []
    for place, record in records:
        if not isinstance(record, Mapping):
            source.problems.append(f"{place}: it is {reprlib.repr(record)}: should be an object")
            continue
        cells, unread = columns.split(record, place)
        if row := _row(cells, place, timecodes, source):
            others = [_spans_beside(row, cell, place, timecodes, source) for cell in columns.take_spans(unread)]
            columns.look_for_marks(cells, unread, place, row)
            beside = [span for spans in others for span in spans]
            rows.append(Placed(place, row, _may_be_minutes_as_hours(cells), beside))
    points = [placed.place for placed in rows if placed.row.is_point]
    if columns.has_text:
        source.problems.extend(
            f"{place}: a time needs a text; to mark a point, give it as start and end" for place in points
        )
    has_negatives = columns.has_labels or bool(points)
    columns.report(has_negatives)
    return merged_items(rows, has_negatives, source)


def _row(cells: dict[str, Any], place: str, timecodes: Timecodes, source: Source) -> Row | None:
    try:
        return Row.model_validate(cells)
    except ValidationError:
        pass  # Timecodes are looked for only now, so that other rows pay nothing for them.
    try:
        return checked(Row, timecodes.in_seconds(cells), place, source.problems)
    except ValueError as error:
        source.problems.append(f"{place}: {error}")
        return None


def _spans_beside(row: Row, cell: Any, place: str, timecodes: Timecodes, source: Source) -> list[Any]:
    if not (row.video and row.query):
        return []
    cells = {"video": row.video, "query": row.query, "source_fps": row.source_fps, "spans": cell}
    return (found.spans or []) if (found := _row(cells, place, timecodes, source)) else []


def _may_be_minutes_as_hours(cells: Mapping[str, Any]) -> bool:
    """Whether the row has times in three parts, and each of them ends in :00."""
    clocks = [
        cell for name in ("start", "end", "time") if isinstance(cell := cells.get(name), str) and cell.count(":") == 2
    ]
    return bool(clocks) and all(cell.endswith(":00") for cell in clocks) and any(cell.strip("0:") for cell in clocks)
