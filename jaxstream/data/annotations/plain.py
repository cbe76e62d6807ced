"""Reads the plain format from a sheet, a JSON Lines file or a user's function, and merges its rows into items.

The rows of one video and query become one item, so that no row's marks are zeros in another row's example.
"""

import contextlib
import functools
import inspect
import itertools
import math
import os
import posixpath
import reprlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxstream.config import exact, load_function
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import RELEVANCE, MarkedScores, Marks, Scores, Spans
from jaxstream.data.annotations.plain_columns import ColumnReader, is_known
from jaxstream.data.annotations.plain_row import PlainRow, RowParser
from jaxstream.data.annotations.schema import DatasetSource
from jaxstream.data.annotations.tables import Records, json_lines, json_records, read_csv, read_workbook, visible
from jaxstream.data.example import Message
from jaxstream.errors import UserError

Mark = tuple[float, ...]
Member = TypeVar("Member")
_PLAIN_PUNCTUATION = str.maketrans("‘’“”‐‑–—", "''\"\"----")


class _PlacedRow(NamedTuple):
    number: int
    place: str
    row: PlainRow
    as_hours: bool
    """Whether its times may be minutes and seconds that a spreadsheet saved as hours and minutes."""
    implied_marks: Sequence[Mark]
    """A reply's span, and spans under another format's name. They are marks only if the query has other marks."""


def read_file(source: DatasetSource) -> Iterator[Item]:
    path = source.entry.anno_file
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _read_records(json_lines(path, source.problems), source)
        case ".json":
            return _read_records(json_records(path), source)
        case ".xls" | ".ods" | ".numbers":
            raise UserError(f"{path}: save the sheet as .xlsx or CSV, and name that file")
        case ".xlsx" | ".xlsm":
            sheet = read_workbook(path, is_known, source.skipped)
        case _:
            sheet = read_csv(path, is_known)
    if not {"video", "query", "messages"} & set(sheet.header):
        raise UserError(f"{path}: the header has no column video")
    return _read_records(sheet.records(sheet.header, source.problems), source)


def read_with_function(source: DatasetSource) -> Iterator[Item]:
    """Calls `function(anno_file, **options)`, which yields rows of the plain format as dictionaries."""
    name = source.entry.dataset_cls
    function = load_function(name, f"{source.place}: dataset_cls")
    try:
        call = inspect.signature(function).bind(source.entry.anno_file, **source.entry.options)
    except TypeError as error:
        raise UserError(f"{source.place}: the options do not fit {name}: {error}") from None
    rows = function(*call.args, **call.kwargs)
    if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
        raise UserError(f"{source.place}: {name} should yield a dictionary for each row")
    return _read_records(((f"{name}: row {number}", row) for number, row in enumerate(rows, 1)), source)


def _read_records(records: Records, source: DatasetSource) -> Iterator[Item]:
    columns = ColumnReader(source)
    parser = RowParser(source)
    rows: list[_PlacedRow] = []
    for place, record in records:
        if not isinstance(record, Mapping):
            source.problems.append(f"{place}: it is {reprlib.repr(record)}: should be an object")
            continue
        cells, unread = columns.split(record, place)
        if not (row := parser.parse(cells, place)):
            continue
        implied: list[Any] = []
        for cell in columns.take_spans(unread):
            spans = {"video": row.video, "query": row.query, "source_fps": row.source_fps, "spans": cell}
            if row.video and row.query and (parsed := parser.parse(spans, place)):
                implied += parsed.spans or []
        if row.text and (span := row.span()):
            implied.append(span)
        columns.look_for_marks(cells, unread, place, row)
        rows.append(_PlacedRow(len(rows), place, row, _may_be_minutes_as_hours(cells), implied))
    points = [placed.place for placed in rows if placed.row.time is not None and not placed.row.text]
    if columns.has_text:
        advice = "a time needs a text; to mark a point, give it as start and end"
        source.problems.extend(f"{place}: {advice}" for place in points)
    has_negatives = columns.has_labels or bool(points)
    columns.report(has_negatives)
    return _with_default_ids(_merge_rows(rows, has_negatives, source), rows)


def _may_be_minutes_as_hours(cells: Mapping[str, Any]) -> bool:
    """Tells whether the row has times in three parts, and each of them ends in :00."""
    times = [cells.get(name) for name in ("start", "end", "time")]
    clocks = [time for time in times if isinstance(time, str) and time.count(":") == 2]
    return any(clock.strip("0:") for clock in clocks) and all(clock.endswith(":00") for clock in clocks)


