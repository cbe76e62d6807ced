"""Lays out an item along its whole video, with the steps that releases and the plain format share."""

from collections.abc import Sequence

import numpy as np

from jaxstream.data.annotations.captions import narrate
from jaxstream.data.annotations.item import Item, Scores, Spans
from jaxstream.data.annotations.timeline import Timeline, Unusable
from jaxstream.data.example import Message


def lay_out(item: Item, timeline: Timeline) -> None:
    messages = in_order(timed(item.messages, timeline))
    ask_query(item, timeline)
    if is_narration(item):
        narrate(messages, timeline)
    else:
        timeline.skipped += ["replies with no frame since the message before"] * len(talk(messages, timeline))
    for track in item.labels.values():
        if isinstance(track, Spans):
            empty = sum(frames.start == frames.stop for frames in track.frames(timeline.frames, timeline.fps))
            timeline.skipped += ["spans that cover no frame"] * empty
    label_frames(item, timeline)


def ask_query(item: Item, timeline: Timeline) -> None:
    if not item.labelled:
        raise Unusable("nothing is labelled")
    if item.query and item.labels:
        timeline.ask_for(item.query, item.worded and not item.messages)
    elif item.query:
        timeline.ask(item.query)


def is_narration(item: Item) -> bool:
    return bool(item.messages) and not item.query and len(item.replies) == len(item.messages)


def in_order(messages: Sequence[Message]) -> list[Message]:
    return sorted(messages, key=lambda message: message.time or 0)


def label_frames(item: Item, timeline: Timeline) -> None:
    """Watches up to the last frame that has a label. Scores get a stream turn for each frame."""
    duration, until = timeline.end / timeline.fps, 0
    for head, track in item.labels.items():
        if isinstance(track, Scores) and not len(track.values):
            raise Unusable("there are no scores")
        labels = track.on_frames(timeline.frames, timeline.fps, duration)
        timeline.label_video(head, labels)
        until = max(until, np.flatnonzero(~np.isnan(labels)).max(initial=-1) + 1)
    timeline.watch(int(until), any(isinstance(track, Scores) for track in item.labels.values()))


def timed(messages: Sequence[Message], timeline: Timeline) -> list[Message]:
    """A reply with only a span comes between half and three quarters of the way through it."""
    result = []
    for number, message in enumerate(messages):
        if message.time is None and message.span:
            start, end = message.span
            share = 0.5 + 0.25 * timeline.draw(f"reply {number}") / 2**64
            message = message._replace(time=start + share * (end - start))
        result.append(message)
    return result


def talk(messages: Sequence[Message], timeline: Timeline, fewest_informative: int = 0) -> list[Message]:
    """Lays out messages in the order of their times. Returns the replies for which no frame is left."""
    unplaced = []
    for message in messages:
        frame = timeline.on_grid(timeline.position(message.time or 0))
        if message.role == "user":
            timeline.watch_quietly(frame)
            timeline.ask(message.text)
        elif timeline.now < timeline.frames:
            # A model replies only after a frame, so a reply with none before it waits for the next.
            due = max(frame, timeline.now + 1)
            timeline.reply(message.text, message.learn, due, message.span, fewest_informative)
        else:
            unplaced.append(message)
    return unplaced
