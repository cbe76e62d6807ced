"""Reads the training and test files of Aha and MMDuet: captions, timed QA, grounding, HIHD and test questions."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, Json

from jaxstream.data.annotations.benchmarks import SaliencyRecord, score_array
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import RELEVANCE, Scores, Spans
from jaxstream.data.annotations.schema import DatasetSource, Name, Record, Seconds, Span, SplitName, Text, ordered
from jaxstream.data.annotations.tables import csv_records, json_records
from jaxstream.data.example import Degradation, DegradationKind, Message
from jaxstream.files import read_object


class CaptionRecord(Record):
    text: Text
    time: Seconds
    timespan: Span
    learn: bool = True


class NarrationRecord(Record):
    video: Name
    captions: list[CaptionRecord]


def read_captions(source: DatasetSource) -> Iterator[Item]:
    """Reads `{video: {id: [{text, time, timespan, learn?}]}}`."""
    path = source.entry.anno_file
    for video, narrations in read_object(path).items():
        place = f"{path}: entry {video}"
        if not isinstance(narrations, dict):
            source.problems.append(f"{place}: should be an object of ids and caption lists")
            continue
        if not narrations:
            source.skipped["videos with no captions"] += 1
        records = [(f"{place}, id {id}", {"video": video, "captions": value}) for id, value in narrations.items()]
        for record in source.valid(NarrationRecord, records):
            messages = [Message("assistant", one.text, one.time, one.timespan, one.learn) for one in record.captions]
            yield Item(video, messages=messages)


class TurnRecord(Record):
    role: Literal["user", "assistant"]
    content: Text
    time: Seconds
    timespan: Span | None = None
    learn: bool = True

    def message(self) -> Message:
        return Message(self.role, self.content, self.time, self.timespan, self.learn)


class ConversationRecord(Record):
    video_uid: Name
    video_start_time: Seconds | None = None
    conversation: list[TurnRecord]


def read_qa(source: DatasetSource) -> Iterator[Item]:
    for record in source.valid(ConversationRecord, json_records(source.entry.anno_file)):
        messages = [turn.message() for turn in record.conversation]
        yield Item(record.video_uid, messages=messages, video_start=record.video_start_time)


class GroundingRecord(Record):
    video_uid: Name
    query: Text
    timestamps: list[Span]


def read_grounding(source: DatasetSource) -> Iterator[Item]:
    for record in source.valid(GroundingRecord, json_records(source.entry.anno_file)):
        yield Item(record.video_uid, record.query, {RELEVANCE: Spans(record.timestamps)})


class HihdRecord(Record):
    youtube_id: Name
    query: Text
    scores: Annotated[Json[list[float]], AfterValidator(score_array)]
    quality_dropout: Annotated[
        Json[list[Annotated[tuple[Seconds, Seconds, DegradationKind], AfterValidator(ordered)]]],
        BeforeValidator(lambda cell: cell or "[]"),
    ]
    training_split: SplitName


def read_hihd(source: DatasetSource) -> Iterator[Item]:
    records = csv_records(source.entry.anno_file, list(HihdRecord.model_fields), source.problems)
    for row in source.in_split(list(source.valid(HihdRecord, records)), "training_split", "rows"):
        labels = {RELEVANCE: Scores(np.asarray(row.scores))}
        degradations = tuple(Degradation(*span) for span in row.quality_dropout)
        yield Item(f"{row.youtube_id}.mp4", row.query, labels, worded=False, degradations=degradations)


class AnswerRecord(Record):
    content: Text
    time: Span


class QuestionRecord(Record):
    question_id: int | str
    video: Name
    conversation: list[TurnRecord] = Field(min_length=1)
    answer: list[AnswerRecord] | SaliencyRecord | None = None
    timestamps: list[Span] | None = None
    duration: Seconds | None = None


def read_test_file(source: DatasetSource) -> Iterator[Item]:
    for question in source.valid(QuestionRecord, json_records(source.entry.anno_file)):
        messages = [turn.message() for turn in question.conversation]
        item = Item(question.video, id=question.question_id, duration=question.duration, worded=False)
        if isinstance(question.answer, SaliencyRecord):
            saliency = question.answer.model_copy(update={"duration": question.answer.duration or item.duration})
            item.labels, item.ratings = saliency.labels(), saliency.ratings()
        elif question.answer:
            messages += [Message("assistant", answer.content, span=answer.time) for answer in question.answer]
        if question.timestamps is not None:
            item.labels = {RELEVANCE: Spans(question.timestamps)}
        if item.labels and messages[0].role == "user" and not messages[0].time:
            item.query = messages.pop(0).text
        item.messages = messages
        yield item
