"""Lays out a user's own item. Where a release's rules pass over an annotation, these use it or name its row."""

import math
from collections.abc import Iterator, Sequence

from jaxstream.data.annotations.item import Item, Scores, Spans
from jaxstream.data.annotations.layout import ask_query, in_order, is_narration, label_frames, talk, timed
from jaxstream.data.annotations.timeline import Timeline, Unusable
from jaxstream.data.example import Message

LOOSE_END_SECONDS = 5

PAST_THE_END = "a time lies after the video's end (check its unit, and that the video is the one that was marked)"
AS_HOURS = (
    "a time that looks like hours:minutes:seconds lies after the video's end "
    "(a spreadsheet saves 1:30 as 01:30:00; format the column as text and retype it)"
)
ALSO_AS_HOURS = "its times look like hours:minutes:seconds, like others in the file that lie after their video's end"


def lay_out_plain(item: Item, timeline: Timeline) -> None:
    check_times(item, timeline)
    _check_scores(item, timeline)
    as_written = dict(zip(with_times := timed(item.messages, timeline), item.messages, strict=True))
    messages = in_order(with_times)
    ask_query(item, timeline)
    if is_narration(item):
        timeline.ask_for_narration()
        messages = list(_without_copies(messages, timeline))
    for reply in talk(messages, timeline, fewest_informative=1):
        timeline.lost.append(("no frame is left for the reply before the video ends", item.places[as_written[reply]]))
    label_frames(item, timeline)


def check_times(item: Item, timeline: Timeline) -> None:
    """A time far past the end means a wrong unit and not a loose annotation, so no label can be trusted."""
    latest_start = float(math.ceil(timeline.end) / timeline.fps)
    latest_end = float(timeline.end / timeline.fps + LOOSE_END_SECONDS)
    times: list[tuple[object, Sequence[float]]] = [
        (span, span) for track in item.labels.values() if isinstance(track, Spans) for span in track.spans
    ]
    times += [(said, said.span) for said in item.messages if said.span]
    times += [(said, (said.time, 0) if not said.span else (0, said.time)) for said in item.messages if said.time]
    if late := [item.places[key] for key, span in times if span[0] > latest_start or span[1] > latest_end]:
        raise Unusable(PAST_THE_END if set(late).isdisjoint(item.as_hours) else AS_HOURS, late)


def _check_scores(item: Item, timeline: Timeline) -> None:
    for head, track in item.labels.items():
        if isinstance(track, Scores) and track.rate:
            excess = len(track.values) / track.rate - timeline.end / timeline.fps
            if excess > LOOSE_END_SECONDS + 1 / track.rate:
                raise Unusable("the scores go on after the video's end (check scores_fps)", [item.places[head]])
            if abs(excess) > 1 + 1 / track.rate:
                cause = f"the scores end {'after' if excess > 0 else 'before'} the video does (check scores_fps)"
                timeline.lost.append((cause, item.places[head]))


def _without_copies(captions: Sequence[Message], timeline: Timeline) -> Iterator[Message]:
    """A row that was pasted twice tells of one moment. The same words at another time tell of another."""
    last = None
    for caption in captions:
        moment = caption.text, caption.span or timeline.on_grid(timeline.position(caption.time or 0))
        if moment == last:
            timeline.skipped.append("repeated captions")
        else:
            yield caption
        last = moment
