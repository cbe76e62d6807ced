"""Timed questions and answers: `[{video_uid, video_start_time?, conversation: [...]}]`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

from jaxstream.data.readers.source import Draft, Name, Record, Seconds, Source, Span, Text
from jaxstream.data.readers.tables import json_records
from jaxstream.data.readers.timeline import Timeline, Unusable

MOST_FRAMES_BEFORE = 20


class TimedMessage(Record):
    role: Literal["user", "assistant"]
    content: Text
    time: Seconds
    timespan: Span | None = None
    learn: bool = True


class Dialogue(Record):
    video_uid: Name
    video_start_time: Seconds | None = None
    conversation: list[TimedMessage]


def read_qa(source: Source) -> Iterator[Draft]:
    for dialogue in source.valid(Dialogue, json_records(source.entry.anno_file)):
        yield Draft(dialogue.video_uid, partial(converse, dialogue))


def converse(dialogue: Dialogue, timeline: Timeline) -> None:
    if not dialogue.conversation or dialogue.conversation[0].role != "user":
        raise Unusable("the conversation does not open with a user message")
    question, *messages = dialogue.conversation
    _open(question, dialogue.video_start_time, timeline)
    for index, message in enumerate(messages):
        position = timeline.position(message.time)
        if position > timeline.end:
            timeline.skipped += ["messages past the end"] * (len(messages) - index)
            break
        frame = timeline.on_grid(position)
        if message.role == "user":
            timeline.watch_quietly(frame)
            timeline.ask(message.content)
        elif frame > timeline.now:
            timeline.reply(message.content, message.learn, position, message.timespan)
        else:
            timeline.skipped.append("replies with no frame since the message before")


def _open(question: TimedMessage, video_start: float | None, timeline: Timeline) -> None:
    position = timeline.position(question.time)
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
    timeline.ask(question.content)
