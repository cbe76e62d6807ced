"""Lays out an item of the plain format, or of a release, along its whole video."""

import math
from collections.abc import Sequence

import numpy as np

from jaxstream.data.readers.captions import narrate
from jaxstream.data.readers.item import Item, Said, Scores, Spans
from jaxstream.data.readers.timeline import Timeline, Unusable

LOOSE_END_SECONDS = 5


def lay_out(item: Item, timeline: Timeline) -> None:
    if not item.labelled:
        raise Unusable("nothing is labelled")
    messages = sorted(_timed(item.messages, timeline), key=lambda message: message.time or 0)
    if item.query and item.labels:
        timeline.ask_for(item.query, item.worded and not messages)
    elif item.query:
        timeline.ask(item.query)
    if messages and not item.query and len(item.replies) == len(messages):
        narrate(messages, timeline)
    else:
        _talk(messages, timeline)
    label_frames(item, timeline)


def label_frames(item: Item, timeline: Timeline) -> None:
    """Watches up to the last frame that has a label. Scores get a stream turn for each frame."""
    duration, until = timeline.end / timeline.fps, 0
    for head, track in item.labels.items():
        if isinstance(track, Spans):
            empty = sum(frames.start == frames.stop for frames in track.frames(timeline.frames, timeline.fps))
            timeline.skipped += ["spans that cover no frame"] * empty
        elif not len(track.values):
            raise Unusable("there are no scores")
        labels = track.on_frames(timeline.frames, timeline.fps, duration)
        timeline.label(head, 0, timeline.frames, labels)
        until = max(until, np.flatnonzero(~np.isnan(labels)).max(initial=-1) + 1)
    timeline.watch(int(until), any(isinstance(track, Scores) for track in item.labels.values()))


def lay_out_checked(item: Item, timeline: Timeline) -> None:
    """For a user's own times, where one far past the end means a wrong unit and not a loose annotation."""
    spans = [span for track in item.labels.values() if isinstance(track, Spans) for span in track.spans]
    times = [span[:2] for span in spans] + [said.timespan or (said.time or 0, 0) for said in item.messages]
    start, end = (max((pair[side] for pair in times), default=0) for side in (0, 1))
    duration = timeline.end / timeline.fps
    if timeline.position(start) > math.ceil(timeline.end) or end > duration + LOOSE_END_SECONDS:
        raise Unusable("a time lies after the video's end (a spreadsheet may have saved 1:30 as 01:30:00)")
    for track in item.labels.values():
        if isinstance(track, Scores) and track.rate:
            gap = len(track.values) / track.rate - duration
            if abs(gap) > 1 + 1 / track.rate:
                kind = "longer" if gap > 0 else "shorter"
                timeline.skipped.append(f"ends of score lists {kind} than their video (check scores_fps)")
    lay_out(item, timeline)


def _timed(messages: Sequence[Said], timeline: Timeline) -> list[Said]:
    """A reply with only a span comes between half and three quarters of the way through it."""
    timed = []
    for number, message in enumerate(messages):
        if message.time is None and message.timespan:
            start, end = message.timespan
            share = 0.5 + 0.25 * timeline.draw(f"reply {number}") / 2**64
            message = message._replace(time=start + share * (end - start))
        timed.append(message)
    return timed


def _talk(messages: Sequence[Said], timeline: Timeline) -> None:
    for message in messages:
        frame = timeline.on_grid(timeline.position(message.time or 0))
        if message.role == "user":
            timeline.watch_quietly(frame)
            timeline.ask(message.content)
        elif timeline.now < timeline.frames:
            # A model replies only after a frame, so a reply with none before it waits for the next.
            timeline.reply(message.content, message.learn, max(frame, timeline.now + 1), message.timespan)
        else:
            timeline.skipped.append("replies with no frame since the message before")
