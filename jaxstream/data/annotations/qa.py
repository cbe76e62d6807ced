"""Timed questions and answers, in the reference's training files and its test files."""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from jaxstream.data.annotations.grounding import Saliency
from jaxstream.data.annotations.item import Item, Spans
from jaxstream.data.annotations.source import Name, Record, Seconds, Source, Span, Text
from jaxstream.data.annotations.tables import json_records
from jaxstream.data.annotations.timeline import RELEVANCE, Timeline, Unusable
from jaxstream.data.example import Message

MOST_FRAMES_BEFORE = 20


class TimedMessage(Record):
    role: Literal["user", "assistant"]
    content: Text
    time: Seconds
    timespan: Span | None = None
    learn: bool = True

    def said(self) -> Message:
        return Message(self.role, self.content, self.time, self.timespan, self.learn)


class Dialogue(Record):
    video_uid: Name
    video_start_time: Seconds | None = None
    conversation: list[TimedMessage]


class Answer(Record):
    content: Text
    time: Span


class Question(Record):
    question_id: int | str
    video: Name
    conversation: list[TimedMessage] = Field(min_length=1)
    answer: list[Answer] | Saliency | None = None
    timestamps: list[Span] | None = None
    duration: Seconds | None = None


def read_qa(source: Source) -> Iterator[Item]:
    for dialogue in source.valid(Dialogue, json_records(source.entry.anno_file)):
        messages = [message.said() for message in dialogue.conversation]
        yield Item(dialogue.video_uid, messages=messages, video_start=dialogue.video_start_time)


def read_test_file(source: Source) -> Iterator[Item]:
    for question in source.valid(Question, json_records(source.entry.anno_file)):
        messages = [message.said() for message in question.conversation]
        item = Item(question.video, id=question.question_id, duration=question.duration, worded=False)
        if isinstance(question.answer, Saliency):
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


def converse(item: Item, timeline: Timeline) -> None:
    if not item.messages or item.messages[0].role != "user":
        raise Unusable("the conversation does not open with a user message")
    question, *messages = item.messages
    _open(question, item.video_start, timeline)
    for index, message in enumerate(messages):
        position = timeline.position(message.time or 0)
        if position > timeline.end:
            timeline.skipped += ["messages past the end"] * (len(messages) - index)
            break
        frame = timeline.on_grid(position)
        if message.role == "user":
            timeline.watch_quietly(frame)
            timeline.ask(message.text)
        elif frame > timeline.now:
            timeline.reply(message.text, message.learn, position, message.span)
        else:
            timeline.skipped.append("replies with no frame since the message before")


def _open(question: Message, video_start: float | None, timeline: Timeline) -> None:
    position = timeline.position(question.time or 0)
    if not 0 < position <= timeline.end:
        raise Unusable("the question comes at time 0 or after the video's end")
    frame = timeline.on_grid(position)
    before = 0
    if video_start is not None:
        fewest = math.trunc(frame - timeline.position(video_start))
        drawn = fewest + timeline.draw("frames before") % (frame - fewest + 1)
        before = min(max(drawn, 0), MOST_FRAMES_BEFORE)
    timeline.start_at(frame - before)
    if before == 1:
        timeline.watch(frame)  # The published recipe gives a lone frame no label.
    else:
        timeline.watch_quietly(frame)
    timeline.ask(question.text)
