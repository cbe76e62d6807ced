"""Validates one row of the plain format. A CSV cell holds JSON where a JSON Lines row has a list."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from jaxstream.config import exact
from jaxstream.data.annotations.labels import RELEVANCE
from jaxstream.data.annotations.schema import (
    COUNTS_FRAMES,
    DatasetSource,
    Name,
    Number,
    Rate,
    Record,
    Text,
    Time,
    checked,
    ordered,
    seconds_of_frames,
)
from jaxstream.data.example import Message
from jaxstream.files import parse_json

HEAD_COLUMN = re.compile(r"(\w+)_(spans|scores)")
_TIMED_KEYS = ("start", "end", "time", "timespan", "spans", "messages")
_RATE: TypeAdapter[float] = TypeAdapter(Rate)


def _json_list(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        return parse_json(cell if cell.lstrip().startswith("[") else "")
    except ValueError:
        raise ValueError("should be a JSON list, [...]") from None


def _span_list(cell: Any) -> Any:
    """Accepts a JSON list, and also `0:05-0:12; 1:00-1:30` as a person types it."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        return [re.split(r"\s*[-–]\s*", span.strip()) for span in cell.split(";") if span.strip()]
    return _json_list(cell)


def _scored_span(span: list[float]) -> tuple[float, ...]:
    if len(span) not in (2, 3) or max(span[2:], default=0) > 1:
        raise ValueError("should be a start and an end, and perhaps a score from 0 to 1")
    return ordered(tuple(span))


def _posix_path(video: Any) -> Any:
    """Gives a path forward slashes, and removes any `./` from it."""
    return _posix_text(os.fspath(video)) if isinstance(video, str | os.PathLike) else video


@functools.lru_cache(maxsize=1024)
def _posix_text(path: str) -> str:
    return str(PurePosixPath(path.replace("\\", "/")))


Score = Annotated[Number, Field(ge=0, le=1)]
Role = Annotated[Literal["user", "assistant"], BeforeValidator(lambda role: str(role).strip().lower())]
SpanList = Annotated[list[Annotated[list[Time], AfterValidator(_scored_span)]], BeforeValidator(_span_list)]
ScoreList = Annotated[list[Score | None], BeforeValidator(_json_list)]


class MessageRecord(Record):
    model_config = ConfigDict(extra="forbid")

    role: Role = "assistant"
    content: Text = Field(validation_alias=AliasChoices("content", "text"))
    time: Time | None = None
    timespan: Annotated[tuple[Time, Time], AfterValidator(ordered)] | None = None
    learn: bool = True


class PlainRow(Record):
    id: int | str | None = None
    video: Annotated[Name, BeforeValidator(_posix_path)] | None = None
    source_fps: Rate | None = None
    query: Annotated[Text, AfterValidator(lambda text: " ".join(text.split()))] | None = None
    start: Time | None = None
    end: Time | None = None
    score: Score | None = None
    spans: SpanList | None = None
    scores: ScoreList | None = None
    scores_fps: Rate = 1
    text: Text | None = None
    role: Role | None = None
    time: Time | None = None
    messages: Annotated[list[MessageRecord], BeforeValidator(_json_list)] = Field(default_factory=list)
    head_spans: dict[str, SpanList]
    head_scores: dict[str, ScoreList]

    @model_validator(mode="before")
    @classmethod
    def _collect_head_columns(cls, record: Any) -> Any:
        """Drops blank cells, and collects the columns of other heads."""
        if not isinstance(record, dict):
            return record
        row: dict[str, Any] = {"head_spans": {}, "head_scores": {}}
        for name, value in record.items():
            value = value.replace("\N{NO-BREAK SPACE}", " ").strip() if isinstance(value, str) else value
            if value is None or value == "":
                continue
            if head := HEAD_COLUMN.fullmatch(name):
                row[f"head_{head[2]}"][head[1]] = value
            else:
                row[name] = value
        return row

    @model_validator(mode="after")
    def _check_columns_agree(self) -> Self:
        if (self.start is None) != (self.end is None):
            raise ValueError("start and end go together")
        if self.start is not None and self.end is not None and self.end < self.start:
            raise ValueError(f"the span from {self.start:g} s to {self.end:g} s ends before it starts")
        if self.score is not None and (self.mark() is None or self.text):
            raise ValueError("a score needs a start and an end or a time, and no text")
        if not self.text and self.role:
            raise ValueError("a role needs a text")
        if not self.text and self.time is not None and self.start is not None:
            raise ValueError("a time beside a start and an end needs a text")
        messages = self.all_messages()
        heads = self.spans_by_head().keys() | self.scores_by_head().keys()
        if not self.video and (heads or any(message.time or message.span for message in messages)):
            raise ValueError("video is missing; give it in every row that has times")
        if not (self.video or self.query or any(message.role == "user" for message in messages)):
            raise ValueError("give a video, a query or a user's message")
        if RELEVANCE in heads and not self.query:
            raise ValueError("query is missing; give it in every row that has spans or scores")
        if self.video and any(message.time is None and not message.span for message in messages):
            raise ValueError("a reply needs a time, or a start and an end")
        return self

    @property
    def is_bare(self) -> bool:
        """Whether the row has a video and a query, and nothing that answers it."""
        timed = self.start is not None or self.time is not None or self.spans is not None or self.scores is not None
        return not (timed or self.text or self.messages) and bool(self.video and self.query)

    def span(self) -> tuple[float, float] | None:
        return None if self.start is None or self.end is None else (self.start, self.end)

    def mark(self) -> tuple[float, ...] | None:
        """Returns the span from `start` to `end`, or else the point at `time`, with its score if it has one."""
        span = self.span() or (None if self.time is None else (self.time, self.time))
        return span if span is None or self.score is None else (*span, self.score)

    def all_messages(self) -> list[Message]:
        messages = [Message(one.role, one.content, one.time, one.timespan, one.learn) for one in self.messages]
        if self.text:
            messages.append(Message(self.role or "assistant", self.text, self.time, self.span()))
        return [
            one._replace(time=one.span[0] if one.span else 0.0) if one.role == "user" and one.time is None else one
            for one in messages
        ]

    def spans_by_head(self) -> dict[str, list[Any]]:
        spans: list[Any] | None = self.spans
        if not self.text and (mark := self.mark()):
            spans = [*(spans or []), mark]
        return self.head_spans if spans is None else self.head_spans | {RELEVANCE: spans}

    def scores_by_head(self) -> dict[str, list[float | None]]:
        return self.head_scores if self.scores is None else self.head_scores | {RELEVANCE: self.scores}


