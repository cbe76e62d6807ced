"""What each column of the plain format means, in which unit, and whether one that is not read hides marks."""

import difflib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.annotations.row import COLUMNS, HEAD_COLUMN, Row
from jaxstream.data.annotations.source import Source
from jaxstream.data.annotations.stray_times import SPAN_LIST, TIME_NAME, is_range, times_in
from jaxstream.data.annotations.tables import UNNAMED, column_name
from jaxstream.data.annotations.timeline import RELEVANCE
from jaxstream.data.annotations.times import COUNTS_FRAMES, UNITS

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


class _Meaning(NamedTuple):
    column: str
    unit: str = ""


class _Plan(NamedTuple):
    read: dict[Any, _Meaning]
    """By a record's own key."""
    unread: dict[Any, str]
    twice: list[str]
    spare: list[Any]
    """The unread keys that the format knows as times."""


def is_known(name: str) -> bool:
    return bool(_own_meaning(name) or _other_meaning(name))


def _own_meaning(name: str) -> _Meaning | None:
    name = _ALIASES.get(name, name)
    is_own = name in COLUMNS or (HEAD_COLUMN.fullmatch(name) and name not in _OTHER_SPAN_NAMES)
    return _Meaning(name) if is_own else None


def _other_meaning(name: str) -> _Meaning | None:
    """For a header with a unit, or the name that another format gives to spans."""
    if name in _OTHER_SPAN_NAMES:
        return _Meaning("spans")
    if parts := _TIME_HEADER.fullmatch(name):
        for unit, pattern in _HEADER_UNITS.items():
            if re.fullmatch(pattern, parts[2]) and not (unit and parts[1] == "spans"):
                return _Meaning(parts[1], unit)
    return None


def _plan(keys: tuple[Any, ...]) -> _Plan:
    """A column under another name is read only where the format's own names leave its times ungiven."""
    names = {key: column_name(str(key)) for key in keys}
    read = {key: meaning for key, name in names.items() if (meaning := _own_meaning(name))}
    taken = [meaning.column for meaning in read.values()]
    twice = [column for column in dict.fromkeys(taken) if taken.count(column) > 1]
    others = {key: meaning for key, name in names.items() if key not in read and (meaning := _other_meaning(name))}
    for key, meaning in sorted(others.items(), key=lambda pair: pair[1].column not in ("start", "end")):
        rivals = {"spans", "scores"} if meaning.column in ("start", "end") else _TIME_COLUMNS
        if meaning.column not in taken and rivals.isdisjoint(taken):
            read[key] = meaning
            taken.append(meaning.column)
    unread = {key: name for key, name in names.items() if key not in read}
    return _Plan(read, unread, twice, [key for key in others if key in unread])


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _holds_a_time(value: Any) -> bool:
    """A negative row may be filled in with 0, -1 or a word."""
    return bool(re.match(r"(?!-).*[1-9]", str(value).strip(), re.DOTALL))


def _lies_at_a_mark(time: float, row: Row) -> bool:
    spans = [*(row.spans or []), *filter(None, [row.mark()])]
    return any(span[0] - _NEAR_SECONDS <= time <= span[1] + _NEAR_SECONDS for span in spans)


def _with_unit(value: Any, unit: str) -> Any:
    text = str(value).strip()
    if unit == _HOURS_AND_MINUTES:
        return f"{text}:00" if text.count(":") == 1 else value
    return f"{text} {unit}" if re.fullmatch(r"[\d.,]+", text) else value


class Columns:
    """The columns of one file, gathered as its records pass."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._plans: dict[tuple[Any, ...], _Plan] = {}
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
        """A record's cells under the format's names and with their units, and the cells that are not read."""
        plan = self._plan_of(tuple(record), place)
        for column in plan.twice:
            self._source.problems.append(f"{place}: {column} is given twice")
        if any(_holds_a_time(record[key]) for key in plan.spare) and all(
            _is_blank(record[key]) for key, (column, _) in plan.read.items() if column in _TIME_COLUMNS
        ):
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

    def _plan_of(self, keys: tuple[Any, ...], place: str) -> _Plan:
        if (plan := self._plans.get(keys)) is None:
            plan = self._plans[keys] = _plan(keys)
            self._first_places = dict.fromkeys(plan.unread.values(), place) | self._first_places
            self._read.update(meaning.column for meaning in plan.read.values())
        return plan

    def take_spans(self, unread: dict[str, Any]) -> list[Any]:
        """Removes the cells that give spans under another format's name, beside a row's own times."""
        names = [
            name
            for name, value in unread.items()
            if name in _OTHER_SPAN_NAMES
            and (SPAN_LIST.match(str(value)) or (is_range(value) and re.search("[-–]", str(value))))
        ]
        self._used.update(names)
        return [unread.pop(name) for name in names]

    def look_for_marks(self, cells: Mapping[str, Any], unread: Mapping[str, Any], place: str, row: Row) -> None:
        """Notes times that are not read. They matter most in a bare row, which would count as a negative example."""
        is_bare = row.is_bare
        for name, value in unread.items():
            if name == UNNAMED and is_range(value):
                self._source.problems.append(f"{place}: {value} stands under no header; give each span its own row")
            elif not (times := times_in(name, value)):
                continue
            elif is_bare:
                is_certain = bool(TIME_NAME.fullmatch(name) or SPAN_LIST.match(str(value)))
                self._suspects.append((place, name, is_certain))
            else:
                self._away_from_marks[name] += -1 if _lies_at_a_mark(times[0], row) else 1
        for name in cells if is_bare else ():
            head = HEAD_COLUMN.fullmatch(name)
            if head and cells[name] and difflib.get_close_matches(head[1], [RELEVANCE], cutoff=0.7):
                self._suspects.append((place, name, True))

    def report(self, has_negatives: bool) -> None:
        """Names each column that is not read. It is a problem if it looks misspelt, or holds a negative row's times."""
        source = self._source
        for place, name, is_certain in self._suspects if has_negatives else ():
            # Times that marked rows have too, mostly away from their marks, are something else, such as a kick-off.
            if is_certain or self._away_from_marks[name] <= 0:
                source.problems.append(
                    f"{place}: {name or 'a column with no name'} holds times, but is not read, so the row would count "
                    "as a negative example; put them under start and end or under spans, or give [] as its spans"
                )
        for name, place in self._first_places.items():
            if not is_known(name) and (nearest := difflib.get_close_matches(name, COLUMNS, n=1, cutoff=0.8)):
                source.problems.append(f"{place}: unknown column {name}; did you mean {nearest[0]}? If not, rename it")
            elif name not in self._used:
                source.skipped[f"column named {name}" if name else "column with no name"] = 1
