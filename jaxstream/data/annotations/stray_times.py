"""Whether a cell under a name that the format does not know holds times. Words, dates and lengths are none."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from jaxstream.data.annotations.tables import column_name
from jaxstream.data.annotations.times import UNITS, parse_time
from jaxstream.files import parse_json

SPAN_LIST = re.compile(r"\[\s*[\[(]\s*['\"]?\d[\d:.;]*[a-z ]*['\"]?\s*,\s*['\"]?\d[\d:.;]*[a-z ]*['\"]?\s*[\]),]")
TIME_NAME = re.compile(r"time_?stamps?|timecode|ts|tc|t\d?|s|e|when|at|from|begin|onset|frame|span")
"""A whole name that can only mean a moment."""

_TIME_WORD = re.compile(
    rf"(^|_)({TIME_NAME.pattern}|(start|begin)(s|ms|secs?|frame)?|offset|in|time\w*|secs?|seconds?|frames)(_|$)"
)
_OTHER_WORD = re.compile(
    r"(^|_)(note|comment|remark|description|title|result|score|duration|length|total|count|spent"
    r"|date|created|updated|modified|uploaded|added|checked|reviewed)s?(_|$)"
)
_DATE = re.compile(r"\d{1,4}([-.])\d\d?\1\d|(?<![\d.,])(\d{9,}|(19|20)\d{6})")
_NUMBER = re.compile(r"\d+(?:[:.]\d+)*")
_FILLING = re.compile(rf"(?<=\d)\s*(?:{'|'.join(UNITS.values())}|frames?)(?![a-z])|\bto\b|[\s:.,;–\[\]()'\"-]")


def numbers_in(value: Any) -> list[float]:
    """The first two numbers of a cell that holds nothing but times, with each clock in seconds."""
    text = str(value).strip().lower()
    if text.startswith("-") or _DATE.search(text) or not _FILLING.sub("", text).isdecimal():
        return []
    return [_seconds(number) for number in _NUMBER.findall(text)[:2]]


def _seconds(number: str) -> float:
    try:
        return parse_time(number)
    except ValueError:  # A timecode, whose frames make no difference here.
        return sum(float(part) * 60**place for place, part in enumerate(reversed(re.split(r"[:.]", number)[:3])))


def is_range(value: Any) -> bool:
    numbers = numbers_in(value)
    return len(numbers) > 1 and numbers[0] < numbers[1] and not re.fullmatch(r"\d+,\d+|\w+", str(value))


def times_in(name: str, value: Any) -> list[float]:
    """Under a name that speaks of time, any number counts. Under others it takes a clock or a range."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        with contextlib.suppress(ValueError):
            value = parse_json(value)
    if isinstance(value, Mapping):
        return [time for key, member in value.items() for time in times_in(column_name(str(key)), member)]
    if isinstance(value, list | tuple) and any(isinstance(member, Mapping) for member in value):
        return [time for member in value for time in times_in(name, member)]
    if _OTHER_WORD.search(name) or not (numbers := numbers_in(value)):
        return []
    is_named = TIME_NAME.fullmatch(name) or (_TIME_WORD.search(name) and any(numbers))
    text = str(value).strip()
    return numbers if is_named or re.search(r"\d:[0-5]\d", text) or SPAN_LIST.match(text) or is_range(value) else []
