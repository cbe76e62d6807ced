"""A query and the spans that match it: `[{video_uid, query, timestamps: [[start, end], ...]}]`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from jaxstream.data.readers.source import Draft, Name, Record, Source, Span, Text
from jaxstream.data.readers.tables import json_records
from jaxstream.data.readers.timeline import RELEVANCE, Timeline


class Grounding(Record):
    video_uid: Name
    query: Text
    timestamps: list[Span]


def read_grounding(source: Source) -> Iterator[Draft]:
    for record in source.valid(Grounding, json_records(source.entry.anno_file)):
        yield Draft(record.video_uid, partial(ground, record.query, record.timestamps))


def ground(query: str, spans: Sequence[Sequence[float]], timeline: Timeline) -> None:
    timeline.ask_for(query)
    timeline.watch(timeline.frames)
    timeline.label(RELEVANCE, 0, timeline.frames, 0)
    for span in spans:
        start, stop = (min(math.floor(timeline.position(time)), timeline.frames) for time in span)
        if start == stop:
            timeline.skipped.append("spans that cover no frame")
        timeline.label(RELEVANCE, start, stop, 1)
