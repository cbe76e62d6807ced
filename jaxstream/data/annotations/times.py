"""Parses times, timecodes and numbers as people write them."""

import math
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_NUMBER = r"\d+(?:[.,]\d+)?"
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
_GROUPED = re.compile(r"([1-9]\d{0,2}([,. ])\d{3})(?!\2)[.,](\d+)")
"""Matches seconds such as 1,262.25 or 1.262,25, whose two separators leave no doubt."""

UNITS = {
    "h": r"h(?:ou)?rs?|h",
    "min": r"min(?:ute)?s?|m",
    "s": r"sec(?:ond)?s?|s",
    "ms": r"milli(?:second)?s?|msecs?|ms",
}
"""The pattern of each unit's names, from the largest unit to the smallest."""

_SECONDS_IN = tuple(map(Decimal, ("3600", "60", "1", "0.001")))
_WITH_UNITS = re.compile("".join(rf"(?:({_NUMBER})\s*(?:{names})\s*)?" for names in UNITS.values()), re.IGNORECASE)

COUNTS_FRAMES = re.compile(r"(?<![\d:.,])(?:(\d+):([0-5]\d):([0-5]\d)([:;])(\d+)|(\d+)(?:\.0)? ?frames?)(?![\d:.])")
"""Matches a timecode or a number of frames, which only the video's frame rate can turn into seconds."""


def parse_time(text: str) -> float:
    """Parses `65`, `65,5`, `1:05`, `1:01:05.5`, `1m5s` or `1500 ms` into seconds. Anything else raises ValueError."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = float(_spelled_out(unicodedata.normalize("NFKC", text).strip()))
    if not 0 <= seconds < math.inf:
        raise ValueError("should be a time of 0 or more")
    return seconds


def _spelled_out(text: str) -> Decimal:
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + Decimal(clock[3].replace(",", "."))
    if re.fullmatch(_NUMBER, text):
        return Decimal(with_decimal_point(text))
    if grouped := _GROUPED.fullmatch(text):
        return Decimal(f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}")
    if text and (parts := _WITH_UNITS.fullmatch(text)):
        if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", parts[len(UNITS)] or ""):
            raise ValueError("the point could mark thousands or decimals; write whole milliseconds without it")
        amounts = zip(parts.groups("0"), _SECONDS_IN, strict=True)
        return sum((Decimal(with_decimal_point(amount)) * seconds for amount, seconds in amounts), Decimal())
    if re.fullmatch(r"[\d:.]+\s*[AP]M", text, re.IGNORECASE):
        raise ValueError("is a time of day, as a spreadsheet may save 1:05; format the column as text and retype it")
    raise ValueError("should be seconds, mm:ss, h:mm:ss or a time with units, such as 1m5s")


def with_decimal_point(text: str) -> str:
    """Takes a decimal comma, unless it could as well mark thousands."""
    if not re.fullmatch(r"\d+,\d+", text):
        return text
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError("the comma could mark thousands or decimals; write it with a point or with none")
    return text.replace(",", ".")


def seconds_of_frames(found: re.Match[str], rate: Fraction) -> float:
    """Converts a match of `COUNTS_FRAMES`. As in SMPTE 12M, a semicolon marks a drop-frame timecode."""
    if found[6]:
        return float(int(found[6]) / rate)
    # A timecode counts a whole number of frames to its second, so at 29.97 it runs behind the clock.
    nominal, minutes, frame = max(1, round(rate)), 60 * int(found[1]) + int(found[2]), int(found[5])
    if frame >= nominal:
        raise ValueError(f"the timecode {found[0]} names frame {frame}, and the video has {nominal} a second")
    frames = (60 * minutes + int(found[3])) * nominal + frame
    if found[4] == ";" and nominal % 30 == 0 and rate != nominal:
        frames -= nominal // 15 * (minutes - minutes // 10)
    return float(frames / rate)