COLUMNS = PlainRow.model_fields.keys() - {"head_spans", "head_scores"}


class RowParser:
    """Validates rows, and turns their timecodes and frame numbers into seconds at the frame rate of their video."""

    def __init__(self, source: DatasetSource) -> None:
        self._source = source
        self._declared_rate = functools.cache(self._probe_rate)

    def parse(self, cells: dict[str, Any], place: str) -> PlainRow | None:
        with suppress(ValidationError):  # Only a row that fails is searched for timecodes, so others pay nothing.
            return PlainRow.model_validate(cells)
        try:
            return checked(PlainRow, _in_seconds(cells, "", lambda: self._rate(cells)), place, self._source.problems)
        except ValueError as error:
            self._source.problems.append(f"{place}: {error}")
            return None

    def _rate(self, cells: dict[str, Any]) -> Fraction:
        """The row's own rate comes first, then the video's, and then the data set's."""
        with suppress(ValidationError):
            return exact(_RATE.validate_python(cells.get("source_fps")))
        rate = self._declared_rate(str(_posix_path(cells.get("video") or "")).strip())
        if not isinstance(rate, str):
            return rate
        if not self._source.entry.source_fps:
            raise ValueError(f"times that count frames need the video's frame rate; give it as source_fps ({rate})")
        return exact(self._source.entry.source_fps)

    def _probe_rate(self, video: str) -> Fraction | str:
        """Returns the frame rate that the file declares, or the reason that there is none."""
        from jaxstream.data.video.container import Container, VideoError

        if not video:
            return "video is missing"
        path = self._source.entry.video_root / video
        try:
            with closing(Container(path)) as container:
                rate = container.stream.guessed_rate
        except VideoError as error:
            return str(error)
        return Fraction(rate.numerator, rate.denominator) if rate else f"{path} declares none"


def _in_seconds(value: Any, key: str, rate: Callable[[], Fraction]) -> Any:
    """Rewrites the timecodes and frame numbers under keys that hold times. `rate` is called only if there are any."""
    if isinstance(value, dict):
        return {name: _in_seconds(member, str(name), rate) for name, member in value.items()}
    if key not in _TIMED_KEYS and not key.endswith("_spans"):
        return value
    if isinstance(value, list | tuple):
        return [_in_seconds(member, key, rate) for member in value]
    if not isinstance(value, str) or not COUNTS_FRAMES.search(value):
        return value
    if key == "messages":  # The words of a message must stay as they are.
        return _in_seconds(parse_json(value), key, rate)
    return COUNTS_FRAMES.sub(lambda found: f"{seconds_of_frames(found, rate()):.9f}", value)
