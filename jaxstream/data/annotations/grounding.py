"""A query and the spans that match it: the reference's training files, Charades-STA and QVHighlights."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from jaxstream.data.annotations.item import Item, Spans
from jaxstream.data.annotations.source import Name, Record, Seconds, Source, Span, Text
from jaxstream.data.annotations.tables import json_lines, json_records, text_lines
from jaxstream.data.annotations.timeline import RELEVANCE
from jaxstream.files import read_object

CLIP_SECONDS = 2
Rating = Annotated[int, Field(ge=0, le=4)]


class Grounding(Record):
    video_uid: Name
    query: Text
    timestamps: list[Span]


class CharadesLine(Record):
    video: Name
    start: Seconds
    end: Seconds
    sentence: Text


class Length(Record):
    duration: Seconds


class Saliency(Record):
    """The labels of a QVHighlights query. Its test file has none."""

    relevant_windows: list[Span] | None = None
    relevant_clip_ids: list[NonNegativeInt] = Field(default=[])
    saliency_scores: list[tuple[Rating, Rating, Rating]] = Field(default=[])
    duration: Seconds | None = None

    @model_validator(mode="after")
    def _rated(self) -> Self:
        if len(self.relevant_clip_ids) != len(self.saliency_scores):
            raise ValueError("relevant_clip_ids and saliency_scores differ in length")
        if self.duration and max(self.relevant_clip_ids, default=-1) >= self.duration // CLIP_SECONDS:
            raise ValueError("a relevant clip lies after the duration")
        return self

    def labels(self) -> Mapping[str, Spans]:
        return {} if self.relevant_windows is None else {RELEVANCE: Spans(self.relevant_windows)}

    def ratings(self) -> np.ndarray | None:
        if not (self.saliency_scores and self.duration):
            return None
        ratings = np.zeros((int(self.duration // CLIP_SECONDS), 3), np.int8)
        ratings[self.relevant_clip_ids] = self.saliency_scores
        return ratings


class QvhLine(Saliency):
    qid: int | str
    query: Text
    vid: Name
    duration: Seconds


def read_grounding(source: Source) -> Iterator[Item]:
    for record in source.valid(Grounding, json_records(source.entry.anno_file)):
        yield Item(record.video_uid, record.query, {RELEVANCE: Spans(record.timestamps)})


def read_qvhighlights(source: Source) -> Iterator[Item]:
    for line in source.valid(QvhLine, json_lines(source.entry.anno_file, source.problems)):
        video, ratings = source.video_named(line.vid), line.ratings()
        yield Item(
            video,
            line.query,
            line.labels(),
            id=line.qid,
            duration=line.duration,
            ratings=ratings,
            extra={"vid": line.vid},
        )


def read_charades(source: Source) -> Iterator[Item]:
    """`ID start end##sentence`. Durations come from a `charades.json` beside it, if there is one."""
    lengths = source.entry.anno_file.with_name("charades.json")
    known = read_object(lengths) if lengths.is_file() else {}
    seen: dict[str, int] = {}
    for place, text in text_lines(source.entry.anno_file):
        parts = re.fullmatch(r"(?P<video>\S+)\s+(?P<start>\S+)\s+(?P<end>\S+)\s*##\s*(?P<sentence>.*)", text)
        if not parts:
            source.problems.append(f"{place}: should read `ID start end##sentence`")
            continue
        for line in source.valid(CharadesLine, [(place, parts.groupdict())]):
            seen[line.video] = seen.get(line.video, 0) + 1
            if line.end < line.start:
                source.skipped["lines whose span ends before it starts"] += 1
                continue
            entry = [(f"{lengths}: entry {line.video}", known[line.video])] if line.video in known else []
            duration = next((length.duration for length in source.valid(Length, entry)), None)
            if duration and line.end > duration:
                source.skipped["ends of spans after the video's end"] += 1
            span = [min(time, duration or time) for time in (line.start, line.end)]
            video, id = source.video_named(line.video), f"{line.video}#{seen[line.video]}"
            yield Item(video, line.sentence, {RELEVANCE: Spans([span])}, id=id, duration=duration)
