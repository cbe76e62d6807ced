"""Reads YouCook2, ActivityNet Captions and COIN, which give a caption for each segment of a video."""

from collections.abc import Iterator
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.source import DatasetSource, Name, Record, Seconds, SplitName, Text
from jaxstream.data.example import Message
from jaxstream.errors import UserError
from jaxstream.files import read_object


class SegmentRecord(Record):
    segment: tuple[Seconds, Seconds]
    sentence: Text = Field(validation_alias=AliasChoices("sentence", "label"))


class DatabaseRecord(Record):
    id: Name
    duration: Seconds
    subset: SplitName
    annotations: list[SegmentRecord] = Field(validation_alias=AliasChoices("annotations", "annotation"))


class ActivityNetRecord(Record):
    id: Name
    duration: Seconds
    timestamps: list[tuple[Seconds, Seconds]]
    sentences: list[Text]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.timestamps) != len(self.sentences):
            raise ValueError("timestamps and sentences differ in length")
        return self


def read_segments(source: DatasetSource) -> Iterator[Item]:
    """YouCook2 and COIN keep their videos under `database`, and ActivityNet keeps them at the top."""
    path = source.entry.anno_file
    content = read_object(path)
    videos = content.get("database", content)
    if not isinstance(videos, dict):
        raise UserError(f"{path}: database should be an object of videos by id")
    with_ids = {id: value | {"id": id} if isinstance(value, dict) else value for id, value in videos.items()}
    records = [(f"{path}: entry {id}", value) for id, value in with_ids.items()]
    if "database" in content:
        for entry in source.in_split(list(source.valid(DatabaseRecord, records)), "subset", "videos"):
            yield _item(entry.id, entry.duration, [(one.segment, one.sentence) for one in entry.annotations], source)
    else:
        for video in source.valid(ActivityNetRecord, records):
            # ActivityNet puts v_ before YouTube's 11 characters, which may themselves begin so.
            id = video.id.removeprefix("v_") if len(video.id) == 13 else video.id
            yield _item(id, video.duration, [*zip(video.timestamps, video.sentences, strict=True)], source)


def _item(id: str, duration: float, segments: list[tuple[tuple[float, float], str]], source: DatasetSource) -> Item:
    captions = [Message("assistant", text.strip(), span=span) for span, text in segments if span[0] <= span[1]]
    if len(captions) < len(segments):
        source.skipped["segments that end before they start"] += len(segments) - len(captions)
    return Item(source.find_video(id), messages=captions, id=id, duration=duration)
