"""Validates annotations: a data set's entry, the records in its files, and times as people write them."""

import math
import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from jaxstream.config import Settings
from jaxstream.errors import suggestion

VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v")
MAX_FRAMES = 16_384
MIN_FPS, MAX_FPS = 0.001, 240
MAX_WEIGHT = 1000

VALIDATION = "validation"
"""No data set may take this name, which stands for the validation examples as a whole."""

_SPLIT_ALIASES = {"training": "train", "testing": "test"} | dict.fromkeys(["valid", "validation", "dev", "eval"], "val")

Split = Literal["train", "val", "test"]
Model = TypeVar("Model", bound=BaseModel)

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


def ordered(span: tuple[Any, ...]) -> tuple[Any, ...]:
    if span[1] < span[0]:
        raise ValueError("ends before it starts")
    return span


def _split(name: Any) -> str:
    name = str(name).strip().lower()
    if name not in ("train", "val", "test", *_SPLIT_ALIASES):
        raise ValueError("should be train, val or test")
    return _SPLIT_ALIASES.get(name, name)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return with_decimal_point(value) if isinstance(value, str) else value


def _count(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value):
        raise ValueError("the point could mark thousands or decimals; leave it out")
    return _number(value)


SplitName = Annotated[Split, BeforeValidator(_split)]
Number = Annotated[float, BeforeValidator(_number)]
Count = Annotated[int, BeforeValidator(_count)]
Rate = Annotated[Number, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0)]
Time = Annotated[Seconds, BeforeValidator(lambda time: parse_time(time) if isinstance(time, str) else _number(time))]
"""Seconds in any of the ways that a person writes them."""
Span = Annotated[tuple[Seconds, Seconds], AfterValidator(ordered)]
Text = Annotated[str, Field(pattern=r"\S")]
Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class DatasetEntry(Settings):
    """One data set in the list."""

    dataset_cls: str
    video_root: Path
    anno_file: Path
    frame_fps: Annotated[Number, Field(ge=MIN_FPS, le=MAX_FPS)] | None = None
    max_num_frames: Annotated[Count, Field(ge=1, le=MAX_FRAMES)] | None = None
    hisum_h5_file: Path | None = None
    hisum_metadata: Path | None = None
    name: Text | None = None
    weight: Annotated[Number, Field(ge=0, le=MAX_WEIGHT)] = 1
    max_examples: Annotated[Count, Field(gt=0)] | None = None
    split: SplitName | None = None
    source_fps: Rate | None = None
    options: dict[str, Any] = Field(default={})
    # The reference's lists carry these two. Neither is read: durations come from the videos themselves.
    metadata_path: Path | None = None
    caption_file: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_video_root(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and isinstance(entry.get("anno_file"), str | Path):
            if entry.get("options") and ":" not in str(entry.get("dataset_cls")):
                raise ValueError("options go only to a reader named as module:function")
            return {"video_root": Path(entry["anno_file"]).parent} | entry
        return entry


class Record(BaseModel):
    """The base of the models that describe a file's layout. Published files carry more keys than training needs."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, coerce_numbers_to_str=True)


@dataclass(frozen=True)
class DatasetSource:
    """A data set being read. A reader raises UserError only for an error that spoils a whole file."""

    name: str
    entry: DatasetEntry
    split: Split
    """What the data are for. This split is read from a file that has several, unless the entry names one."""
    place: str
    """Where the entry stands in its list."""
    problems: list[str]
    scoring: bool = False
    """Whether only labels are needed, and neither videos nor queries."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Counts what the reader skipped, by a plural phrase for the screen."""

    def valid(self, model: type[Model], records: Iterable[tuple[str, Any]]) -> Iterator[Model]:
        """Validates (place, value) pairs against a model. The invalid ones become problems."""
        for place, value in records:
            if (record := checked(model, value, place, self.problems)) is not None:
                yield record

    def choose_split(self, present: Collection[str]) -> Split:
        """A release that keeps its test labels back is tested on its validation split."""
        return self.entry.split or ("val" if self.split == "test" and "test" not in present else self.split)

    def in_split(self, records: list[Model], key: str, noun: str) -> list[Model]:
        """Keeps the records whose field `key` names the wanted split, and counts the others as skipped."""
        splits = [getattr(record, key) for record in records]
        wanted = self.choose_split(splits)
        self.skipped.update(f"{noun} of the split {split}" for split in splits if split != wanted)
        return [record for record, split in zip(records, splits, strict=True) if split == wanted]

    def find_video(self, id: str) -> str:
        """Finds the file of a release's video, which downloads leave in any container and subfolder."""
        return self._files.get(id) or self._files.get(f"v_{id}") or f"{id}.mp4"

    @cached_property
    def _files(self) -> dict[str, str]:
        root = self.entry.video_root
        walk = [] if self.scoring else os.walk(root)
        files = [Path(folder, name).relative_to(root) for folder, _, names in walk for name in names]
        files = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
        files.sort(key=lambda file: (len(file.parts), VIDEO_SUFFIXES.index(file.suffix.lower()), file))
        return {file.stem: file.as_posix() for file in reversed(files)}


def checked(model: type[Model], value: Any, place: str, problems: list[str]) -> Model | None:
    """Returns the validated record, or adds its errors to `problems` and returns None."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problems.extend(f"{place}: {_explain(model, details)}" for details in error.errors())
        return None


def _explain(model: type[BaseModel], details: ErrorDetails) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"]).lstrip(".")
    match details["type"]:
        case "value_error" if not key:
            return details["msg"].removeprefix("Value error, ")
        case "extra_forbidden" if len(details["loc"]) > 1:
            return f"unknown key {key}"
        case "missing":
            return f"{key} is missing"
        case "extra_forbidden":
            return f"unknown key {key}; {suggestion(key, model.model_fields)}"
        case "string_pattern_mismatch":
            cause = "should be text that is not blank"
        case "model_type":
            cause = "should be an object"
        case "tuple_type":
            cause = "should be a list"
        case _:
            cause = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key or 'it'} is {reprlib.repr(details['input'])}: {cause}"
