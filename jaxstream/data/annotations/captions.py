"""Dense captions: the reference's training files, ActivityNet's layout, YouCook2 and COIN."""

from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.source import Name, Record, Seconds, Source, Span, SplitName, Text
from jaxstream.data.annotations.timeline import Timeline, Unusable
from jaxstream.data.example import Message
from jaxstream.errors import UserError
from jaxstream.files import read_object


class Caption(Record):
    text: Text
    time: Seconds
    timespan: Span
    learn: bool = True


class Narration(Record):
    video: Name
    captions: list[Caption]


class Segment(Record):
    segment: tuple[Seconds, Seconds]
    sentence: Text = Field(validation_alias=AliasChoices("sentence", "label"))


class DatabaseVideo(Record):
    id: Name
    duration: Seconds
    subset: SplitName
    annotations: list[Segment] = Field(validation_alias=AliasChoices("annotations", "annotation"))


class ActivityNetVideo(Record):
    id: Name
    duration: Seconds
    timestamps: list[tuple[Seconds, Seconds]]
    sentences: list[Text]

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.timestamps) != len(self.sentences):
            raise ValueError("timestamps and sentences differ in length")
        return self


def read_captions(source: Source) -> Iterator[Item]:
    """`{video: {id: [{text, time, timespan, learn?}]}}`."""
    path = source.entry.anno_file
    for video, narrations in read_object(path).items():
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
            said = [Message("assistant", one.text, one.time, one.timespan, one.learn) for one in narration.captions]
            yield Item(video, messages=said)


def read_segments(source: Source) -> Iterator[Item]:
    """Videos by id: under `database` as YouCook2 and COIN have them, or at the top as ActivityNet has."""
    path = source.entry.anno_file
    content = read_object(path)
    videos = content.get("database", content)
    if not isinstance(videos, dict):
        raise UserError(f"{path}: database should be an object of videos by id")
    records = [
        (f"{path}: entry {id}", value | {"id": id} if isinstance(value, dict) else value)
        for id, value in videos.items()
    ]
    if "database" not in content:
        for video in source.valid(ActivityNetVideo, records):
            # ActivityNet puts v_ before YouTube's 11 characters, which may themselves begin so.
            id = video.id.removeprefix("v_") if len(video.id) == 13 else video.id
            yield _captioned(id, video.duration, [*zip(video.timestamps, video.sentences, strict=True)], source)
        return
    entries = list(source.valid(DatabaseVideo, records))
    split = source.split_among({entry.subset for entry in entries})
    for entry in entries:
        if entry.subset == split:
            segments = [(one.segment, one.sentence) for one in entry.annotations]
            yield _captioned(entry.id, entry.duration, segments, source)
        else:
            source.skipped[f"videos of the split {entry.subset}"] += 1


def _captioned(id: str, duration: float, segments: list[tuple[tuple[float, float], str]], source: Source) -> Item:
    said = [Message("assistant", text.strip(), span=span) for span, text in segments if span[0] <= span[1]]
    if len(said) < len(segments):
        source.skipped["segments that end before they start"] += len(segments) - len(said)
    return Item(source.video_named(id), messages=said, id=id, duration=duration)


def narrate(captions: Sequence[Message], timeline: Timeline) -> None:
    if not captions:
        raise Unusable("there are no captions")
    by_frame: dict[int, Message] = {}
    last_text = None
    for caption in sorted(captions, key=lambda caption: caption.time or 0):
        if caption.text == last_text:
            timeline.skipped.append("repeated captions")
            continue
        last_text = caption.text
        frame = max(timeline.on_grid(timeline.position(caption.time or 0)), 1)
        if frame in by_frame:
            timeline.skipped.append("captions replaced by a later one on their frame")
            caption = by_frame[frame]._replace(text=caption.text)
        by_frame[frame] = caption
    timeline.ask_for_narration()
    for frame, caption in by_frame.items():
        timeline.reply(caption.text, caption.learn, frame, caption.span)
