"""What each column of the plain format means, in which unit, and whether one that is not read hides marks."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.readers.row import COLUMNS, HEAD_COLUMN
from jaxstream.data.readers.source import Source
from jaxstream.data.readers.tables import UNNAMED, column_name
from jaxstream.data.readers.timeline import RELEVANCE
from jaxstream.data.times import UNITS

_ALIASES = {"start_time": "start", "end_time": "end", "relevance_spans": "spans", "relevance_scores": "scores"}
_LABEL_COLUMNS = {"start", "end", "spans", "scores"}
_OTHER_SPAN_NAMES = {"timestamps", "segments", "relevant_windows", "intervals", "moments", "time_spans", "timespans"}

_HOURS_AND_MINUTES = "h:mm"
_HEADER_UNITS = {
    "": rf"{UNITS['s']}|(h+:)?m+:s+([.,:;][a-z0]+)?|hms|timecode|tc|",
    _HOURS_AND_MINUTES: r"h+:m+",
    "frames": r"frames?",
    **{unit: UNITS[unit] for unit in ("h", "min", "ms")},
}
_TIME_HEADER = re.compile(r"(start|end|time|spans)(?:_?time)?(?:[_,/]*[(\[]?(?:in_)?(.*?)\.?[)\]]?)")

_TIME = r"\d[\d:.,]*\s*[a-z]{0,3}\d*s?"
_RANGE = re.compile(rf"(?!\d{{4}}-\d\d-\d\d){_TIME}(?:\s*[-–]\s*|\s+|\s+to\s+){_TIME}(?:[\s;,].*)?")
_TIMES = re.compile(rf"{_RANGE.pattern}|\d+:\d\d[\d:.,;]*|[\[({{].*\d.*\d.*", re.DOTALL)
_TIME_WORD = re.compile(r"(^|_)(start\w*|begin\w*|from|in|at|onset|t\d?|time\w*|sec\w*|frame)(_|$)")
_SPAN_LIST = re.compile(r"\[\s*[\[(]\s*['\"]?[\d:.]+['\"]?\s*,\s*['\"]?[\d:.]+['\"]?\s*[\])]")


class _Meaning(NamedTuple):
    column: str
    unit: str = ""


class _Plan(NamedTuple):
    read: dict[Any, _Meaning]
    """By a record's own key."""
    unread: dict[Any, str]
    twice: list[str]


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
        rivals = {"spans", "scores"} if meaning.column in ("start", "end") else {*_LABEL_COLUMNS, "time", "messages"}
        if meaning.column not in taken and rivals.isdisjoint(taken):
            read[key] = meaning
            taken.append(meaning.column)
    return _Plan(read, {key: name for key, name in names.items() if key not in read}, twice)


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
        self._beside_marks: set[str] = set()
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
        if (plan := self._plans.get(keys := tuple(record))) is None:
            plan = self._plans[keys] = _plan(keys)
            self._first_places = dict.fromkeys(plan.unread.values(), place) | self._first_places
            self._read.update(meaning.column for meaning in plan.read.values())
        for column in plan.twice:
            self._source.problems.append(f"{place}: {column} is given twice")
        cells = {}
        for key, (column, unit) in plan.read.items():
            value = record[key]
            value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            cells[column] = _with_unit(value, unit) if unit else value
        return cells, {name: record[key] for key, name in plan.unread.items()}

    def look_for_marks(self, cells: Mapping[str, Any], unread: Mapping[str, Any], place: str, is_bare: bool) -> None:
        """Notes times that are not read. `is_bare` says that the row would count as a negative example."""
        for name, value in unread.items():
            if name in self._beside_marks and not is_bare:
                continue
            text = str(value).strip()
            if name == UNNAMED and _RANGE.fullmatch(text):
                self._source.problems.append(f"{place}: {text} stands under no header; give each span its own row")
            elif _TIMES.fullmatch(text) or (text[:1].isdigit() and _TIME_WORD.search(name)):
                if is_bare:
                    self._suspects.append((place, name or "a column with no name", bool(_SPAN_LIST.match(text))))
                else:
                    self._beside_marks.add(name)
        for name in cells if is_bare else ():
            head = HEAD_COLUMN.fullmatch(name)
            if head and cells[name] and difflib.get_close_matches(head[1], [RELEVANCE], cutoff=0.7):
                self._suspects.append((place, name, True))

    def report(self, has_negatives: bool) -> None:
        """Names each column that is not read. It is a problem if it looks misspelt, or holds a negative row's times."""
        source = self._source
        for place, name, is_certain in self._suspects if has_negatives else ():
            # Times that marked rows have too, such as a video's length, are not marks.
            if is_certain or name not in self._beside_marks:
                source.problems.append(
                    f"{place}: {name} holds times, but is not read, so the row would count as a negative example; "
                    "put them under start and end or under spans, or give [] as its spans"
                )
        for name, place in self._first_places.items():
            if not is_known(name) and (nearest := difflib.get_close_matches(name, COLUMNS, n=1, cutoff=0.8)):
                source.problems.append(f"{place}: unknown column {name}; did you mean {nearest[0]}? If not, rename it")
            else:
                source.skipped[f"column named {name}" if name else "column with no name"] = 1
