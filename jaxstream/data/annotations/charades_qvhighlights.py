"""Reads Charades-STA and QVHighlights, which give a query and the spans that match it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import RELEVANCE, Spans
from jaxstream.data.annotations.source import DatasetSource, Name, Record, Seconds, Span, Text, checked
from jaxstream.data.annotations.tables import json_lines, text_lines
from jaxstream.files import read_object

CLIP_SECONDS = 2
Rating = Annotated[int, Field(ge=0, le=4)]


class CharadesRecord(Record):
    video: Name
    start: Seconds
    end: Seconds
    sentence: Text


class DurationRecord(Record):
    duration: Seconds


def read_charades(source: DatasetSource) -> Iterator[Item]:
    """Reads lines of `ID start end##sentence`. Durations come from a `charades.json` beside the file, if any."""
    durations_file = source.entry.anno_file.with_name("charades.json")
    videos = read_object(durations_file) if durations_file.is_file() else {}
    seen: Counter[str] = Counter()
    for place, text in text_lines(source.entry.anno_file):
        parts = re.fullmatch(r"(?P<video>\S+)\s+(?P<start>\S+)\s+(?P<end>\S+)\s*##\s*(?P<sentence>.*)", text)
        if not parts:
            source.problems.append(f"{place}: should read `ID start end##sentence`")
        elif line := checked(CharadesRecord, parts.groupdict(), place, source.problems):
            seen[line.video] += 1
            if line.end < line.start:
                source.skipped["lines whose span ends before it starts"] += 1
                continue
            entry = [(f"{durations_file}: entry {line.video}", videos[line.video])] if line.video in videos else []
            duration = next((record.duration for record in source.valid(DurationRecord, entry)), None)
            if duration and line.end > duration:
                source.skipped["ends of spans after the video's end"] += 1
            labels = {RELEVANCE: Spans([[min(time, duration or time) for time in (line.start, line.end)]])}
            id = f"{line.video}#{seen[line.video]}"
            yield Item(source.find_video(line.video), line.sentence, labels, id=id, duration=duration)


class SaliencyRecord(Record):
    """The labels of a QVHighlights query. Its test file has none."""

    relevant_windows: list[Span] | None = None
    relevant_clip_ids: list[NonNegativeInt] = Field(default=[])
    saliency_scores: list[tuple[Rating, Rating, Rating]] = Field(default=[])
    duration: Seconds | None = None

    @model_validator(mode="after")
    def _check_ratings(self) -> Self:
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


class QvhRecord(SaliencyRecord):
    qid: int | str
    query: Text
    vid: Name
    duration: Seconds


def read_qvhighlights(source: DatasetSource) -> Iterator[Item]:
    for line in source.valid(QvhRecord, json_lines(source.entry.anno_file, source.problems)):
        item = Item(source.find_video(line.vid), line.query, line.labels(), id=line.qid, duration=line.duration)
        item.ratings = line.ratings()
        item.extra = {"vid": line.vid}
        yield item
