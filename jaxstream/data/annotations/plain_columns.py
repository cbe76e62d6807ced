"""Decides what each column of the plain format means, in which unit, and whether an unread one hides marks."""

import contextlib
import difflib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.annotations.labels import RELEVANCE
from jaxstream.data.annotations.plain_row import COLUMNS, HEAD_COLUMN, PlainRow
from jaxstream.data.annotations.schema import COUNTS_FRAMES, UNITS, DatasetSource, parse_time
from jaxstream.data.annotations.tables import UNNAMED, column_name
from jaxstream.files import parse_json

_ALIASES = {"start_time": "start", "end_time": "end", "relevance_spans": "spans", "relevance_scores": "scores"}
_LABEL_COLUMNS = {"start", "end", "spans", "scores"}
_TIME_COLUMNS = {*_LABEL_COLUMNS, "time", "messages"}
_OTHER_SPAN_NAMES = {"timestamps", "segments", "relevant_windows", "intervals", "moments", "time_spans", "timespans"}

_HOURS_AND_MINUTES = "h:mm"
_HEADER_UNITS = {
    "": rf"{UNITS['s']}|(h+:)?m+:s+([.,:;][a-z0]+)?|hms|timecode|tc|",
    _HOURS_AND_MINUTES: r"h+:m+",
    "frames": r"frames?",
    **{unit: UNITS[unit] for unit in ("h", "min", "ms")},
}
_TIME_HEADER = re.compile(r"(start|end|time|spans)(?:_?time)?(?:[_,/]*[(\[]?(?:in_)?(.*?)\.?[)\]]?)")
_RATE_NAME = re.compile(r"(\w+_)?(fps|frame_?rate)")
_NEAR_SECONDS = 2

_SPAN_LIST = re.compile(r"\[\s*[\[(]\s*['\"]?\d[\d:.;]*[a-z ]*['\"]?\s*,\s*['\"]?\d[\d:.;]*[a-z ]*['\"]?\s*[\]),]")
_TIME_NAME = re.compile(r"time_?stamps?|timecode|ts|tc|t\d?|s|e|when|at|from|begin|onset|frame|span")
"""Matches a whole name that can only mean a moment."""
_TIME_WORD = re.compile(
    rf"(^|_)({_TIME_NAME.pattern}|(start|begin)(s|ms|secs?|frame)?|offset|in|time\w*|secs?|seconds?|frames)(_|$)"
)
_OTHER_WORD = re.compile(
    r"(^|_)(note|comment|remark|description|title|result|score|duration|length|total|count|spent"
    r"|date|created|updated|modified|uploaded|added|checked|reviewed)s?(_|$)"
)
_DATE = re.compile(r"\d{1,4}([-.])\d\d?\1\d|(?<![\d.,])(\d{9,}|(19|20)\d{6})")
_NUMBER = re.compile(r"\d+(?:[:.]\d+)*")
_FILLING = re.compile(rf"(?<=\d)\s*(?:{'|'.join(UNITS.values())}|frames?)(?![a-z])|\bto\b|[\s:.,;–\[\]()'\"-]")


class _ColumnPlan(NamedTuple):
    """How to read the records that have one set of keys."""

    read: dict[Any, tuple[str, str]]
    """The format's column and the unit for each key that is read."""
    unread: dict[Any, str]
    repeated: list[str]
    spare: list[Any]
    """The unread keys that the format knows as times."""


def is_known(name: str) -> bool:
    return bool(_standard_column(name) or _alternative_column(name))


def _standard_column(name: str) -> str | None:
    name = _ALIASES.get(name, name)
    return name if name in COLUMNS or (HEAD_COLUMN.fullmatch(name) and name not in _OTHER_SPAN_NAMES) else None


def _alternative_column(name: str) -> tuple[str, str] | None:
    """Returns the column and the unit for a header with a unit, or for another format's name for spans."""
    if name in _OTHER_SPAN_NAMES:
        return "spans", ""
    if parts := _TIME_HEADER.fullmatch(name):
        for unit, pattern in _HEADER_UNITS.items():
            if re.fullmatch(pattern, parts[2]) and not (unit and parts[1] == "spans"):
                return parts[1], unit
    return None