def _with_default_ids(items: Mapping[int, Item], rows: Sequence[_PlacedRow]) -> Iterator[Item]:
    """Yields the items in the order of their first rows, and names those that have no id after that row."""
    seen: Counter[str] = Counter()
    for number in sorted(items):
        item, first = items[number], rows[number].row
        if item.id == "":
            name = f"{first.video}: {first.query}" if first.video and first.query else first.video or "text"
            seen[name] += 1
            item.id = name if seen[name] == 1 else f"{name}#{seen[name]}"
        yield item


def _merge_rows(rows: Sequence[_PlacedRow], has_negatives: bool, source: DatasetSource) -> dict[int, Item]:
    """Returns each item by the number of its first row. With `has_negatives`, an unanswered query matches no frame."""
    with_video = ((placed.row.video, placed.row.query, placed) for placed in rows if placed.row.video)
    groups = list(_group_by_video_and_query(with_video, source.entry.video_root))
    marked_queries = set()
    for _, query, members in groups:
        marks = (RELEVANCE in one.row.spans_by_head() or (has_negatives and one.row.is_bare) for one in members)
        if query not in marked_queries and any(marks):
            marked_queries.add(query)
    items = {one.number: _merged_item(None, [one], source.problems) for one in rows if not one.row.video}
    for video, query, members in groups:
        # A row with `messages` is an item of its own, but it shares the marks of its group.
        parts = [[placed] for placed in members if placed.row.messages]
        if rest := [placed for placed in members if not placed.row.messages]:
            parts.append(rest)
        for part in parts:
            items[part[0].number] = _merged_item(video, part, source.problems, query in marked_queries, has_negatives)
        if len(parts) > 1:
            _share_marks([items[part[0].number] for part in parts])
    return items


def _merged_item(
    video: str | None,
    rows: Sequence[_PlacedRow],
    problems: list[str],
    query_has_marks: bool = False,
    has_negatives: bool = False,
) -> Item:
    query = rows[0].row.query
    spans: dict[str, list[Mark]] = {}
    scores: dict[str, Scores] = {}
    messages: list[Message] = []
    places: dict[object, str] = {None: rows[0].place}
    use_implied_marks = query_has_marks and all(placed.row.scores is None for placed in rows)
    rate = None
    for _, place, row, _, implied_marks in rows:
        for message in row.all_messages():
            messages.append(message)
            places.setdefault(message, place)
        if rate and row.source_fps not in (None, rate):
            problems.append(f"{place}: source_fps differs from an earlier row's")
        rate = rate or row.source_fps
        row_spans = row.spans_by_head()
        if use_implied_marks and implied_marks:
            row_spans = row_spans | {RELEVANCE: [*row_spans.get(RELEVANCE, []), *implied_marks]}
        for head, more in row_spans.items():
            spans.setdefault(head, []).extend(more)
            places.update(dict.fromkeys(more, place))
        for head, values in row.scores_by_head().items():
            if head in scores:
                problems.append(f"{place}: an earlier row gave {head} scores for this video and query")
            scores[head] = MarkedScores(np.array(values, np.float32), exact(row.scores_fps))
            places[head] = place
        if both := [head for head in scores if spans.get(head)]:
            problems.append(f"{place}: this video and query have both spans and scores for {both[0]}")
            break
    if RELEVANCE in scores:
        problems.extend(_spans_that_score_zero(rows, scores[RELEVANCE], places[RELEVANCE]))
    if has_negatives and query and not messages:
        spans.setdefault(RELEVANCE, [])
    labels: dict[str, Spans | Scores] = {head: Marks(list(dict.fromkeys(found))) for head, found in spans.items()}
    id = next((placed.row.id for placed in rows if placed.row.id is not None), "")
    as_hours = [placed.place for placed in rows if placed.as_hours]
    source_fps = exact(rate) if rate else None
    return Item(video, query, labels | scores, messages, id, source_fps=source_fps, places=places, as_hours=as_hours)


