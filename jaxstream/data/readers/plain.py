"""The plain format: rows of a CSV or JSON Lines file, or from a user's function, merged into items."""

import difflib
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxstream.config import exact
from jaxstream.data.readers.item import Item, Said, Scores, Spans
from jaxstream.data.readers.row import ALIASES, COLUMNS, HEAD_COLUMN, LABEL_COLUMNS, Row
from jaxstream.data.readers.source import Source, checked
from jaxstream.data.readers.tables import column_name, csv_table, json_lines, json_records
from jaxstream.data.readers.timeline import RELEVANCE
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
        case ".xlsx" | ".xls" | ".ods" | ".numbers":
            raise UserError(f"{path}: save the sheet as CSV (UTF-8), and name that file")
    return _items(csv_table(path, COLUMNS | ALIASES.keys(), source.problems), source)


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
    groups: dict[object, list[tuple[str, Row]]] = {}
    columns: dict[str, str] = {}
    for number, (place, record) in enumerate(records):
        if isinstance(record, Mapping):
            record = _renamed(record, place, source.problems)
            columns = dict.fromkeys(record, place) | columns
        if row := checked(Row, record, place, source.problems):
            stands_alone = row.messages or not row.video
            key = number if stands_alone else (row.video, (row.query or "").casefold())
            groups.setdefault(key, []).append((place, row))
    _check_columns(columns, source)
    # With no column for them, rows without spans are unlabelled and not negative.
    has_relevance = bool(columns.keys() & LABEL_COLUMNS)
    seen: Counter[str] = Counter()
    for rows in groups.values():
        item = _merged(rows, has_relevance, source)
        if item.id == "":
            name = f"{item.video}: {item.query}" if item.video and item.query else item.video or "text"
            seen[name] += 1
            item.id = name if seen[name] == 1 else f"{name}#{seen[name]}"
        yield item


def _renamed(record: Mapping[Any, Any], place: str, problems: list[str]) -> dict[str, Any]:
    renamed = {}
    for key, value in record.items():
        name = ALIASES.get(name := column_name(str(key)), name)
        if name in renamed:
            problems.append(f"{place}: {name} is given twice")
        renamed[name] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return renamed


def _check_columns(columns: Mapping[str, str], source: Source) -> None:
    for name, place in columns.items():
        if name in COLUMNS or HEAD_COLUMN.fullmatch(name):
            continue
        if nearest := difflib.get_close_matches(name, COLUMNS, n=1, cutoff=0.8):
            source.problems.append(f"{place}: unknown column {name}; did you mean {nearest[0]}? If not, rename it")
        else:
            source.skipped[f"column named {name}"] = 1


def _merged(rows: list[tuple[str, Row]], has_relevance: bool, source: Source) -> Item:
    first = rows[0][1]
    spans: dict[str, list[tuple[float, ...]]] = {}
    scores: dict[str, Scores] = {}
    messages: list[Said] = []
    rate = None
    for place, row in rows:
        messages += row.said()
        if rate and row.source_fps not in (None, rate):
            source.problems.append(f"{place}: source_fps differs from an earlier row's")
        rate = rate or row.source_fps
        for head, more in row.spans_by_head().items():
            spans.setdefault(head, []).extend(more)
        for head, values in row.scores_by_head().items():
            if head in scores:
                source.problems.append(f"{place}: an earlier row gave {head} scores for this video and query")
            scores[head] = Scores(np.array(values, np.float32), exact(row.scores_fps))
        if both := [head for head in scores if spans.get(head)]:
            source.problems.append(f"{place}: this video and query have both spans and scores for {both[0]}")
            break
    if has_relevance and first.video and first.query and not messages:
        spans.setdefault(RELEVANCE, [])
    labels = {head: Spans(list(dict.fromkeys(found))) for head, found in spans.items()} | scores
    id = next((row.id for _, row in rows if row.id is not None), "")
    return Item(first.video, first.query, labels, messages, id, source_fps=exact(rate) if rate else None)
