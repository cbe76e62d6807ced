"""Dense captions: `{video: {id: [{text, time, timespan, learn?}]}}`."""

from collections.abc import Iterator, Sequence
from functools import partial

from jaxstream.data.readers.source import Draft, Name, Record, Seconds, Source, Span, Text
from jaxstream.data.readers.tables import json_object
from jaxstream.data.readers.timeline import Timeline, Unusable


class Caption(Record):
    text: Text
    time: Seconds
    timespan: Span
    learn: bool = True


class Narration(Record):
    video: Name
    captions: list[Caption]


def read_captions(source: Source) -> Iterator[Draft]:
    path = source.entry.anno_file
    for video, narrations in json_object(path).items():
        if not isinstance(narrations, dict):
            source.problems.append(f"{path}: entry {video}: should be an object of ids and caption lists")
            continue
        records = [
            (f"{path}: entry {video}, id {id}", {"video": video, "captions": captions})
            for id, captions in narrations.items()
        ]
        if not records:
            source.skipped["videos with no captions"] += 1
        for narration in source.valid(Narration, records):
            yield Draft(video, partial(narrate, narration.captions))


def narrate(captions: Sequence[Caption], timeline: Timeline) -> None:
    if not captions:
        raise Unusable("there are no captions")
    by_frame: dict[int, Caption] = {}
    last_text = None
    for caption in sorted(captions, key=lambda caption: caption.time):
        if caption.text == last_text:
            timeline.skipped.append("repeated captions")
            continue
        last_text = caption.text
        frame = max(timeline.on_grid(timeline.position(caption.time)), 1)
        if frame in by_frame:
            timeline.skipped.append("captions replaced by a later one on their frame")
            caption = by_frame[frame].model_copy(update={"text": caption.text})
        by_frame[frame] = caption
    timeline.ask_for_narration()
    for frame, caption in by_frame.items():
        timeline.reply(caption.text, caption.learn, frame, caption.timespan)