def _spans_that_score_zero(rows: Sequence[_PlacedRow], scores: Scores, scores_place: str) -> Iterator[str]:
    """Scores are a query's whole label, so a span beside them has to agree with them."""
    rate = scores.rate or 1
    for placed in rows:
        for start, end, *score in placed.implied_marks:
            first = math.floor(exact(start) * rate)
            inside = scores.values[first : max(first + 1, math.ceil(exact(end) * rate))]
            if score != [0] and (inside == 0).any() and not (inside > 0).any():
                yield (
                    f"{placed.place}: the span from {start:g} s to {end:g} s would train as a negative, since its "
                    f"scores are 0 ({scores_place}); raise them, or drop the span and give any reply a time"
                )


def share_between_files(files: Sequence[tuple[DatasetSource, Sequence[Item]]], problems: list[str]) -> None:
    """Items of one video and query stay in their data sets, and each gets the spans of all."""
    if len(files) < 2:
        return
    real_path = functools.cache(os.path.realpath)
    labelled = (
        (real_path(source.entry.video_root / item.video), item.query, (source.name, item))
        for source, items in files
        for item in items
        if item.video and item.labels
    )
    for _, _, members in _group_by_video_and_query(labelled, Path("/")):
        if len({name for name, _ in members}) > 1:
            for (name, one), (other_name, other) in itertools.combinations(members, 2):
                if name != other_name:
                    problems.extend(_disagreements(one, other))
            _share_marks([item for _, item in members])


def _disagreements(one: Item, other: Item) -> Iterator[str]:
    """Spans can be joined. Scores cannot, so they must be above 0 at the same times."""
    for head in sorted(one.labels.keys() & other.labels.keys()):
        first, second = one.labels[head], other.labels[head]
        if isinstance(first, Scores) and isinstance(second, Scores):
            agree = first.rate == second.rate and not any(
                (a == 0 and b > 0) or (a > 0 and b == 0) for a, b in zip(first.values, second.values, strict=False)
            )
        else:
            agree = isinstance(first, Spans) and isinstance(second, Spans)
        if not agree and not (first.is_all_zero and second.is_all_zero):
            here, there = (item.places.get(head, item.places[None]) for item in (other, one))
            yield (
                f"{here}: this video and query have other {head} labels in {there}, and scores cannot be joined "
                "with them; keep one of the two"
            )


def _share_marks(items: Sequence[Item]) -> None:
    """Gives each item the spans of all, for the heads that it has spans for, together with their rows."""
    places: dict[str, dict[Mark, str]] = defaultdict(dict)
    for item in items:
        for head, track in item.labels.items():
            if isinstance(track, Spans):
                places[head] |= {tuple(span): item.places[span] for span in track.spans}
    as_hours = list(dict.fromkeys(place for item in items for place in item.as_hours))
    for item in items:
        shared = {head: Marks(list(places[head])) for head, track in item.labels.items() if isinstance(track, Marks)}
        item.labels = {**item.labels, **shared}
        item.places = {**item.places, **{span: place for head in shared for span, place in places[head].items()}}
        rows = set(item.places.values())
        item.as_hours = [place for place in as_hours if place in rows or place in item.as_hours]


def _group_by_video_and_query(
    members: Iterable[tuple[str, str | None, Member]], root: Path
) -> Iterator[tuple[str, str, list[Member]]]:
    """Groups (video, query, member) triples whatever their spelling. Yields each group's video, query and members."""
    folder = root.absolute().as_posix()
    video_key = functools.cache(lambda video: _fold(posixpath.normpath(posixpath.join(folder, video))))
    query_key = functools.cache(lambda query: _fold(query).translate(_PLAIN_PUNCTUATION).rstrip(" .!?。") or query)
    groups = defaultdict(list)
    for video, query, member in members:
        groups[video_key(video), query_key(query or "")].append((video, member))
    for (_, query), group in groups.items():
        files = _files_named(root, list(dict.fromkeys(video for video, _ in group)))
        for file in dict.fromkeys(files.values()):
            yield file, query, [member for video, member in group if files[video] == file]


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", visible(text)).casefold().split())


def _files_named(root: Path, names: Sequence[str]) -> dict[str, str]:
    """Maps each spelling to the first that opens the same file. One that opens none joins the first that opens any."""
    if len(names) == 1:
        return {names[0]: names[0]}
    first: dict[tuple[int, int], str] = {}
    found = {}
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            status = (root / name).stat()
            found[name] = first.setdefault((status.st_dev, status.st_ino), name)
    return {name: found.get(name) or next(iter(found), names[0]) for name in names}