def _plan_columns(keys: tuple[Any, ...]) -> _ColumnPlan:
    """An alternative column is read only if no standard column gives the same times."""
    names = {key: column_name(str(key)) for key in keys}
    read = {key: (column, "") for key, name in names.items() if (column := _standard_column(name))}
    taken = [column for column, _ in read.values()]
    repeated = [column for column in dict.fromkeys(taken) if taken.count(column) > 1]
    others = {key: found for key, name in names.items() if key not in read and (found := _alternative_column(name))}
    for key in sorted(others, key=lambda key: others[key][0] not in ("start", "end")):
        column = others[key][0]
        rivals = {"spans", "scores"} if column in ("start", "end") else _TIME_COLUMNS
        if column not in taken and rivals.isdisjoint(taken):
            read[key] = others[key]
            taken.append(column)
    unread = {key: name for key, name in names.items() if key not in read}
    return _ColumnPlan(read, unread, repeated, [key for key in others if key in unread])


class ColumnReader:
    """Reads the columns of one file, and keeps track of those that it does not read."""

    def __init__(self, source: DatasetSource) -> None:
        self._source = source
        self._plans: dict[tuple[Any, ...], _ColumnPlan] = {}
        self._first_places: dict[str, str] = {}
        self._read: set[str] = set()
        self._used: set[str] = set()
        self._away_from_marks: Counter[str] = Counter()
        self._suspects: list[tuple[str, str, bool]] = []

    @property
    def has_labels(self) -> bool:
        """With no column for labels, rows without spans are unlabelled and not negative."""
        return not self._read.isdisjoint(_LABEL_COLUMNS)

    @property
    def has_text(self) -> bool:
        return "text" in self._read

    def split(self, record: Mapping[Any, Any], place: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns a record's cells under the format's names and with their units, and then its unread cells."""
        plan = self._plan_of(tuple(record), place)
        for column in plan.repeated:
            self._source.problems.append(f"{place}: {column} is given twice")
        if any(_holds_a_time(record[key]) for key in plan.spare) and all(
            _is_blank(record[key]) for key, (column, _) in plan.read.items() if column in _TIME_COLUMNS
        ):
            # This row gives its times only in spare columns, so it is planned again without its blank cells.
            filled = [key for key in record if not _is_blank(record[key])]
            before, plan = plan, self._plan_of(tuple(filled), place)
            self._used.update(before.unread[key] for key in before.spare if key in plan.read)
        cells = {}
        for key, (column, unit) in plan.read.items():
            value = _as_python(record[key])
            cells[column] = _with_unit(value, unit) if unit else value
        unread = {name: _as_python(record[key]) for key, name in plan.unread.items() if not _is_blank(record[key])}
        rate = next(filter(_RATE_NAME.fullmatch, unread), None)
        if rate and _is_blank(cells.get("source_fps")) and COUNTS_FRAMES.search(str(cells)):
            cells["source_fps"] = unread.pop(rate)
            self._used.add(rate)
        return cells, unread

    def _plan_of(self, keys: tuple[Any, ...], place: str) -> _ColumnPlan:
        if (plan := self._plans.get(keys)) is None:
            plan = self._plans[keys] = _plan_columns(keys)
            self._first_places = dict.fromkeys(plan.unread.values(), place) | self._first_places
            self._read.update(column for column, _ in plan.read.values())
        return plan

    def take_spans(self, unread: dict[str, Any]) -> list[Any]:
        """Removes the cells that give spans under another format's name, beside a row's own times."""
        names = [
            name
            for name, value in unread.items()
            if name in _OTHER_SPAN_NAMES
            and (_SPAN_LIST.match(str(value)) or (_is_range(value) and re.search("[-–]", str(value))))
        ]
        self._used.update(names)
        return [unread.pop(name) for name in names]

    def look_for_marks(self, cells: Mapping[str, Any], unread: Mapping[str, Any], place: str, row: PlainRow) -> None:
        """Notes times that are not read. They matter most in a bare row, which would count as a negative example."""
        is_bare = row.is_bare
        for name, value in unread.items():
            if name == UNNAMED and _is_range(value):
                self._source.problems.append(f"{place}: {value} stands under no header; give each span its own row")
            elif not (times := _times_in(name, value)):
                continue
            elif is_bare:
                is_certain = bool(_TIME_NAME.fullmatch(name) or _SPAN_LIST.match(str(value)))
                self._suspects.append((place, name, is_certain))
            else:
                self._away_from_marks[name] += -1 if _lies_at_a_mark(times[0], row) else 1
        for name in cells:
            head = is_bare and HEAD_COLUMN.fullmatch(name)
            if head and cells[name] and difflib.get_close_matches(head[1], [RELEVANCE], cutoff=0.7):
                self._suspects.append((place, name, True))

    def report(self, has_negatives: bool) -> None:
        """Names each column that is not read. It is a problem if it looks misspelt, or holds a negative row's times."""
        source = self._source
        for place, name, is_certain in self._suspects:
            # Times that marked rows have too, mostly away from their marks, are something else, such as a kick-off.
            if has_negatives and (is_certain or self._away_from_marks[name] <= 0):
                source.problems.append(
                    f"{place}: {name or 'a column with no name'} holds times, but is not read, so the row would count "
                    "as a negative example; put them under start and end or under spans, or give [] as its spans"
                )
        for name, place in self._first_places.items():
            if not is_known(name) and (nearest := difflib.get_close_matches(name, COLUMNS, n=1, cutoff=0.8)):
                source.problems.append(f"{place}: unknown column {name}; did you mean {nearest[0]}? If not, rename it")
            elif name not in self._used:
                source.skipped[f"column named {name}" if name else "column with no name"] = 1


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _holds_a_time(value: Any) -> bool:
    """A negative row may be filled in with 0, -1 or a word."""
    return bool(re.match(r"(?!-).*[1-9]", str(value).strip(), re.DOTALL))


def _lies_at_a_mark(time: float, row: PlainRow) -> bool:
    spans = [*(row.spans or []), *filter(None, [row.mark()])]
    return any(span[0] - _NEAR_SECONDS <= time <= span[1] + _NEAR_SECONDS for span in spans)


def _with_unit(value: Any, unit: str) -> Any:
    text = str(value).strip()
    if unit == _HOURS_AND_MINUTES:
        return f"{text}:00" if text.count(":") == 1 else value
    return f"{text} {unit}" if re.fullmatch(r"[\d.,]+", text) else value


def _times_in(name: str, value: Any) -> list[float]:
    """Finds times in an unread cell. Any number counts under a name for time, and elsewhere a clock or a range."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        with contextlib.suppress(ValueError):
            value = parse_json(value)
    if isinstance(value, Mapping):
        return [time for key, member in value.items() for time in _times_in(column_name(str(key)), member)]
    if isinstance(value, list | tuple) and any(isinstance(member, Mapping) for member in value):
        return [time for member in value for time in _times_in(name, member)]
    if _OTHER_WORD.search(name) or not (numbers := _numbers_in(value)):
        return []
    is_named = _TIME_NAME.fullmatch(name) or (_TIME_WORD.search(name) and any(numbers))
    text = str(value).strip()
    return numbers if is_named or re.search(r"\d:[0-5]\d", text) or _SPAN_LIST.match(text) or _is_range(value) else []


def _numbers_in(value: Any) -> list[float]:
    """Returns the first two numbers of a cell that holds nothing but times, with each clock in seconds."""
    text = str(value).strip().lower()
    if text.startswith("-") or _DATE.search(text) or not _FILLING.sub("", text).isdecimal():
        return []
    return [_seconds(number) for number in _NUMBER.findall(text)[:2]]


def _seconds(number: str) -> float:
    try:
        return parse_time(number)
    except ValueError:  # It is a timecode, whose frames make no difference here.
        return sum(float(part) * 60**place for place, part in enumerate(reversed(re.split(r"[:.]", number)[:3])))


def _is_range(value: Any) -> bool:
    numbers = _numbers_in(value)
    return len(numbers) > 1 and numbers[0] < numbers[1] and not re.fullmatch(r"\d+,\d+|\w+", str(value))
